"""How a fault in a file is told: the file, the place and the cause."""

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

    `quoted` is the part of `cause`, if any, that repeats a value of the file.
    """

    def __init__(self, path: Path, place: Place | str, cause: str, quoted: str = "") -> None:
        super().__init__(path, place, cause)
        self.path = path
        self.place = Place(None, place) if isinstance(place, str) else place
        self.cause = cause
        self.quoted = quoted

    def discreet(self) -> "BadFile":
        """The same fault, without the value."""
        cause = self.cause.replace(self.quoted, "(not shown)") if self.quoted else self.cause
        return BadFile(self.path, self.place, cause)

    def __str__(self) -> str:
        return describe(self.path, self.place, self.cause)


class BadValue(Exception):
    """A fault whose file and line are not known yet. Each level that it rises through extends `route`.

    `key` is the entry to point at, when the fault lies in a map and the cause already names the entry.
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
    def spot(self) -> Route:
        return self.route if self.key is None else (*self.route, self.key)


def where(path: Path, line: int | None) -> str:
    name = "<stdin>" if path == STANDARD_INPUT else str(path)
    return f"{name}:{line}" if line else name


def describe(path: Path, place: Place, cause: str) -> str:
    return ": ".join(part for part in (where(path, place.line), place.label, cause) if part)


def spell(route: Route) -> str:
    """A route as people read it, such as `nodes[3].capacity`."""
    steps = (f"[{step}]" if isinstance(step, int) else f".{step:.80}" for step in route)
    return "".join(steps).removeprefix(".")


def fold(word: str) -> str:
    """The word without case and separators, so that `maxPerNode` and `Max per_node` are alike."""
    return re.sub(r"[\s_-]", "", word).casefold()


def closest(word: str, known: Iterable[str], cutoff: float = 0.65) -> str | None:
    """The known word that `word` is most likely a slip for."""
    folded = fold(word[:200])
    by_fold = {fold(candidate): candidate for candidate in known}
    if folded in by_fold:
        return by_fold[folded]
    # Swapped letters make a short word look far off to difflib.
    swapped = [candidate for candidate in by_fold if sorted(candidate) == sorted(folded)]
    matches = swapped or get_close_matches(folded, by_fold, n=1, cutoff=cutoff)
    return by_fold[matches[0]] if matches else None


def suggest(word: str, known: Iterable[str]) -> str:
    """The end of a message that offers the closest known word, or "" when none is close."""
    match = closest(word, known)
    return "" if match is None else f"; did you mean {match!r}?"
