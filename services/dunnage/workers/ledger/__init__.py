"""The ledger: a fleet's only writer.

Ordered: inbox events by sequence, and each request's proposals. One batch at a time is judged inside a
speculation, which is committed only once its facts are logged; only then are requests answered. After any
error the speculation vanishes, and the ledger catches up from the log before it judges again.
In parallel: renewing the lease, folding the log into Redis, making checkpoints, and checking the log for
damage. A standby follows the log, to be ready.
"""

from functools import partial

from dunnage.runtime.application import Worker
from dunnage.runtime.context import FleetContext
from dunnage.runtime.damage import keep_checking_log
from dunnage.runtime.retention import keep_bounded
from dunnage.runtime.tasks import alongside, persist
from dunnage.workers.ledger.desk import Desk
from dunnage.workers.ledger.report import reporting


async def run(context: FleetContext) -> None:
    fleet = context.fleet
    # It has a mirror of its own, and keeps that when it loses the lease, since a large one is slow to load.
    mirror = fleet.new_mirror() if context.mirror is fleet.mirror else context.mirror
    desk = Desk(fleet, mirror)
    context.mirror, context.ready = mirror, lambda: mirror.live or desk.open
    async with (
        context.lease(mirror.follow) as lease,
        fleet.timekeeper.leading(),
        alongside(
            persist("the snapshot", partial(fleet.snapshot.keep, fleet.log, fleet.checkpoints)),
            persist("checking the log", partial(keep_checking_log, fleet)),
            persist("checkpointing", partial(keep_bounded, fleet, lambda: mirror.tip.revision)),
        ),
    ):
        with reporting(fleet, mirror):
            await persist("the ledger", partial(desk.serve, lease))


WORKER = Worker(run, mirrored=False)
