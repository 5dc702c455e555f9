"""Builds a fleet's log anew, for `restore` and `recover`.

Until it is opened, the log's stream takes only the subject of restored facts. So no ledger can write to it,
and nothing that follows the log takes an old fact for a new order.
"""

from collections.abc import Sequence
from contextlib import suppress
from uuid import uuid4

from nats.js.errors import NotFoundError

from dunnage.files.storage.folds import EncodedState
from dunnage.files.storage.formats import format_of
from dunnage.runtime.base.tasks import Interrupted, now
from dunnage.runtime.broker import streams
from dunnage.runtime.broker.log_identity import Label, message_id
from dunnage.runtime.broker.tail import Tip
from dunnage.runtime.fleet.handles import Fleet
from dunnage.runtime.store.log import fact_headers
from dunnage_schemas import subjects
from dunnage_schemas.facts import Fact, RecordsKept

_FILLERS_AT_ONCE = 10_000


async def create(fleet: Fleet, first: int, label: Label, tries: int = 10) -> None:
    """Put an empty, closed log in the place of the present one. A running worker may make its own first."""
    closed = streams.log_stream(fleet.name).evolve(
        description=str(label), subjects=[streams.restored_subject(fleet.name)], first_seq=first or None
    )
    for _ in range(tries):
        with suppress(NotFoundError):
            await fleet.nats.jetstream().delete_stream(fleet.log.stream)
        found = await streams.ensure_stream(fleet.nats, closed, fleet.replicas)
        if found.description == closed.description:
            return
    raise Interrupted("a worker is running, and has made an empty log; stop it, and run this again")


async def start_from(fleet: Fleet, label: Label, base: EncodedState) -> Tip:
    """Have an empty, closed log start at the revision of `base`, and save that state as its checkpoint."""
    await _skip_to(fleet, base.revision)
    anchor = fleet.log.entry(RecordsKept(revision=base.revision, inbox=base.inbox), base.at or now())
    tip = await append(fleet, label, base.revision - 1, [anchor.payload])
    await fleet.checkpoints.save(base, tip)
    return tip


async def _skip_to(fleet: Fleet, revision: int) -> None:
    """NATS before 2.10 ignores a stream's `first_seq`, so there the earlier sequences are used up."""
    subject, jetstream = streams.restored_subject(fleet.name), fleet.nats.jetstream()
    while (missing := revision - 1 - await fleet.log.last_revision()) > 0:
        for _ in range(min(missing, _FILLERS_AT_ONCE) - 1):
            await fleet.nats.publish(subject)
        await jetstream.publish(subject, timeout=60)
        await jetstream.purge_stream(fleet.log.stream)


async def append(fleet: Fleet, label: Label, after: int, events: Sequence[bytes]) -> Tip:
    """Store the CloudEvents of facts, each in its own format, straight after the revision `after`."""
    subject, attempt = streams.restored_subject(fleet.name), uuid4().hex
    tip, burst = Tip(after), list[streams.Outgoing]()
    for number, event in enumerate(events, 1):
        tip = Tip(after + number, message_id(label.identity, attempt, number))
        burst.append((subject, event, fact_headers(tip, format_of(event))))
    if await streams.publish_burst(fleet.nats, burst) != list(range(after + 1, tip.revision + 1)):
        raise Interrupted(f"NATS did not store the facts after revision {after} where they belong")
    return tip


async def append_facts(fleet: Fleet, label: Label, after: int, facts: Sequence[Fact]) -> Tip:
    return await append(fleet, label, after, [fleet.log.entry(fact, now()).payload for fact in facts])


async def reopen(fleet: Fleet, label: Label) -> None:
    """Let ledgers write to the log again."""
    taken = [subjects.log(fleet.name), streams.restored_subject(fleet.name)]
    opened = {"description": str(label), "subjects": taken}
    await streams.reconfigure(fleet.nats, fleet.log.stream, lambda _: opened)
