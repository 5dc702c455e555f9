"""The worker that moves workloads. It carries out an operator's drains and maintenance in any mode.

It also names dead nodes in any mode. Restarts have a mode of their own, and their room comes first.
"""

from dunnage.engine.planners import Plan
from dunnage.engine.planners.consolidation import reopen_all
from dunnage.engine.planners.descheduler import Descheduler, plan_drains
from dunnage.engine.planners.evacuation import name_dead_nodes, plan_evacuation
from dunnage.engine.planners.maintenance import plan_maintenance
from dunnage.engine.rules.judge import attempt
from dunnage.runtime.app.application import Worker
from dunnage.runtime.base.tasks import now
from dunnage.runtime.fleet.context import FleetContext


async def run(context: FleetContext) -> None:
    async with context.lease():
        descheduler, evacuation = Descheduler(), context.fleet.settings.modes.evacuation
        async for state in context.changes():
            dead = name_dead_nodes(state) if evacuation == "off" else plan_evacuation(state, now())
            restarts, reported = (dead.actions, []) if evacuation == "act" else ([], dead.actions)
            with state.speculation():
                for restart in restarts:
                    attempt(state, restart, now())
                drains = plan_drains(state, now())
                turns = plan_maintenance(state, now(), drains)
                plan = Plan() if context.mode == "off" else descheduler.plan(state, now(), drains)
            plan.obstacles |= drains.obstacles | turns.obstacles | dead.obstacles
            reopened = [] if context.mode == "act" else reopen_all(state, "descheduler")
            ordered = restarts + drains.actions + turns.actions + reopened
            await context.submit(plan, regardless=ordered, reported=reported)


WORKER = Worker(run)
