"""The worker that sets each node's overcommit ratios from the policy."""

from dunnage.engine.planners import Plan
from dunnage.engine.planners.overcommit import plan_overcommit
from dunnage.runtime.app.application import Worker
from dunnage.runtime.base.tasks import now
from dunnage.runtime.fleet.context import FleetContext


async def run(context: FleetContext) -> None:
    async with context.lease():
        async for state in context.changes():
            await context.submit(Plan() if context.mode == "off" else plan_overcommit(state, now()))


WORKER = Worker(run)
