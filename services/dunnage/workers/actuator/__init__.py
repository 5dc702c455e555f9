"""The actuator: has the platform carry out what the log says.

It works from the state and not from single facts, so whatever is unfinished after a restart is picked up.
Replicas share the work by name. Background actions, such as marking a node, have a loop of their own, and so
never hold up a placement. Those that only inform also give way while the urgent calls are congested.
"""

from contextlib import aclosing
from functools import partial
from time import monotonic

from dunnage.engine.rules.disruption_budget import due_to_start
from dunnage.runtime.app.application import Worker
from dunnage.runtime.base.tasks import supervise, task_group
from dunnage.runtime.fleet.context import FleetContext
from dunnage.runtime.fleet.peers import Peers
from dunnage.runtime.fleet.ports import FleetLink
from dunnage.workers.actuator.calls import Calls
from dunnage.workers.actuator.congestion import Congestion
from dunnage.workers.actuator.platform_actions import background_actions, urgent_actions
from dunnage.workers.actuator.recording import Recording
from dunnage_schemas.proposals import StartMove

# A long list of actions is worked on for this many times as long as it took to make, and only then made
# again.
_BUSY_FACTOR = 20


async def run(context: FleetContext) -> None:
    platform = context.fleet.platform
    if platform.needs_actuator:
        background = FleetContext(context.fleet, context.worker)
        link, listener, name = FleetLink(context.fleet), platform.listener, context.fleet.name
        serving = [supervise("the listener", partial(listener.serve, name, link))] if listener else []
        async with task_group(*serving), context.peers() as peers:
            work = partial(_work, peers=peers, link=link, congestion=(congestion := Congestion()))
            others = [work(background, urgent=False)]
            if platform.recorder:
                recording = Recording(context.fleet, platform.recorder, peers, congestion)
                others.append(supervise("recording", recording.run))
            async with task_group(*others):
                await work(context, urgent=True)


async def _work(
    context: FleetContext, peers: Peers, link: FleetLink, congestion: Congestion, *, urgent: bool
) -> None:
    """After each change of the state, make this replica's share of the calls that it asks for."""
    platform = context.fleet.platform
    async with aclosing(Calls(context.fleet, congestion, urgent=urgent)) as calls:
        async for state in context.changes(paced=not urgent):
            share, began = peers.share(), monotonic()
            actions = urgent_actions(state, platform, link) if urgent else background_actions(state, platform)
            calls.want(action for action in actions if share.owns(action.name))
            listing = monotonic() - began
            due = due_to_start(state) if urgent and platform.actuator else []
            await context.propose([StartMove(id=move.id) for move in due if share.owns(move.workload)])
            await calls.busy_for(listing * _BUSY_FACTOR)


WORKER = Worker(run)
