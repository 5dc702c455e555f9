"""A TCP link on loopback that can be slow, or silent as in a partition. It works in threads of its own."""

import socket
from collections import deque
from contextlib import suppress
from select import select
from threading import Event, Thread
from time import monotonic

from dunnage.cli.local.servers import HOST


class Link:
    def __init__(self, target, delay=0.0):
        """It leads to the port `target`, and takes `delay` seconds each way."""
        self._listener = socket.create_server((HOST, 0))
        self.port = self._listener.getsockname()[1]
        self._target, self.delay, self._sockets = target, delay, set()
        self._passing, self._cuts = Event(), 0
        self._passing.set()
        Thread(target=self._accept, daemon=True).start()

    def __enter__(self):
        return self

    def __exit__(self, *_):
        _shut(self._listener)
        self._listener.close()
        self.reset()
        self._passing.set()

    def cut(self):
        """Nothing passes and no connection ends, until each cut has been mended."""
        self._cuts += 1
        self._passing.clear()

    def mend(self):
        """What was sent meanwhile arrives late, as TCP would have it."""
        self._cuts -= 1
        if not self._cuts:
            self._passing.set()

    def reset(self):
        """End every connection, and drop what is under way."""
        for end in list(self._sockets):
            _shut(end)

    def _accept(self):
        with suppress(OSError):
            while True:
                Thread(target=self._serve, args=[self._listener.accept()[0]], daemon=True).start()

    def _serve(self, near):
        with suppress(OSError), near, socket.create_connection((HOST, self._target)) as far:
            self._sockets |= {near, far}
            for end in (near, far):
                end.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
            back = Thread(target=self._carry, args=[far, near], daemon=True)
            back.start()
            self._carry(near, far)
            back.join()
            self._sockets -= {near, far}

    def _carry(self, source, sink):
        waiting, sources = deque(), [source]
        with suppress(OSError):
            while sources or waiting:
                if select(sources, [], [], max(0, waiting[0][0] - monotonic()) if waiting else None)[0]:
                    data = source.recv(1 << 18)
                    waiting.append((monotonic() + self.delay, data))
                    sources = [source] if data else []
                while waiting and waiting[0][0] <= monotonic():
                    self._passing.wait()
                    sink.sendall(waiting.popleft()[1])
        self._passing.wait()
        _shut(sink)


def _shut(end):
    with suppress(OSError):
        end.shutdown(socket.SHUT_RDWR)
