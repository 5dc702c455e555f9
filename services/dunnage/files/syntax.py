"""Parses a YAML or JSON file into untyped documents that can tell the line of any value."""

import json
import re
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any

import msgspec
import yaml

from dunnage.files.errors import BadFile, Place, Route, format_route
from dunnage.files.text import read_text
from dunnage.files.trees import Unquoted, build_trees, find_line, yaml_events
from dunnage_schemas.limits import is_too_deep

_JSON_START = re.compile(r"\s*[{\[]")
_JSON_TOKEN = re.compile(r'"[^"\\]*(?:\\.[^"\\]*)*"|[{}\[\]\n]|[^\s{}\[\],:"]+')
_json_decoder = msgspec.json.Decoder(float_hook=Unquoted)
_json_encoder = msgspec.json.Encoder(enc_hook=str)


@dataclass(frozen=True)
class Document:
    """One document of a file. `index` counts the empty ones too."""

    path: Path
    index: int
    tree: Any
    events: Callable[[], Iterator[Any]]

    def line(self, route: Route) -> int | None:
        return find_line(self.events(), self.index, route)

    def place(self, route: Route) -> Place:
        return Place(self.line(route), format_route(route))

    def locate(self, written: str) -> Place:
        """Follows a path such as `fleets.eu.prod.filters[0]` as far as it exists. Keys may hold dots."""
        route: list[str | int] = []
        value, rest = self.tree, written
        while rest := rest.removeprefix("."):
            step: str | int | None = None
            if isinstance(value, list) and (match := re.match(r"\[(\d+)]", rest)):
                step = int(match[1]) if int(match[1]) < len(value) else None
                rest = rest[match.end() :]
            elif isinstance(value, dict):
                ends = (end.start() for end in re.finditer(r"[.\[]|$", rest))
                step = max((rest[:end] for end in ends if rest[:end] in value), key=len, default=None)
                rest = rest.removeprefix(step or "")
            if step is None:
                break
            route.append(step)
            value = value[step]
        return Place(self.line(tuple(route)), written)


def parse_documents(path: Path) -> list[Document]:
    """Returns the documents of a file that are not empty.

    A `.json` file must be JSON, and any other may be.
    """
    text = read_text(path)
    events, trees = _parse_json(path, text) or _parse_yaml(path, text)
    return [Document(path, index, tree, events) for index, tree in enumerate(trees) if tree is not None]


_Parsed = tuple[Callable[[], Iterator[Any]], list[Any]]


def _parse_json(path: Path, text: str) -> _Parsed | None:
    """Returns None for a text that is not JSON, unless the file's name says that it must be."""
    named_json = path.suffix.lower() == ".json" and bool(text) and not text.isspace()
    if not (named_json or _JSON_START.match(text)):
        return None
    events = partial(_json_events, text)
    try:
        tree = _json_decoder.decode(text)
        written = _json_encoder.encode(tree)
        # msgspec keeps the last of two equal keys. A dropped entry shows as a colon that has gone missing.
        suspect = written.count(b":") != text.count(":") or "\\u003" in text or is_too_deep(written)
    except RecursionError:
        return events, build_trees(path, events())
    except msgspec.DecodeError as error:
        if not named_json:
            return None
        raise _json_fault(path, text, str(error)) from None
    return events, build_trees(path, events()) if suspect else [tree]


def _json_fault(path: Path, text: str, message: str) -> BadFile:
    offset = re.search(r" \(byte (\d+)\)", message)
    before = text.encode()[: int(offset[1])] if offset else text.rstrip().encode()
    cause = message[: offset.start()] if offset else message
    cause = cause.removeprefix("JSON is malformed: ").replace("Input data was truncated", "it ends too soon")
    return BadFile(path, Place(before.count(b"\n") + 1), f"not valid JSON: {cause}")


def _json_events(text: str) -> Iterator[Any]:
    """Scans valid JSON into YAML events, for their lines. libyaml refuses some JSON, such as surrogates."""
    mark: Any = yaml.Mark("", 0, 0, 0, None, 0)
    for match in _JSON_TOKEN.finditer(text):
        token = match[0]
        if token == "\n":
            mark = yaml.Mark("", 0, mark.line + 1, 0, None, 0)
        elif token in "{[":
            opening = yaml.MappingStartEvent if token == "{" else yaml.SequenceStartEvent
            yield opening(None, None, True, mark)
        elif token in "}]":
            yield yaml.CollectionEndEvent(mark)
        elif token[0] == '"':
            value = json.loads(token) if "\\" in token else token[1:-1]
            yield yaml.ScalarEvent(None, None, (False, True), value, mark, style='"')
        else:
            yield yaml.ScalarEvent(None, None, (True, False), token, mark)


def _parse_yaml(path: Path, text: str) -> _Parsed:
    events = partial(yaml_events, text)
    try:
        return events, build_trees(path, events())
    except yaml.MarkedYAMLError as error:
        raise _yaml_fault(path, text, error) from None
    except yaml.reader.ReaderError as error:
        line = text.encode().count(b"\n", 0, error.position) + 1
        raise BadFile(path, Place(line), f"not valid YAML: {error.reason}") from None


def _yaml_fault(path: Path, text: str, error: yaml.MarkedYAMLError) -> BadFile:
    index = min(error.problem_mark.line if error.problem_mark else 0, text.rstrip().count("\n"))
    cause = f"not valid YAML: {error.problem}"
    if error.context and error.context_mark and error.context_mark.line != index:
        cause += f", {error.context} that starts on line {error.context_mark.line + 1}"
    nearby = text.split("\n", index + 1)[max(index - 1, 0) : index + 1]
    if re.match(r" *\t", nearby[-1]):
        cause += "; indent with spaces, not tabs"
    elif any("\xa0" in line for line in nearby):
        cause += "; there is a no-break space on this line or the one before"
    return BadFile(path, Place(index + 1), cause)
