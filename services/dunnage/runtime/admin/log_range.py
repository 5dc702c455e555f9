"""Finds the facts of a fleet's log between two moments, each of which is a revision or a time."""

import re
from collections import deque
from collections.abc import AsyncGenerator, Callable
from contextlib import aclosing
from datetime import UTC, datetime
from typing import Any, NamedTuple

from msgspec import Struct

from dunnage.files.errors import BadValue
from dunnage.files.scalars import read_time
from dunnage.runtime.base.tasks import Interrupted, now
from dunnage.runtime.fleet.handles import Fleet
from dunnage_schemas.base import with_zone
from dunnage_schemas.codec import decode
from dunnage_schemas.quantities import Duration

# A revision or a time.
Moment = int | datetime

LONG_AGO = datetime.min.replace(tzinfo=UTC)
# The last facts of a kind are sought backwards, in stretches that start at this length and double.
_FIRST_STRETCH = 256


class Logged(NamedTuple):
    revision: int
    at: datetime
    event: bytes

    def is_before(self, moment: Moment | None) -> bool:
        return self.revision < moment if isinstance(moment, int) else bool(moment and self.at < moment)

    def is_after(self, moment: Moment | None) -> bool:
        return self.revision > moment if isinstance(moment, int) else bool(moment and self.at > moment)


class _Timed(Struct):
    time: datetime


def logged(revision: int, event: bytes) -> Logged:
    at = decode(event, _Timed).time
    return Logged(revision, with_zone(at) or at, event)


def moment_of(flag: str, written: str | None) -> Moment | None:
    if written is None:
        return None
    if re.fullmatch(r"[0-9]{1,18}", written):
        return int(written)
    try:
        if re.match(r"[0-9.]+\s*[dhms]", written):
            return now() - Duration.parse(written)
        return with_zone(read_time(written))
    except (BadValue, ValueError):
        raise BadValue(
            f"{flag}: {written!r:.60} is not a revision, a time such as 2026-01-31T08:00:00Z, "
            "or a time ago such as 10m"
        ) from None


def check_order(start: Any, end: Any, prefix: str = "--") -> None:
    """Each is a moment or None. A revision cannot be compared with a time."""
    if start is not None and type(start) is type(end) and start > end:
        raise BadValue(f"{prefix}since is later than {prefix}until")


def format_time(at: datetime) -> str:
    """Write a time to the microsecond, so that it can be given back as a moment."""
    return at.isoformat(timespec="microseconds").replace("+00:00", "Z")


async def live_facts(
    fleet: Fleet, after: int, through: int | None, inbox: int = 0
) -> AsyncGenerator[Logged, None]:
    """Yield the log's facts. Reading resumes if it breaks off, as when a pager holds up the output."""
    while True:
        began = after
        try:
            async with aclosing(fleet.history.facts(after, through, inbox)) as facts:
                async for tip, event in facts:
                    after = tip.revision
                    yield logged(after, event)
            return
        except Interrupted:
            if after == began:
                raise


async def fact_at(fleet: Fleet, revision: int) -> Logged:
    (fact,) = [found async for found in live_facts(fleet, revision - 1, revision)]
    return fact


async def kept_revisions(fleet: Fleet) -> range:
    state = (await fleet.log.info()).state
    return range(max(state.first_seq, 1), state.last_seq + 1)


async def between(fleet: Fleet, kept: range, start: Moment | None, end: Moment | None) -> range:
    """Return the kept revisions that are neither before `start` nor after `end`."""
    first, stop = kept.start, kept.stop
    if isinstance(start, int):
        first = min(max(first, start), stop)
    elif start:
        first = await _first(fleet, kept, lambda fact: not fact.is_before(start))
    if isinstance(end, int):
        stop = max(min(stop, end + 1), kept.start)
    elif end:
        stop = await _first(fleet, kept, lambda fact: fact.is_after(end))
    return range(first, stop)


async def _first(fleet: Fleet, revisions: range, test: Callable[[Logged], bool]) -> int:
    """Find by binary search the first revision from which on a test holds."""
    while revisions:
        middle = revisions[len(revisions) // 2]
        holds = test(await fact_at(fleet, middle))
        revisions = range(revisions.start, middle) if holds else range(middle + 1, revisions.stop)
    return revisions.start


async def latest(
    fleet: Fleet, revisions: range, wanted: Callable[[Logged], bool], count: int
) -> list[Logged]:
    """Return the last `count` of the wanted facts, oldest first."""
    found, length = list[Logged](), _FIRST_STRETCH
    while revisions and len(found) < count:
        stretch, revisions, length = revisions[-length:], revisions[:-length], length * 2
        last = deque[Logged](maxlen=count - len(found))
        async with aclosing(live_facts(fleet, stretch[0] - 1, stretch[-1])) as facts:
            async for fact in facts:
                if wanted(fact):
                    last.append(fact)
        found[:0] = last
    return found
