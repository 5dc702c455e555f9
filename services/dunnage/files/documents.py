"""Reads a YAML or JSON document as one of the schemas."""

import gc
import warnings
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import TypeVar, cast

from dunnage.files.amounts import AmountReader
from dunnage.files.convert import reader_for
from dunnage.files.errors import BadFile, BadValue, Place, Route, Warn, describe, format_route
from dunnage.files.syntax import Document, parse_documents

T = TypeVar("T")


def read_document(
    path: Path,
    kind: type[T],
    *,
    warn: Warn = warnings.warn,
    check: Callable[[T], Iterable[tuple[str, str]]] | None = None,
    secret: Callable[[str], object] = lambda _: False,
) -> T:
    """Read a file's one document as `kind`. An empty file is an empty map.

    `check` yields a path, such as `policy.filters[0]`, and a cause for each fault that only the caller
    can find. The first is raised as a `BadFile`, like every other fault. At a path that is
    `secret`, a fault does not quote the value.
    """
    try:
        with collector_paused():
            document = _only_document(path, warn)
            value = build(document, kind, AmountReader(), warn)
    except BadFile as fault:
        if fault.quoted and secret(fault.place.label):
            raise BadFile(path, fault.place, fault.cause.replace(fault.quoted, "(not shown)")) from None
        raise
    for written, cause in check(value) if check else ():
        raise BadFile(path, document.locate(written), cause)
    return value


def _only_document(path: Path, warn: Warn) -> Document:
    if not (documents := parse_documents(path)):
        warn(describe(path, Place(), "is empty, so every default applies"))
        return Document(path, 0, {}, lambda: iter(()))
    if len(documents) > 1:
        raise BadFile(path, documents[1].place(()), "a second document starts here; only one is allowed")
    return documents[0]


def build(document: Document, kind: type[T], amounts: AmountReader, warn: Warn) -> T:
    """Builds a `kind` from the document. A file's documents share `amounts`, so that it warns only once."""
    try:
        value = reader_for(kind, amounts)(document.tree)
    except BadValue as fault:
        place = Place(document.line(fault.full_route), format_route(fault.route))
        raise BadFile(document.path, place, fault.cause, fault.quoted) from None
    while amounts.warnings:
        entries, resource, cause = amounts.warnings.pop(0)
        route = _route_to(entries, document.tree) or ()
        warn(describe(document.path, Place(document.line((*route, resource)), format_route(route)), cause))
    return cast(T, value)


@contextmanager
def collector_paused() -> Iterator[None]:
    """Pauses the garbage collector, since reading makes millions of objects and no cycles."""
    was_running = gc.isenabled()
    gc.disable()
    try:
        yield
    finally:
        if was_running:
            gc.enable()


def _route_to(target: object, tree: object) -> Route | None:
    if tree is target:
        return ()
    if isinstance(tree, dict | list):
        for step, branch in tree.items() if isinstance(tree, dict) else enumerate(tree):
            if (rest := _route_to(target, branch)) is not None:
                return (step, *rest)
    return None
