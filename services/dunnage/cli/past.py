"""A fleet's past, from its servers or from an exported file. Nothing here writes to either."""

import asyncio
import re
from collections.abc import AsyncGenerator, AsyncIterator, Awaitable, Callable
from contextlib import aclosing
from datetime import UTC, datetime
from pathlib import Path
from typing import NamedTuple, TypeVar

from msgspec import DecodeError, Struct

from dunnage.cli.client import with_fleet
from dunnage.cli.errors import BadInput, Failure
from dunnage.files.archive import Archive, open_archive
from dunnage.files.errors import BadFile, BadValue
from dunnage.files.image import Image
from dunnage.files.scalars import read_moment
from dunnage.runtime.fleet import Fleet
from dunnage.runtime.tasks import Interrupted, now
from dunnage_schemas.base import with_zone
from dunnage_schemas.codec import decode
from dunnage_schemas.quantities import Duration

T = TypeVar("T")
# A revision or a time.
Moment = int | datetime

_LONG_AGO = datetime.min.replace(tzinfo=UTC)


class Logged(NamedTuple):
    revision: int
    at: datetime
    event: bytes

    def is_before(self, moment: Moment | None) -> bool:
        return moment is not None and (
            self.revision < moment if isinstance(moment, int) else self.at < moment
        )

    def is_after(self, moment: Moment | None) -> bool:
        return moment is not None and (
            self.revision > moment if isinstance(moment, int) else self.at > moment
        )


class _Timed(Struct):
    time: datetime


def _logged(revision: int, event: bytes) -> Logged:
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
        return with_zone(read_moment(written))
    except (BadValue, ValueError):
        raise BadInput(
            f"{flag}: {written!r:.60} is not a revision, a time such as 2026-01-31T08:00:00Z, "
            "or a time ago such as 10m"
        ) from None


def check_order(start: Moment | None, end: Moment | None) -> None:
    if start is not None and type(start) is type(end) and _at(start).is_after(end):
        raise BadInput("--since is later than --until")


def _at(moment: Moment) -> Logged:
    return Logged(moment, _LONG_AGO, b"") if isinstance(moment, int) else Logged(0, moment, b"")


def spelled(at: datetime) -> str:
    """Exactly, so that it can be given as a moment."""
    return at.isoformat(timespec="microseconds").replace("+00:00", "Z")


async def live_facts(
    fleet: Fleet, after: int, through: int | None, inbox: int = 0
) -> AsyncGenerator[Logged, None]:
    """Reading goes on where it broke off, as it does when a pager holds up the output."""
    while True:
        began = after
        try:
            async with aclosing(fleet.history.facts(after, through, inbox)) as facts:
                async for tip, event in facts:
                    after = tip.revision
                    yield _logged(after, event)
            return
        except Interrupted:
            if after == began:
                raise


async def _filed_facts(archive: Archive) -> AsyncGenerator[Logged, None]:
    for revision, event in enumerate(archive.facts(), archive.base.revision + 1):
        yield _logged(revision, event)


class Past:
    """A state, and the facts after it. They are read once, in order."""

    def __init__(self, fleet: str, base: Image, facts: AsyncIterator[Logged]) -> None:
        self.fleet = fleet
        # Where reading has got to. The empty state is before every time.
        self._reached = Logged(base.revision, (base.revision and with_zone(base.at)) or _LONG_AGO, b"")
        # The next fact, if it has been read and found to be too late.
        self.upcoming: Logged | None = None
        self._base, self._facts = base, facts

    @property
    def revision(self) -> int:
        return self._reached.revision

    async def image(self, flag: str, moment: Moment | None) -> Image:
        """The state at a moment, or else the earliest. It can be asked for once, before any fact."""
        image = self._base
        if moment is None:
            return image
        if self._reached.is_after(moment):
            known = f", {spelled(image.at)}" if image.at else ""
            raise BadInput(f"{flag}: nothing is kept from before revision {image.revision}{known}")
        async for fact in self.through(flag, moment):
            image.fold(fact.event)
        return image

    async def through(self, flag: str, moment: Moment | None) -> AsyncIterator[Logged]:
        """The next facts, up to a moment or else to the end."""
        if self._reached.is_after(moment):
            raise BadInput(f"{flag}: this is before the start, which is at revision {self.revision}")
        while self.revision != moment:
            self.upcoming = fact = self.upcoming or await anext(self._facts, None)
            if fact is None and isinstance(moment, int):
                raise BadInput(f"{flag}: the log ends at revision {self.revision}")
            if fact is None or fact.is_after(moment):
                return
            self.upcoming, self._reached = None, fact
            yield fact


def with_file(file: Path, fleet: str | None, work: Callable[[Past], Awaitable[T]]) -> T:
    with open_archive(file) as archive, archive.placed():
        if fleet not in (None, archive.fleet):
            raise BadFile(file, "", f"this is the log of the fleet {archive.fleet!r}, not of {fleet!r}")

        async def read() -> T:
            return await work(Past(archive.fleet, archive.base, _filed_facts(archive)))

        return asyncio.run(read())


def with_log(config: Path | None, fleet: str | None, work: Callable[[Fleet], Awaitable[T]]) -> T:
    try:
        return with_fleet(config, fleet, work)
    except DecodeError as error:
        raise Failure(f"the log holds a fact that cannot be read: {error}") from None


async def live_past(fleet: Fleet, start: Moment | None, work: Callable[[Past], Awaitable[T]]) -> T:
    """From the last checkpoint that is not after `start`, to where the log ends now."""
    usable = [
        one
        for one in (await fleet.checkpoints.listed() if start is not None else ())
        if not Logged(one.revision, one.at, b"").is_after(start)
    ]
    base = await (fleet.checkpoints.load(usable[-1]) if usable else fleet.history.base())
    end = await fleet.log.last_revision()
    async with aclosing(live_facts(fleet, base.revision, end, base.inbox)) as facts:
        return await work(Past(fleet.name, base, facts))
