"""Writes a fleet as YAML or JSON text that reads back equal."""

import re
from collections.abc import Iterator
from itertools import chain
from typing import Any, Literal

import msgspec
import yaml

from dunnage_schemas.codec import to_builtins
from dunnage_schemas.fleetfile import FleetFile

_Dumper = getattr(yaml, "CSafeDumper", yaml.SafeDumper)
# Matches what every version of YAML takes for text. Anything else is quoted.
_PLAIN = re.compile(
    r"(?!(?i:y|n|yes|no|on|off|true|false|null)\Z)(?:[A-Za-z][\w./-]*|[0-9]+(?:m|[KMGTPE]i|h|s|ms))", re.ASCII
)
_NO_FOLDING = 2**30


def write_fleet(fleet: FleetFile, form: Literal["yaml", "json"]) -> str:
    """Returns the fleet as a fleet file, with `name` first in each object and defaults left out."""
    tree = to_builtins(fleet)
    for section, items in tree.items():
        if isinstance(items, list):
            tree[section] = [{"name": item["name"], **item} for item in items]
    if form == "json":
        return msgspec.json.format(msgspec.json.encode(tree), indent=2).decode() + "\n"
    return write_yaml(tree)


def write_yaml(tree: object) -> str:
    start = [yaml.StreamStartEvent(), yaml.DocumentStartEvent()]
    events = chain(start, _events(tree), [yaml.DocumentEndEvent(), yaml.StreamEndEvent()])
    return str(yaml.emit(events, Dumper=_Dumper, allow_unicode=True, width=_NO_FOLDING))


def _events(value: Any) -> Iterator[yaml.Event]:
    if isinstance(value, dict):
        yield yaml.MappingStartEvent(None, None, True, flow_style=_is_flat(value.values()))
        for key, entry in value.items():
            yield from _events(key)
            yield from _events(entry)
        yield yaml.MappingEndEvent()
    elif isinstance(value, list | tuple):
        yield yaml.SequenceStartEvent(None, None, True, flow_style=_is_flat(value))
        for item in value:
            yield from _events(item)
        yield yaml.SequenceEndEvent()
    else:
        quotes = '"' if isinstance(value, str) and not _PLAIN.fullmatch(value) else None
        yield yaml.ScalarEvent(None, None, (True, True), _scalar_text(value), style=quotes)


def _is_flat(values: Any) -> bool:
    return not any(isinstance(value, dict | list | tuple) for value in values)


def _scalar_text(value: object) -> str:
    if isinstance(value, float):
        # YAML 1.1 takes 1e-09 for text, and 1.0e-09 for a number.
        return repr(value) if "." in repr(value) else repr(value).replace("e", ".0e")
    return value if isinstance(value, str) else msgspec.json.encode(value).decode()
