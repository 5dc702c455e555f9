"""Describes a fault in a file by its path, its place and its cause, and suggests what was meant."""

import re
from collections.abc import Callable, Iterable
from difflib import get_close_matches
from pathlib import Path
from typing import NamedTuple

Warn = Callable[[str], None]
# The keys and list positions that lead from the top of a document to a value.
Route = tuple[str | int, ...]

STANDARD_INPUT = Path("-")


class Place(NamedTuple):
    """A line, counted from 1, and what is there: a path such as `nodes[3].capacity`, or a column."""

    line: int | None = None
    label: str = ""


class BadFile(Exception):
    """A file that cannot be used. `place` is a `Place`, only its label, or "" for the whole file.

    `quoted` is the part of `cause`, if any, that repeats a value of the file, which may be a secret.
    `details` are further lines, for when there are several faults.
    """

    def __init__(
        self, path: Path, place: Place | str, cause: str, quoted: str = "", details: Iterable[str] = ()
    ) -> None:
        super().__init__(path, place, cause)
        self.path = path
        self.place = Place(None, place) if isinstance(place, str) else place
        self.cause = cause
        self.quoted = quoted
        self.details = tuple(details)

    def __str__(self) -> str:
        return describe(self.path, self.place, self.cause)


class BadValue(Exception):
    """A fault whose file and line are not known yet. Each level that it rises through extends `route`.

    `key` is the entry whose line is reported, when the fault lies in a map and the cause already names it.
    `quoted` is as for `BadFile`.
    """

    def __init__(self, cause: str, key: str | None = None, *, quoted: str = "") -> None:
        super().__init__(cause)
        self.cause = cause
        self.key = key
        self.quoted = quoted
        self.route: Route = ()

    def under(self, step: str | int) -> "BadValue":
        self.route = (step, *self.route)
        return self

    @property
    def full_route(self) -> Route:
        return self.route if self.key is None else (*self.route, self.key)


def where(path: Path, line: int | None) -> str:
    name = "<stdin>" if path == STANDARD_INPUT else str(path)
    return f"{name}:{line}" if line else name


def describe(path: Path, place: Place, cause: str) -> str:
    return ": ".join(part for part in (where(path, place.line), place.label, cause) if part)


def format_route(route: Route) -> str:
    """Returns a route as people read it, such as `nodes[3].capacity`."""
    steps = (f"[{step}]" if isinstance(step, int) else f".{step:.80}" for step in route)
    return "".join(steps).removeprefix(".")


def normalize(word: str) -> str:
    """Drops a word's case and separators, so that `maxPerNode` and `Max per_node` are equal."""
    return re.sub(r"[\s_-]", "", word).casefold()


def closest(word: str, known: Iterable[str], cutoff: float = 0.65) -> str | None:
    """Returns the known word that `word` most likely misspells, if any."""
    normalized = normalize(word[:200])
    by_normal_form = {normalize(candidate): candidate for candidate in known}
    if normalized in by_normal_form:
        return by_normal_form[normalized]
    # Swapped letters make a short word look far off to difflib.
    swapped = [candidate for candidate in by_normal_form if sorted(candidate) == sorted(normalized)]
    matches = swapped or get_close_matches(normalized, by_normal_form, n=1, cutoff=cutoff)
    return by_normal_form[matches[0]] if matches else None


def suggest(word: str, known: Iterable[str]) -> str:
    """Returns the end of a message that offers the closest known word, or "" when none is close."""
    match = closest(word, known)
    return "" if match is None else f"; did you mean {match!r}?"
