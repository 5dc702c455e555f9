"""The worker that moves workloads. It carries out an operator's drains in any mode."""

from dunnage.engine.planners import Plan
from dunnage.engine.planners.consolidation import reopen_all
from dunnage.engine.planners.descheduler import Descheduler, plan_drains
from dunnage.runtime.app.application import Worker
from dunnage.runtime.base.tasks import now
from dunnage.runtime.fleet.context import FleetContext


async def run(context: FleetContext) -> None:
    async with context.lease():
        descheduler = Descheduler()
        async for state in context.changes():
            drains = plan_drains(state, now())
            plan = Plan() if context.mode == "off" else descheduler.plan(state, now(), drains)
            plan.obstacles |= drains.obstacles
            reopened = [] if context.mode == "act" else reopen_all(state, "descheduler")
            await context.submit(plan, regardless=drains.actions + reopened)


WORKER = Worker(run)
