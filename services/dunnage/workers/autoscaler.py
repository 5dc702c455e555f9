"""The worker that grows and shrinks pools. When it does not act, it reopens the nodes it was emptying."""

from dunnage.engine.planners import Plan
from dunnage.engine.planners.autoscaler import Autoscaler
from dunnage.engine.planners.consolidation import reopen_all
from dunnage.runtime.app.application import Worker
from dunnage.runtime.base.tasks import now
from dunnage.runtime.fleet.context import FleetContext


async def run(context: FleetContext) -> None:
    async with context.lease():
        autoscaler = Autoscaler(overcommitting=context.fleet.settings.modes.overcommit == "act")
        async for state in context.changes():
            plan = Plan() if context.mode == "off" else autoscaler.plan(state, now())
            reopened = [] if context.mode == "act" else reopen_all(state, "autoscaler")
            await context.submit(plan, regardless=reopened)


WORKER = Worker(run)
