"""The scheduler: places workloads and settles grants. Its replicas share one fleet's work."""

from dunnage.engine.planners import ALONE, Plan
from dunnage.engine.planners.scheduler import Scheduler, can_be_followed, overtakes, plan_all_placements
from dunnage.runtime.app.application import Worker
from dunnage.runtime.base.tasks import now
from dunnage.runtime.fleet.context import FleetContext
from dunnage.runtime.metrics.timing import DecisionTimer
from dunnage.workers.scheduler.requests import subscribe


async def run(context: FleetContext) -> None:
    await (_act(context) if context.mode == "act" else _observe(context))


async def _act(context: FleetContext) -> None:
    scheduler = Scheduler(DecisionTimer(context.fleet.name))
    async with context.peers() as peers:

        async def decide(sent: Plan) -> Plan:
            async with context.requests.deciding:
                return scheduler.plan(context.mirror.state, now(), peers.share(), sent.actions)

        async for _ in context.changes(paced=False):
            plan = await decide(Plan())
            # Among replicas, most batches have a refusal, which would waste the one that follows.
            while peers.share() == ALONE and can_be_followed(plan):
                following = await context.submit_and_follow(plan, decide)
                if following is None or overtakes(following, context.mirror.state, now()):
                    break
                plan = following
            else:
                await context.submit(plan)


async def _observe(context: FleetContext) -> None:
    async with context.lease():
        async for state in context.changes():
            await context.submit(Plan() if context.mode == "off" else plan_all_placements(state, now()))


WORKER = Worker(run, subscribe)
