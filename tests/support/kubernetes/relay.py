"""A loopback relay to the API server, so that one client can be cut off while the cluster goes on."""

import asyncio
from contextlib import asynccontextmanager, suppress

from dunnage.cli.servers import HOST


class Relay:
    def __init__(self, target):
        self._target, self._passing, self._writers = target, True, set()

    def cut(self):
        """Break every connection, and each new one."""
        self._passing = False
        for writer in self._writers:
            writer.transport.abort()

    def mend(self):
        self._passing = True

    @asynccontextmanager
    async def opened(self, ssl=None):
        async with await asyncio.start_server(self._serve, HOST, 0, ssl=ssl) as server:
            self.port = server.sockets[0].getsockname()[1]
            try:
                yield self
            finally:
                self.cut()

    async def _serve(self, reader, writer):
        writers = {writer}
        try:
            with suppress(OSError):
                far_reader, far_writer = await asyncio.open_connection(HOST, self._target)
                writers.add(far_writer)
                if self._passing:
                    self._writers |= writers
                    await asyncio.gather(_copy(reader, far_writer), _copy(far_reader, writer))
        finally:
            self._writers -= writers
            for one in writers:
                one.close()


async def _copy(reader, writer):
    with suppress(OSError):
        while data := await reader.read(65536):
            writer.write(data)
            await writer.drain()
    writer.close()
