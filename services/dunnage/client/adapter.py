"""Carries out an `events` fleet's orders, and makes the right reports about them.

It asks which orders stand, so it keeps nothing between runs. Orders about different workloads and pools run
in parallel, and those about one in turn. A report is made only while its order still stands, and from the
workload's newest record, so that it does not undo what the platform has reported meanwhile.
"""

import asyncio
import logging
from collections.abc import Hashable, Iterable, Sequence
from contextlib import suppress
from time import monotonic
from typing import NamedTuple

from msgspec.structs import replace
from nats.errors import Error as NatsError

from dunnage.client.connection import Client, Refused
from dunnage_schemas import inbound
from dunnage_schemas.base import Schema
from dunnage_schemas.model import Node
from dunnage_schemas.orders import Evict, Migrate, Order, Orders, Resize, Scale, Start

_AT_ONCE = 32
_ASK_EVERY_SECONDS, _ANSWER_SECONDS = 0.2, 5.0
# An order that still stands this long after its call or its report is taken up again.
_REPEAT_SECONDS = 5.0

log = logging.getLogger("dunnage.client")


class Failed(Exception):
    """An adapter raises this when an order was not carried out, and never will be."""


class Adapter:
    """Override the methods for what your platform can do, and run `serve`.

    A method returns once its order is done. It must be safe to repeat: it is called again after a restart,
    and after any exception but `Failed`, since nobody then knows what became of the order.
    """

    # Whether an evicted workload waits for another node. Otherwise it is gone.
    requeues = False

    async def start(self, order: Start) -> None:
        raise Failed("the adapter cannot start workloads")

    async def resize(self, order: Resize) -> None:
        raise Failed("the adapter cannot resize workloads")

    async def evict(self, order: Evict) -> None:
        raise Failed("the adapter cannot evict workloads")

    async def migrate(self, order: Migrate) -> None:
        raise Failed("the adapter cannot move workloads")

    async def scale(self, order: Scale) -> Iterable[Node] | None:
        """Return the new nodes, or publish them yourself once they have booted."""
        raise Failed("the adapter cannot resize pools")

    async def serve(self, client: Client) -> None:
        """Carry out orders until cancelled. Run one for each fleet. Outages are waited out."""
        await _Serving(self, client).run()


class _Outcome(NamedTuple):
    # Why the order failed, if it did.
    failure: str | None = None
    nodes: Sequence[Node] = ()


class _Serving:
    def __init__(self, adapter: Adapter, client: Client) -> None:
        self._adapter, self._client = adapter, client
        self._revision, self._answered_at = 0, 0.0
        self._busy: set[Hashable] = set()
        # By the key of each order: what came of its call, and until when it is left alone.
        self._outcomes: dict[Hashable, _Outcome] = {}
        self._resting: dict[Hashable, float] = {}
        self._finished = asyncio.Event()

    async def run(self) -> None:
        trouble, calls = None, set[asyncio.Task[None]]()
        try:
            while True:
                self._finished.clear()
                try:
                    calls |= await self._take_up(await self._client.orders(_ANSWER_SECONDS))
                    trouble = None
                except (Refused, NatsError, TimeoutError) as error:
                    if isinstance(error, Refused) and not error.retry:
                        raise
                    if trouble != (trouble := repr(error)):
                        log.warning("no orders can be carried out for now: %s", trouble)
                with suppress(TimeoutError):
                    async with asyncio.timeout(_ASK_EVERY_SECONDS):
                        await self._finished.wait()
                calls = {call for call in calls if not call.done()}
        finally:
            for call in calls:
                call.cancel()
            await asyncio.gather(*calls, return_exceptions=True)

    async def _take_up(self, answer: Orders) -> set[asyncio.Task[None]]:
        """Report what is done, and begin what is new. An answer from a scheduler that lags is dropped."""
        moment = monotonic()
        # A fleet that was restored stays at a lower revision.
        if answer.revision < self._revision and moment < self._answered_at + _REPEAT_SECONDS:
            return set()
        self._revision, self._answered_at = answer.revision, moment
        standing = {_key(order): order for order in answer.orders}
        self._resting = {key: until for key, until in self._resting.items() if until > moment}
        if not answer.more:
            self._outcomes = {key: outcome for key, outcome in self._outcomes.items() if key in standing}
        due = {key: order for key, order in standing.items() if key not in self._resting}
        for key, order in due.items():
            if isinstance(order, Migrate) and not order.started:
                self._outcomes[key] = _Outcome()
        done = {key: self._outcomes[key] for key in due if key in self._outcomes}
        await self._client.publish(*(event for key in done for event in self._reports(due[key], done[key])))
        for key in done:
            self._resting[key] = moment + _REPEAT_SECONDS
            del due[key]
            if done[key].failure:
                del self._outcomes[key]
        calls = set()
        for order in due.values():
            if (
                len(self._busy) < _AT_ONCE
                and _subject(order) not in self._busy
                and _key(order) not in self._outcomes
            ):
                self._busy.add(_subject(order))
                calls.add(asyncio.create_task(self._carry_out(order)))
        return calls

    async def _carry_out(self, order: Order) -> None:
        # Each method is named as its order is.
        method = getattr(self._adapter, str(order.__struct_config__.tag))
        try:
            result = await method(order)
            self._outcomes[_key(order)] = _Outcome(
                nodes=list(result or ()) if isinstance(order, Scale) else ()
            )
        except Failed as failure:
            self._outcomes[_key(order)] = _Outcome(str(failure)[:1000] or "no reason given")
        except Exception:
            log.exception("an order will be tried again: %s", _key(order))
            self._resting[_key(order)] = monotonic() + _REPEAT_SECONDS
        self._busy.remove(_subject(order))
        self._finished.set()

    def _reports(self, order: Order, outcome: _Outcome) -> Sequence[Schema]:
        if outcome.failure:
            return _failure_reports(order, outcome.failure)
        match order:
            case Start(workload=workload):
                return [workload]
            case Resize(workload=workload):
                reserved = workload.reserved or workload.requests
                return [
                    inbound.GrantConfirmation(workload=workload.name, uid=workload.uid, reserved=reserved)
                ]
            case Evict(workload=workload) if not self._adapter.requeues:
                return [
                    inbound.WorkloadRemoval(name=workload.name, uid=workload.uid, version=workload.version)
                ]
            case Evict(workload=workload, started=False):
                return [
                    inbound.PlacementFailure(workload=workload.name, node=workload.node, reason="evicted")
                ]
            case Evict(workload=workload):
                # A report at the stored version would not change where it runs.
                return [replace(workload, node=None, devices={}, ending=False, version=None)]
            case Migrate(started=False):
                return [inbound.MoveStart(id=order.id)]
            case Migrate():
                return [inbound.MoveFinish(id=order.id, outcome="succeeded")]
            case Scale():
                return [
                    inbound.PoolConfirmation(pool=order.pool, size=order.target),
                    *(replace(node, pool=order.pool) for node in outcome.nodes),
                    *(inbound.NodeRemoval(name=name) for name in order.remove),
                ]


def _failure_reports(order: Order, reason: str) -> Sequence[Schema]:
    """A grant or an eviction that fails has no report. The first stays charged, and the second times out."""
    match order:
        case Start(workload=workload):
            return [inbound.PlacementFailure(workload=workload.name, revision=order.revision, reason=reason)]
        case Migrate():
            return [inbound.MoveFinish(id=order.id, outcome="failed", reason=reason)]
        case Scale():
            return [inbound.PoolFailure(pool=order.pool, reason=reason, nodes=order.remove)]
    return []


def _subject(order: Order) -> Hashable:
    return ("pool", order.pool) if isinstance(order, Scale) else order.workload.name


def _key(order: Order) -> Hashable:
    """It stays the same for as long as an order asks for the same thing."""
    match order:
        case Resize():
            return "resize", order.workload.name, order.workload.uid, order.workload.reserved
        case Migrate():
            return "migrate", order.id, order.started
        case Scale():
            return order
    return type(order).__name__.lower(), order.workload.name, order.revision
