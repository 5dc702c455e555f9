"""Reads a fleet's past for a command, from its servers or from an exported file. It writes to neither."""

import asyncio
from collections.abc import AsyncGenerator, AsyncIterator, Awaitable, Callable, Coroutine
from contextlib import aclosing
from pathlib import Path
from typing import TypeVar

from msgspec import DecodeError

from dunnage.cli.base.errors import BadInput, Failure
from dunnage.cli.config.client import with_fleet
from dunnage.files.errors import BadFile
from dunnage.files.storage.archive import Archive, open_archive
from dunnage.files.storage.folds import EncodedState
from dunnage.runtime.admin import log_range
from dunnage.runtime.admin.log_range import LONG_AGO, Logged, Moment, format_time, live_facts, moment_of
from dunnage.runtime.fleet.handles import Fleet
from dunnage_schemas.base import with_zone

T = TypeVar("T")
Reading = Callable[["LogCursor"], Coroutine[None, None, T]]


async def _filed_facts(archive: Archive[EncodedState]) -> AsyncGenerator[Logged, None]:
    for revision, event in enumerate(archive.facts(), archive.base.revision + 1):
        yield log_range.logged(revision, event)


class LogCursor:
    """Goes once through a log: it starts at a state, and gives the facts after that in order."""

    def __init__(self, fleet: str, base: EncodedState, facts: AsyncIterator[Logged]) -> None:
        self.fleet = fleet
        # Where reading has got to. The empty state is before every time.
        self._reached = Logged(base.revision, (base.revision and with_zone(base.at)) or LONG_AGO, b"")
        # The next fact, if it has been read and found to be too late.
        self.upcoming: Logged | None = None
        self._base, self._facts = base, facts

    @property
    def revision(self) -> int:
        return self._reached.revision

    async def state_at(self, flag: str, moment: Moment | None) -> EncodedState:
        """Return the state at a moment, or else the earliest. Call it only once, before reading any fact."""
        encoded = self._base
        if moment is None:
            return encoded
        if self._reached.is_after(moment):
            known = f", {format_time(encoded.at)}" if encoded.at else ""
            raise BadInput(f"{flag}: nothing is kept from before revision {encoded.revision}{known}")
        async for fact in self.through(flag, moment):
            encoded.fold(fact.event)
        return encoded

    async def through(self, flag: str, moment: Moment | None) -> AsyncIterator[Logged]:
        """Yield the next facts, up to a moment or else to the end."""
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


def with_file(file: Path, fleet: str | None, work: Reading[T]) -> T:
    with open_archive(file) as archive, archive.locating_errors():
        if fleet not in (None, archive.fleet):
            raise BadFile(file, "", f"this is the log of the fleet {archive.fleet!r}, not of {fleet!r}")
        return asyncio.run(work(LogCursor(archive.fleet, archive.base, _filed_facts(archive))))


def with_log(config: Path | None, fleet: str | None, work: Callable[[Fleet], Awaitable[T]]) -> T:
    try:
        return with_fleet(config, fleet, work)
    except DecodeError as error:
        raise Failure(f"the log holds a fact that cannot be read: {error}") from None


def fleet_moments(
    config: Path | None, fleet: str | None, since: str | None, until: str | None
) -> tuple[Moment | None, Moment | None]:
    """A time ago counts back from the fleet's time, by which its facts are dated."""

    async def read(_: Fleet) -> tuple[Moment | None, Moment | None]:
        return moment_of("--since", since), moment_of("--until", until)

    return with_fleet(config, fleet, read) if since or until else (None, None)


async def with_cursor(fleet: Fleet, start: Moment | None, work: Reading[T]) -> T:
    """Run `work` on the log from the last checkpoint that is not after `start`, to where it ends now."""
    usable = [
        checkpoint
        for checkpoint in (await fleet.checkpoints.listed() if start is not None else ())
        if not Logged(checkpoint.revision, checkpoint.at, b"").is_after(start)
    ]
    base = await (fleet.checkpoints.load(usable[-1]) if usable else fleet.history.base())
    end = await fleet.log.last_revision()
    async with aclosing(live_facts(fleet, base.revision, end, base.inbox)) as facts:
        return await work(LogCursor(fleet.name, base, facts))
