"""Checks that the checkpoints and Redis are what folding the log gives. It only reads."""

import asyncio
from collections.abc import Iterator
from time import monotonic
from typing import Any

from msgspec import DecodeError, Struct

from dunnage.files.storage.folds import EncodedState
from dunnage.runtime.fleet.handles import Fleet
from dunnage_schemas.codec import decode

REDIS = "Redis"
_STANDSTILL_SECONDS = 5.0
_POLL_SECONDS = 0.05


class Discrepancy(Struct, frozen=True, omit_defaults=True):
    # Redis, or a checkpoint.
    where: str
    cause: str
    table: str | None = None
    key: str | None = None


class Verification(Struct, frozen=True, rename="camel"):
    # The fold began at `since`, and Redis was at `revision`. The log had reached `log_revision` before that.
    since: int
    revision: int
    log_revision: int
    records: int
    # Deleting this key makes the ledger rebuild Redis.
    head: str
    # These are the revisions of the checkpoints that were compared.
    checkpoints: list[int]
    differences: list[Discrepancy]


async def verify(fleet: Fleet) -> Verification:
    """Compare the copies of a fleet, which may be running, with its log."""
    return await fleet.history.retry_if_trimmed(lambda: _verify(fleet), lambda found: bool(found.differences))


async def _verify(fleet: Fleet) -> Verification:
    folded, end = await fleet.history.base(), await fleet.log.last_revision()
    await _let_catch_up(fleet, end)
    stored, tip, whole = await fleet.snapshot.contents()
    since, found = folded.revision, list[Discrepancy]()
    listed = await fleet.checkpoints.listed()
    later = {checkpoint.revision: checkpoint for checkpoint in listed if checkpoint.revision > since}
    comparable = tip.revision >= max(since, 1) and await fleet.log.holds(tip)
    for revision in sorted({*later, tip.revision} if comparable else later):
        await fleet.history.advance(folded, revision)
        if revision in later:
            saved = await fleet.checkpoints.load(later[revision])
            found += _compared(f"checkpoint {revision}", saved, folded)
        if comparable and revision == tip.revision:
            differences = list(_compared(REDIS, stored, folded))
            found += differences or ([] if whole else [Discrepancy(REDIS, "its head gives wrong sizes")])
    if tip.revision == 0:
        found.append(Discrepancy(REDIS, "it has no head" if stored.tables else "it is empty"))
    elif not comparable:
        cause = f"its revision {tip.revision} is of another log, or older than any that is kept"
        found.append(Discrepancy(REDIS, cause))
    elif tip.revision < end:
        found.append(Discrepancy(REDIS, f"it stays at revision {tip.revision}, and the log is at {end}"))
    records, head = sum(map(len, stored.tables.values())), fleet.snapshot.key("head")
    return Verification(since, tip.revision, end, records, head, list(later), found)


async def _let_catch_up(fleet: Fleet, end: int) -> None:
    """A running ledger has Redis a moment behind, so wait for as long as it advances."""
    reached, since = -1, 0.0
    while (revision := await fleet.snapshot.revision()) < end:
        if revision != reached:
            reached, since = revision, monotonic()
        elif monotonic() - since > _STANDSTILL_SECONDS:
            return
        await asyncio.sleep(_POLL_SECONDS)


def _compared(where: str, copy: EncodedState, folded: EncodedState) -> Iterator[Discrepancy]:
    if copy.inbox != folded.inbox:
        yield Discrepancy(where, f"its inbox position is {copy.inbox}, and the log's is {folded.inbox}")
    for table in sorted(copy.tables.keys() | folded.tables.keys()):
        held, due = copy.tables.get(table, {}), folded.tables.get(table, {})
        for key in sorted({key for key, _ in held.items() ^ due.items()}):
            yield Discrepancy(where, _difference(held.get(key), due.get(key)), table, key)


def _difference(held: bytes | None, due: bytes | None) -> str:
    if held is None or due is None:
        return "it is missing" if held is None else "the log has no such record"
    try:
        ours, theirs = decode(held, dict[str, Any]), decode(due, dict[str, Any])
    except DecodeError:
        return "it differs"
    fields = sorted(name for name in ours.keys() | theirs.keys() if ours.get(name) != theirs.get(name))
    return f"it differs in {', '.join(fields)}" if fields else "it is written differently"
