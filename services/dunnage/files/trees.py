"""Builds plain dicts and lists from libyaml's events, and gives no scalar a type yet.

PyYAML's own composer is not used: its nodes take several times the memory, and it neither refuses repeated
keys nor bounds what aliases expand to. A tree holds no line numbers, so `find_line` runs through the events
again when there is something to report. Nothing recurses, so no nesting can exhaust the stack.
"""

from collections.abc import Iterable, Iterator
from itertools import takewhile
from pathlib import Path
from typing import Any

import yaml
from yaml import AliasEvent, CollectionEndEvent, MappingStartEvent, ScalarEvent, SequenceStartEvent

from dunnage.files.errors import BadFile, BadValue, Place, Route, format_route
from dunnage.files.text import MAX_BYTES
from dunnage_schemas.limits import MAX_DEPTH, TOO_DEEP

# Aliases may add this many values to a file, and this many more for each value written before them.
ALIAS_ALLOWANCE = 1_000_000
ALIAS_FACTOR = 200
# Long text counts as a value for each so many characters. Aliases add no more than the largest file holds.
VALUE_SIZE = 32
_MAX_ALIASED = MAX_BYTES // VALUE_SIZE

_Loader = getattr(yaml, "CBaseLoader", yaml.BaseLoader)
_NULLS = frozenset({"", "~", "null", "Null", "NULL"})
_TEXT_TAGS = frozenset({"!", "tag:yaml.org,2002:str"})
_OTHER_TAGS = frozenset(
    f"tag:yaml.org,2002:{name}" for name in ("int", "float", "bool", "null", "timestamp", "map", "seq")
)
# These two stand in for the key of an open map: before the key has been read, and when it is `<<`.
_EXPECTING_KEY: Any = object()
_MERGE: Any = object()


class Unquoted(str):
    """A scalar written without quotes. The schema decides whether it is text, a number or a boolean."""

    __slots__ = ()


def yaml_events(text: str) -> Iterator[Any]:
    return iter(_Loader(text).get_event, None)


def build_trees(path: Path, events: Iterable[Any]) -> list[Any]:
    """Returns one tree for each document. An empty value is None, and aliases share their anchor's tree."""
    documents: list[Any] = []
    # For each open collection: its parent, its key there, its anchor, and the values and `deepest` before it.
    stack: list[tuple[Any, Any, str | None, int, int]] = []
    # Each anchor's tree, with its size in values and its height in levels.
    anchors: dict[str, tuple[Any, int, int]] = {}
    current: Any = documents
    key: Any = None  # None within a list
    keys: dict[str, str] = {}
    value: Any
    written = aliased = 0
    # The lowest level that has been reached within the innermost open collection.
    deepest = 0
    try:
        for event in events:
            kind = type(event)
            if kind is ScalarEvent:
                value = event.value
                written += (size := 1 + len(value) // VALUE_SIZE)
                unquoted = _tag_allows_typing(event) if event.tag else not event.style
                if key is _EXPECTING_KEY:
                    key = _MERGE if unquoted and value == "<<" else keys.setdefault(value, value)
                    if key in current:
                        raise BadValue(f"the key {value!r:.60} appears twice")
                    if event.anchor:
                        anchors[event.anchor] = (value, size, 0)
                    continue
                if unquoted:
                    value = None if value in _NULLS else Unquoted(value)
                if event.anchor:
                    anchors[event.anchor] = (value, size, 0)
            elif kind is MappingStartEvent or kind is SequenceStartEvent:
                _check_opening(event, key, len(stack))
                stack.append((current, key, event.anchor, written + aliased, deepest))
                written, deepest = written + 1, len(stack)
                current, key = ({}, _EXPECTING_KEY) if kind is MappingStartEvent else ([], None)
                continue
            elif isinstance(event, CollectionEndEvent):
                value = _merged(current) if key is _EXPECTING_KEY and _MERGE in current else current
                current, key, anchor, before, deepest_before = stack.pop()
                if anchor:
                    anchors[anchor] = (value, written + aliased - before, deepest - len(stack))
                deepest = max(deepest, deepest_before)
            elif kind is AliasEvent:
                if event.anchor not in anchors:
                    alias = f"*{event.anchor}"
                    raise BadValue(f"the alias {alias} has no complete anchor before it", quoted=alias)
                value, size, height = anchors[event.anchor]
                written, aliased = written + 1, aliased + size
                deepest = max(deepest, len(stack) + height - (key is _MERGE))
                _check_expansion(written, aliased, deepest)
                if key is _EXPECTING_KEY:
                    key = _alias_key(value, current)
                    continue
            else:
                continue
            if key is None:
                current.append(value)
            else:
                current[key] = value
                key = _EXPECTING_KEY
    except BadValue as fault:
        steps = (len(parent) if step is None else step for parent, step, *_ in stack[1:])
        route = tuple("<<" if step is _MERGE else step for step in steps)
        place = Place(event.start_mark.line + 1, format_route(route))
        raise BadFile(path, place, fault.cause, fault.quoted) from None
    return documents


def _tag_allows_typing(event: Any) -> bool:
    """Returns whether a tag leaves the scalar's type to the schema. An unknown tag is refused."""
    if event.tag not in _TEXT_TAGS | _OTHER_TAGS:
        tag = event.tag[:60]
        raise BadValue(f"the tag {tag} is not supported; quote text that starts with '!'", quoted=tag)
    return event.tag in _OTHER_TAGS


def _check_opening(event: Any, key: object, depth: int) -> None:
    if key is _EXPECTING_KEY:
        raise BadValue("a key must be text, not a map or a list; is this a template that was not filled in?")
    if depth >= MAX_DEPTH:
        raise BadValue(TOO_DEEP)
    if event.tag:
        _tag_allows_typing(event)


def _check_expansion(written: int, aliased: int, depth: int) -> None:
    if aliased > (limit := min(ALIAS_ALLOWANCE + ALIAS_FACTOR * written, _MAX_ALIASED)):
        raise BadValue(f"aliases expand to more than this file's limit of {limit:,} values")
    if depth > MAX_DEPTH:
        raise BadValue(f"with this alias it is {TOO_DEEP}")


def _alias_key(value: object, entries: dict[str, Any]) -> str:
    if not isinstance(value, str):
        raise BadValue("a key must be text, and this alias stands for something else")
    if value in entries:
        raise BadValue(f"the key {value!r:.60} appears twice")
    return str(value)


def _merged(entries: dict[Any, Any]) -> dict[str, Any]:
    sources = entries.pop(_MERGE)
    merged: dict[str, Any] = {}
    for source in reversed(sources) if isinstance(sources, list) else [sources]:
        if not isinstance(source, dict):
            raise BadValue("<< takes a map or a list of maps, as in <<: *defaults")
        merged |= source
    return merged | entries


def find_line(events: Iterable[Any], document: int, route: Route) -> int | None:
    """Returns the line of the value at `route`, or of the nearest thing around it that is written out."""
    nodes: Any = (event for event in events if isinstance(event, (yaml.NodeEvent, CollectionEndEvent)))
    line, in_map = None, False
    for step in (document, *route):
        # An entry of a map starts with its key, and an item of a list with its value.
        entries = takewhile(lambda event: not isinstance(event, CollectionEndEvent), nodes)
        for index, start in enumerate(entries):
            value = next(nodes) if in_map else start
            if step == (getattr(start, "value", "") if in_map else index):
                break
            depth = int(isinstance(value, yaml.CollectionStartEvent))
            while depth:
                event = next(nodes)
                depth += isinstance(event, yaml.CollectionStartEvent) - isinstance(event, CollectionEndEvent)
        else:
            break
        line, in_map = start.start_mark.line + 1, isinstance(value, MappingStartEvent)
        if not isinstance(value, yaml.CollectionStartEvent):
            break
    return line
