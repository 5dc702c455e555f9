"""The table of explanations, which are compressed since they are larger than workloads and seldom read."""

import zlib
from collections import deque
from collections.abc import Iterator, KeysView, Mapping, MutableMapping
from itertools import islice

from msgspec import Raw

from dunnage_schemas.codec import decode, encode
from dunnage_schemas.records import Explanation

# This many of the newest explanations are kept as they came.
_RECENT = 8192
# So many are compressed together. A block lasts as long as any of them, and is about as large as three.
_BLOCK = 16
# A negative window leaves out zlib's header.
_WINDOW_BITS = -15

# An explanation, its JSON, or a compressed map of keys to explanations that has it.
_Stored = Explanation | Raw | bytes


class Explanations(MutableMapping[str, Explanation]):
    def __init__(self) -> None:
        self._stored: dict[str, _Stored] = {}
        # The keys last written, oldest first. Every other key's explanation is compressed.
        self._recent: deque[str] = deque()

    def __setitem__(self, key: str, explanation: Explanation | Raw) -> None:
        self._stored[key] = explanation
        self._recent.append(key)
        if len(self._recent) >= _BLOCK + min(_RECENT, 2 * len(self._stored)):
            self._compress([self._recent.popleft() for _ in range(_BLOCK)])

    def load(self, past: Mapping[str, Raw]) -> None:
        """Take many explanations that are unlikely to be read, and compress each full block at once."""
        entries = iter(past.items())
        while len(block := dict(islice(entries, _BLOCK))) == _BLOCK:
            self._store_block(block)
        for key, explanation in block.items():
            self[key] = explanation

    def __getitem__(self, key: str) -> Explanation:
        stored = self._stored[key]
        if isinstance(stored, bytes):
            stored = decode(zlib.decompress(stored, _WINDOW_BITS), dict[str, Raw])[key]
        return decode(stored, Explanation) if isinstance(stored, Raw) else stored

    def get(self, key: str, default: None = None, /) -> Explanation | None:  # type: ignore[override]
        return self[key] if key in self._stored else default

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

    def _compress(self, keys: list[str]) -> None:
        stored = self._stored
        if plain := {key: stored[key] for key in keys if not isinstance(stored.get(key, b""), bytes)}:
            self._store_block(plain)

    def _store_block(self, plain: Mapping[str, _Stored]) -> None:
        self._stored.update(dict.fromkeys(plain, zlib.compress(encode(plain), 1, _WINDOW_BITS)))
