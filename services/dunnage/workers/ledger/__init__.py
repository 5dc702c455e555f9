"""The ledger: a fleet's only writer.

Ordered: inbox events by sequence, and each request's proposals. One batch at a time is judged inside a
speculation, which is committed only once its facts are logged; only then are requests answered. After any
error the speculation vanishes, and the ledger catches up from the log before it judges again.
In parallel: renewing the lease, and folding the log into Redis. A standby follows the log, to be ready.
"""

from functools import partial

from dunnage.runtime.application import Worker
from dunnage.runtime.context import FleetContext
from dunnage.runtime.lease import Lease
from dunnage.runtime.mirror import Mirror
from dunnage.runtime.streams import ensure_streams
from dunnage.runtime.tasks import alongside, persist
from dunnage.workers.ledger.desk import Desk


async def run(context: FleetContext) -> None:
    fleet = context.fleet
    mirror, lease = Mirror(fleet.log, fleet.snapshot), Lease(fleet.nats, fleet.name, context.worker)
    desk = Desk(fleet, mirror)
    context.ready = lambda: mirror.live or desk.open

    async def serve() -> None:
        await ensure_streams(fleet.nats.jetstream(), fleet.name)
        await desk.serve()

    async with alongside(mirror.follow()):
        await lease.acquire()
    async with lease.held(), alongside(persist("the snapshot", partial(fleet.snapshot.keep, fleet.log))):
        await persist("the ledger", serve)


WORKER = Worker(run, mirrored=False)
