"""The pack-left balancer. When it does not act, it takes back the marks that it made before.

It looks at every node and has one working replica, so it also exports the nodes' gauges.
"""

from collections.abc import Iterable

from dunnage.engine.planners import Plan
from dunnage.engine.planners.packleft import plan_pack_left, withdraw_marks
from dunnage.runtime.app.application import Worker
from dunnage.runtime.fleet.context import FleetContext
from dunnage.runtime.metrics.gauges import of_each_node
from dunnage.runtime.metrics.scraping import Sample, exporting


async def run(context: FleetContext) -> None:
    async def gauges() -> Iterable[Sample]:
        chosen = context.fleet.settings.node_metrics
        return of_each_node(context.mirror.state, chosen) if chosen and context.mirror.live else ()

    async with context.lease():
        with exporting(context.fleet.name, gauges):
            async for state in context.changes():
                plan = Plan() if context.mode == "off" else plan_pack_left(state)
                await context.submit(plan, regardless=[] if context.mode == "act" else withdraw_marks(state))


WORKER = Worker(run)
