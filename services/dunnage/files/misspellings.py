"""Finds the keys in an event's data that are ignored as unknown, but look like a known one."""

import re
from collections.abc import Iterator
from functools import lru_cache
from typing import Any

from msgspec import inspect, json

from dunnage.files.errors import closest

_KEY = re.compile(rb'"([^"\\]*)"\s*:')
# Publishers may add fields of their own, so only a near miss counts.
_CUTOFF = 0.8
_MOST_KEYS, _REMEMBERED = 200, 4096


class Misspellings:
    """A publisher's events mostly have the same keys, so each set of keys is looked at only once."""

    def __init__(self) -> None:
        self._known: dict[int, dict[str, str]] = {}

    def of(self, kind: type, data: bytes) -> dict[str, str]:
        """Return the key that was probably meant, by the path of each misspelt one."""
        keys = _KEY.findall(data)
        if len(keys) > _MOST_KEYS * 10:
            return {}
        if (found := self._known.get(signature := hash((kind, *keys)))) is None:
            if len(self._known) >= _REMEMBERED:
                self._known.clear()
            found = self._known[signature] = dict(_search(_type_of(kind), json.decode(data), ""))
        return found


@lru_cache
def _type_of(kind: type) -> inspect.Type:
    return inspect.type_info(kind)


def _search(kind: inspect.Type, value: Any, path: str) -> Iterator[tuple[str, str]]:
    match kind, value:
        case inspect.Metadata(type=inner), _:
            yield from _search(inner, value, path)
        case inspect.UnionType(types=choices), dict() | list():
            for choice in choices:
                yield from _search(choice, value, path)
        case inspect.StructType(fields=fields), dict():
            types = {field.encode_name: field.type for field in fields}
            for key, entry in list(value.items())[:_MOST_KEYS]:
                if key in types:
                    yield from _search(types[key], entry, f"{path}{key}.")
                elif (meant := closest(key, types, _CUTOFF)) and meant not in value:
                    yield f"{path}{key:.60}", meant
        case inspect.DictType(value_type=inner), dict():
            for entry in value.values():
                yield from _search(inner, entry, path)
        case inspect.CollectionType(item_type=inner), list():
            for entry in value if value and isinstance(value[0], dict) else ():
                yield from _search(inner, entry, path)
