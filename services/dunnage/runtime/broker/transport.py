"""Makes nats-py's transport behave on uvloop as it does on asyncio.

A write to a connection that has just closed is dropped by asyncio, and the client goes on to reconnect.
uvloop raises a `RuntimeError`, which would come out of any call to NATS and pass for a fault of ours.
"""

from collections.abc import Iterable

from nats.aio import client
from nats.aio.transport import TcpTransport


class _Transport(TcpTransport):
    def write(self, payload: bytes) -> None:
        if self._io_writer and not self._io_writer.is_closing():
            self._io_writer.write(payload)

    def writelines(self, payload: Iterable[bytes]) -> None:
        self.write(b"".join(payload))


def install_transport() -> None:
    """Replace the class inside nats-py, whose client takes no transport as an option."""
    vars(client)["TcpTransport"] = _Transport
