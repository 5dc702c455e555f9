"""How large and how deep input may be.

The limits are checked on the way in, and are no part of the types, so that whatever was stored still opens.
"""

import re
from collections.abc import Iterable, Iterator, Mapping
from typing import Any

from msgspec import Struct

from dunnage_schemas.base import Schema
from dunnage_schemas.inbound import MAX_EVENT, Listing

# Of maps and lists inside each other.
MAX_DEPTH = 64
TOO_DEEP = f"nested more than {MAX_DEPTH} levels deep"
MAX_ENTRIES = 4096
# A rule may name every node of a fleet.
MAX_ITEMS = 16_384
# Each resource that a node offers takes a column as long as the fleet.
MAX_RESOURCES = 256

_BY_RESOURCE = frozenset({"capacity", "devices", "requests", "reserved", "templateDefaults"})
_AS_SQUARE = bytes.maketrans(b"{}", b"[]")
_NEITHER_QUOTE_NOR_BRACKET = bytes(set(range(256)) - set(b'"[]{}'))
_QUOTED = re.compile(rb'"[^"]*"')


def is_too_deep(json: bytes) -> bool:
    """Judged from the brackets alone, so that nothing recurses."""
    if json.count(b"[") + json.count(b"{") <= MAX_DEPTH:
        return False
    unescaped = json.replace(b"\\\\", b"").replace(b'\\"', b"")
    marks = unescaped.translate(_AS_SQUARE, _NEITHER_QUOTE_NOR_BRACKET)
    brackets = _QUOTED.sub(b"", marks.replace(b'""', b""))
    # Each pass takes off the innermost level. What is left has not been closed.
    for _ in range(MAX_DEPTH):
        brackets = brackets.replace(b"[]", b"")
    return b"[]" in brackets or b"[" * (MAX_DEPTH + 1) in brackets


def excess(report: Schema, written: bytes, *, spare: int = 0) -> tuple[str, str] | None:
    """The path and cause of the first limit that a report breaks.

    `written` is its JSON, which must leave `spare` bytes of an event. Only the server bounds a listing.
    """
    if isinstance(report, Listing):
        return None
    if len(written) > MAX_EVENT - spare:
        return "", f"too large for one event: {len(written)} bytes, and the limit is {MAX_EVENT - spare}"
    return next(_crowded(report, "", ""), None) if written.count(b",") >= MAX_RESOURCES else None


def check(report: Schema, written: bytes, *, spare: int = 0) -> None:
    """Raises `ValueError` for an `excess`."""
    if found := excess(report, written, spare=spare):
        path, cause = found
        raise ValueError(f"{path.removeprefix('.')}: {cause}" if path else f"it is {cause}")


def _crowded(value: Any, path: str, field: str) -> Iterator[tuple[str, str]]:
    if isinstance(value, Struct):
        for name, key in zip(value.__struct_fields__, value.__struct_encode_fields__, strict=True):
            yield from _crowded(getattr(value, name), f"{path}.{key}", key)
        return
    parts: Iterable[tuple[object, object]]
    if isinstance(value, Mapping):
        noun, limit = ("resources", MAX_RESOURCES) if field in _BY_RESOURCE else ("entries", MAX_ENTRIES)
        parts = value.items()
    elif isinstance(value, tuple):
        noun, limit, parts = "items", MAX_ITEMS, enumerate(value)
    else:
        return
    if len(value) > limit:
        yield path, f"it has {len(value)} {noun}, and the limit is {limit}"
    for step, part in parts:
        if not isinstance(part, str | int | float):
            yield from _crowded(
                part, f"{path}[{step}]" if isinstance(step, int) else f"{path}.{step!s:.80}", ""
            )
