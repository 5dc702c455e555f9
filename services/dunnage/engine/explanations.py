"""The table of explanations. One takes more memory than its workload and is seldom read, so it is packed."""

import zlib
from collections import deque
from collections.abc import Iterator, KeysView, MutableMapping

from dunnage_schemas.codec import decode, encode
from dunnage_schemas.records import Explanation

# So many of the newest are left as they came.
_RECENT = 16_384
_WINDOW_BITS = -10
# What most of them have in common. Nothing packed is ever stored, so this may change freely.
_PHRASES = (
    b'{"filter":"selectors","removed":{"filter":"taints","removed":{"workload":"","reason":"0 of 0 nodes'
    b' fit, and node- scored highest","pipeline":"pack","nodes":0,"filters":[{"filter":"capacity","removed":0'
    b'}],"winner":{"node":"","score":0.,"scores":{"fragmentation":0.,"fullness":0.}},"runnerUp":{"node":"'
    b'"nearestMiss":{"node":"","filter":"capacity","short":{"cpu":"00m","memory":"Mi"}},"revision":0,"at":"20'
)


def _packed(explanation: Explanation) -> bytes:
    packer = zlib.compressobj(1, zlib.DEFLATED, _WINDOW_BITS, 3, zlib.Z_FIXED, _PHRASES)
    return packer.compress(encode(explanation)) + packer.flush()


def _unpacked(stored: Explanation | bytes) -> Explanation:
    if isinstance(stored, bytes):
        return decode(zlib.decompressobj(_WINDOW_BITS, _PHRASES).decompress(stored), Explanation)
    return stored


class Explanations(MutableMapping[str, Explanation]):
    def __init__(self) -> None:
        self._stored: dict[str, Explanation | bytes] = {}
        # The keys last written, oldest first. No other key's explanation is unpacked.
        self._recent: deque[str] = deque()

    def __setitem__(self, key: str, explanation: Explanation) -> None:
        self._stored[key] = explanation
        self._recent.append(key)
        if len(self._recent) > min(_RECENT, 2 * len(self._stored)):
            aged = self._recent.popleft()
            if isinstance(stored := self._stored.get(aged), Explanation):
                self._stored[aged] = _packed(stored)

    def __getitem__(self, key: str) -> Explanation:
        return _unpacked(self._stored[key])

    def get(self, key: str, default: None = None, /) -> Explanation | None:  # type: ignore[override]
        return _unpacked(self._stored[key]) if key in self._stored else default

    def __delitem__(self, key: str) -> None:
        del self._stored[key]
        if not self._stored:
            self._recent.clear()

    def __contains__(self, key: object) -> bool:
        return key in self._stored

    def keys(self) -> KeysView[str]:
        return self._stored.keys()

    def __iter__(self) -> Iterator[str]:
        return iter(self._stored)

    def __len__(self) -> int:
        return len(self._stored)
