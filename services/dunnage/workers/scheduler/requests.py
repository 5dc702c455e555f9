"""Placement by request and reply.

A request's event goes through the inbox like any other, so it is ordered with them and outlives this
process. The reply is sent once the decision is logged. While nothing else waits, the decision is made first
and goes with the event, so that the ledger logs both at once.
"""

from contextlib import nullcontext, suppress
from functools import partial
from typing import Any
from uuid import uuid4

from faststream.message import StreamMessage
from faststream.nats import NatsBroker
from msgspec import Raw
from msgspec.structs import replace
from nats.aio.msg import Msg

from dunnage.engine.planners.scheduler import Scheduler
from dunnage.engine.rules import Invalid
from dunnage.engine.rules.identity import STALE, are_namesakes
from dunnage.engine.rules.placements import decided, fits_somewhere
from dunnage.engine.state import State
from dunnage.files.storage.formats import cloud_event
from dunnage.runtime.base import log_context
from dunnage.runtime.base.tasks import OUTAGES, describe, now
from dunnage.runtime.base.telemetry import log
from dunnage.runtime.fleet.context import FleetContext
from dunnage.runtime.fleet.handles import Fleet
from dunnage.runtime.metrics.timing import DecisionTimer
from dunnage.runtime.store.cloud_events import structured
from dunnage.runtime.store.inbox import parse_event
from dunnage.workers.scheduler.orders import orders_reply
from dunnage_schemas import subjects
from dunnage_schemas.codec import decode, encode
from dunnage_schemas.facts import Error
from dunnage_schemas.model import Workload
from dunnage_schemas.records import Explanation, WorkloadRecord

# A request is sent as the first type, and stored as the second, which the ledger never takes for a report.
_SENT, _STORED = "workload.observed", "workload.requested"
# After this, the ledger is asked what became of a request that took its decision along.
_SOON_SECONDS = 0.02


def subscribe(broker: NatsBroker, context: FleetContext) -> None:
    scheduler, subject = Scheduler(DecisionTimer(context.fleet.name)), subjects.place(context.fleet.name)

    async def undecoded(message: Any) -> Any:
        return message

    async def send(request: StreamMessage[Msg], reply: bytes) -> None:
        if request.reply_to:
            # FastStream's own clients tell replies apart by this.
            headers = {"correlation_id": request.correlation_id}
            with suppress(*OUTAGES):
                await context.fleet.nats.publish(request.reply_to, reply, headers=headers)

    async def respond(request: StreamMessage[Msg]) -> None:
        context.fleet.clock.use()
        payload = structured(request.raw_message.headers, request.body)
        await send(request, await _outcome(context, scheduler, payload))

    # FastStream's own concurrency and replies would add a tenth to a request's time.
    @broker.subscriber(subject, queue="scheduler", no_reply=True, decoder=undecoded)
    async def place(request: StreamMessage[Msg]) -> None:
        await context.requests.start(partial(respond, request))

    @broker.subscriber(
        subjects.orders(context.fleet.name), queue="scheduler", no_reply=True, decoder=undecoded
    )
    async def orders(request: StreamMessage[Msg]) -> None:
        context.fleet.clock.use()
        await send(request, orders_reply(context.fleet))


async def _outcome(context: FleetContext, scheduler: Scheduler, payload: bytes) -> bytes:
    try:
        async with context.requests.answering(context.fleet.settings.request_timeout.total_seconds()):
            return await _answer(context, scheduler, payload)
    except Invalid as error:
        log.info("a placement request was refused", cause=str(error)[:500], **_about(context, payload))
        return _error(context, str(error), retry=False)
    except TimeoutError:
        obstacle = context.fleet.log.damage or context.mirror.state.undecidable
        why = obstacle or "the ledger is away or the backlog is long"
        return _error(context, f"no decision in time, though one may still come: {why}", retry=True)
    except OUTAGES as error:
        return _error(context, f"the request could not be stored: {describe(error)}", retry=True)
    except Exception as error:  # noqa: BLE001 - logged, and the caller is owed a reply
        log.exception("a placement request failed", **_about(context, payload))
        return _error(context, f"the scheduler failed: {error!r}", retry=True)


def _about(context: FleetContext, payload: bytes) -> dict[str, object]:
    """A subscriber does not run in its worker's task, whose lines have the first two already."""
    return {"fleet": context.fleet.name, "worker": context.worker, **log_context.of_event(payload)}


def _error(context: FleetContext, reason: str, *, retry: bool) -> bytes:
    error = Error(reason=reason[:2000], retry=retry)
    return cloud_event(context.fleet.name, uuid4().hex, error.TYPE, error, now())


async def _answer(context: FleetContext, scheduler: Scheduler, payload: bytes) -> bytes:
    fleet, workload = context.fleet, parse_event(_SENT, payload).data
    assert isinstance(workload, Workload)
    name, stored = workload.name, encode(decode(payload, dict[str, Raw]) | {"type": _STORED})
    state = await fleet.mirror.until(lambda _: True)
    alone = context.mode == "act" and not context.requests.deciding.locked()
    decision = scheduler.decide_early(state, workload, now()) if alone else None
    async with context.requests.deciding if decision else nullcontext():
        sequence = await fleet.inbox.ask(_STORED, stored, decision)
        if decision and await fleet.mirror.within(_SOON_SECONDS, partial(_is_placed, name, sequence)):
            return _reply(fleet, fleet.mirror.state, workload)
    verdict = await fleet.ledger.judged([sequence])
    for reason in verdict.refused_events.values():
        if not reason.startswith(STALE):
            raise Invalid(reason)
    if workload.foreign:
        raise Invalid("the workload is recorded, but it is foreign: another scheduler places it")
    if context.mode != "act":
        raise Invalid(f"the workload is recorded, but the scheduler's mode is {context.mode}")
    state = await fleet.mirror.until(
        lambda state: state.revision >= verdict.revision and _settled(state, name)
    )
    record = state.workloads.get(name)
    for reason in verdict.refused_events.values():
        if record and not _has_all(record, workload):
            raise Invalid(reason)
    return _reply(fleet, state, workload)


def _has_all(record: WorkloadRecord, request: Workload) -> bool:
    """Whether a record is an answer to a request that was dropped as stale, and so was never judged."""
    return request.node in (None, record.node) and all(
        name in record.step or amount <= record.requests.get(name, 0)
        for name, amount in request.requests.items()
    )


def _is_placed(name: str, sequence: int, state: State) -> bool:
    return state.inbox >= sequence and name in state.flagged.of("placed")


def _reply(fleet: Fleet, state: State, request: Workload) -> bytes:
    record = state.workloads.get(request.name)
    if record is None or are_namesakes(request, record):
        raise Invalid("the workload was removed, or its event was dropped as stale or for a repeated id")
    explanation = state.explanations.get(record.name) or Explanation(
        workload=record.name,
        reason=f"it was seen on {record.node}",
        pipeline="",
        nodes=0,
        revision=record.seen,
    )
    fact = replace(decided(record, explanation), revision=explanation.revision)
    return cloud_event(fleet.name, str(fact.revision), fact.TYPE, fact, explanation.at or now())


def _settled(state: State, name: str) -> bool:
    """Whether the workload's record is an answer, and not about to be replaced by one."""
    record = state.workloads.get(name)
    if record is None or record.node is not None:
        return True
    return record.state == "unschedulable" and not fits_somewhere(state, record)
