"""An API server that refuses every write, for the tests of back-off."""

import asyncio
from itertools import pairwise

from dunnage.platforms.kubernetes.client.api import ApiError


class Refuser:
    """Refuses every call, and takes over the event loop's clock."""

    def __init__(self, monkeypatch):
        self.now, self.calls = 0, []
        monkeypatch.setattr(asyncio.get_running_loop(), "time", lambda: self.now)

    async def patch(self, *_):
        self.calls.append(self.now)
        raise ApiError(403, "forbidden")

    async def pauses(self, prod):
        """Between the calls of ten minutes, with a prod each second."""
        for second in range(600):
            self.now = second
            prod()
            for _ in range(5):
                await asyncio.sleep(0)
        return [later - earlier for earlier, later in pairwise(self.calls)]
