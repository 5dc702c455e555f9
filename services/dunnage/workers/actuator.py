"""The actuator: has the platform carry out what the log says.

It works from the state and not from single facts, so whatever is unfinished after a restart is picked up.
Replicas share the work by name. Calls about different names run in parallel and those about one name in turn.
A call that bears no fruit is repeated.
"""

import asyncio
from collections.abc import Awaitable, Callable, Hashable, Iterator
from functools import partial
from typing import NamedTuple

from msgspec.structs import replace

from dunnage.engine.sizing import members, size_of
from dunnage.engine.state import State
from dunnage.runtime.application import Worker
from dunnage.runtime.context import FleetContext
from dunnage.runtime.ports import Events, Platform
from dunnage.runtime.tasks import end
from dunnage.runtime.telemetry import log
from dunnage_schemas.proposals import StartMove

_AT_ONCE = 32
_CALL_SECONDS = 30.0
_REPEAT_SECONDS = 30.0
_RETRY_SECONDS = 2.0


class Duty(NamedTuple):
    name: str
    # Changes whenever the call would ask for something else.
    key: Hashable
    call: Callable[[], Awaitable[Events]]


def duties(state: State, platform: Platform) -> Iterator[Duty]:
    if actuator := platform.actuator:
        for name in state.flagged.of("placed"):
            workload = state.workloads[name]
            yield Duty(name, ("place", state.explanations[name].revision), partial(actuator.place, workload))
        for name in state.flagged.of("granted") - state.flagged.of("placed"):
            workload = state.workloads[name]
            yield Duty(
                name, ("grant", workload.arrival, workload.reserved), partial(actuator.grant, workload)
            )
        for move in (state.moves[move_id] for move_id in state.moves_by_state.of("running")):
            yield Duty(move.workload, move.id, partial(actuator.move, move, state.workloads[move.workload]))
    if provider := platform.pools:
        for pool in state.pools.values():
            staying = [node.name for node in members(state, pool.name)]
            # A node that has gained a workload since its removal was logged waits until it is empty again.
            leaving = tuple(sorted(state.nodes_by_pool.of(pool.name).difference(staying, state.accounts)))
            if pool.target is not None or leaving:
                asked = replace(pool, target=size_of(state, pool) if pool.target is None else pool.target)
                key = ("resize", pool.name, asked.target, pool.grew_at, leaving)
                yield Duty(pool.name, key, partial(provider.resize, asked, staying, leaving))


async def run(context: FleetContext) -> None:
    fleet, clock = context.fleet, asyncio.get_running_loop().time
    if fleet.platform.actuator is None and fleet.platform.pools is None:
        return
    next_try: dict[Hashable, float] = {}
    calls: dict[str, asyncio.Task[None]] = {}

    async def perform(duty: Duty) -> None:
        try:
            async with asyncio.timeout(_CALL_SECONDS):
                await fleet.inbox.publish(await duty.call())
            next_try[duty.key] = clock() + _REPEAT_SECONDS
        except Exception as error:  # noqa: BLE001 - logged and tried again, without holding up the others
            log.warning("the platform did not take a call", about=duty.name, cause=repr(error))
            next_try[duty.key] = clock() + _RETRY_SECONDS

    async with context.peers() as peers:
        try:
            async for state in context.changes(paced=False):
                share = peers.share()
                mine = {duty.key: duty for duty in duties(state, fleet.platform) if share.owns(duty.name)}
                next_try = {key: at for key, at in next_try.items() if key in mine}
                calls = {name: call for name, call in calls.items() if not call.done()}
                for key, duty in mine.items():
                    if len(calls) < _AT_ONCE and duty.name not in calls and next_try.get(key, 0) <= clock():
                        calls[duty.name] = asyncio.create_task(perform(duty))
                planned = sorted(state.moves_by_state.of("planned")) if fleet.platform.actuator else []
                await context.propose(
                    [StartMove(id=one) for one in planned if share.owns(state.moves[one].workload)]
                )
        finally:
            await end(*calls.values())


WORKER = Worker(run)
