"""The table of explanations, which are compressed since they are larger than workloads and seldom read."""

import zlib
from collections import deque
from collections.abc import Iterator, KeysView, MutableMapping
from itertools import islice

from dunnage_schemas.codec import decode, encode
from dunnage_schemas.records import Explanation

# This many of the newest explanations are kept uncompressed.
_RECENT = 8192
# A negative number makes zlib leave out its header.
_WINDOW_BITS = -11
_DICTIONARY_SAMPLES = 2


class Explanations(MutableMapping[str, Explanation]):
    def __init__(self) -> None:
        self._stored: dict[str, Explanation | bytes] = {}
        # The keys last written, oldest first. Every other key's explanation is compressed.
        self._recent: deque[str] = deque()
        # Some of the fleet's own explanations, which serve as the compression dictionary.
        self._dictionary = b""

    def __setitem__(self, key: str, explanation: Explanation) -> None:
        self._stored[key] = explanation
        self._recent.append(key)
        if len(self._recent) > min(_RECENT, 2 * len(self._stored)):
            aged = self._recent.popleft()
            if isinstance(stored := self._stored.get(aged), Explanation):
                self._stored[aged] = self._compressed(stored)

    def __getitem__(self, key: str) -> Explanation:
        return self._decompressed(self._stored[key])

    def get(self, key: str, default: None = None, /) -> Explanation | None:  # type: ignore[override]
        return self._decompressed(self._stored[key]) if key in self._stored else default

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

    def _compressed(self, explanation: Explanation) -> bytes:
        if not self._dictionary:
            self._dictionary = encode(list(islice(reversed(self._stored.values()), _DICTIONARY_SAMPLES)))
        compressor = zlib.compressobj(1, zlib.DEFLATED, _WINDOW_BITS, 3, zlib.Z_FIXED, self._dictionary)
        return compressor.compress(encode(explanation)) + compressor.flush()

    def _decompressed(self, stored: Explanation | bytes) -> Explanation:
        if isinstance(stored, bytes):
            return decode(zlib.decompressobj(_WINDOW_BITS, self._dictionary).decompress(stored), Explanation)
        return stored
