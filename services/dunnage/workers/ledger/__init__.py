"""The ledger worker, which is a fleet's only writer. It may import `runtime` and `engine`, but no worker.

Ordered: inbox events by sequence, and each request's proposals. One batch at a time is judged inside a
speculation, which is committed only once its facts are logged; only then are requests answered. After any
error the speculation vanishes, and the ledger catches up from the log before it judges again.
In parallel: renewing the lease, folding the log into Redis, making checkpoints, and checking the log for
damage. A standby follows the log, to be ready.
"""

from functools import partial

from dunnage.runtime.admin.retention import keep_bounded
from dunnage.runtime.app.application import Worker
from dunnage.runtime.base.tasks import supervise, task_group
from dunnage.runtime.fleet.context import FleetContext
from dunnage.runtime.fleet.damage import keep_checking_log
from dunnage.workers.ledger.leader_loop import LeaderLoop
from dunnage.workers.ledger.report import reporting


async def run(context: FleetContext) -> None:
    fleet = context.fleet
    # The ledger has its own mirror, and keeps it when it loses the lease, since loading one is slow.
    mirror = fleet.new_mirror() if context.mirror is fleet.mirror else context.mirror
    loop = LeaderLoop(fleet, mirror)
    context.mirror, context.ready = mirror, lambda: mirror.live or loop.open
    async with (
        context.lease(mirror.follow) as lease,
        fleet.timekeeper.leading(fleet.broker),
        task_group(
            supervise("the snapshot", partial(fleet.snapshot.keep, fleet.log, fleet.checkpoints)),
            supervise("checking the log", partial(keep_checking_log, fleet)),
            supervise("checkpointing", partial(keep_bounded, fleet, lambda: mirror.tip.revision)),
        ),
    ):
        with reporting(fleet, mirror):
            await supervise("the ledger", partial(loop.serve, lease))


WORKER = Worker(run, mirrored=False)
