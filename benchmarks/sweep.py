"""Sweeps 300,000 workloads away with two empty listings, and counts how often the ledger took its lease."""

import asyncio
import sys
import time
from collections.abc import Iterator

import nats
from msgspec.structs import replace

from benchmarks.deployment import Deployment, deployment, peak_bytes
from benchmarks.publishing import FLEET, events, logged, publish
from benchmarks.report import Table, show
from dunnage.runtime.base.tasks import now
from dunnage.runtime.broker.endpoints import Endpoints
from dunnage.runtime.fleet.handles import visit
from dunnage.runtime.store.ledger_client import LedgerClient
from dunnage_schemas import subjects
from dunnage_schemas.facts import Changes, RecordsKept
from dunnage_schemas.inbound import SyncFinish, SyncStart, encode_event
from dunnage_schemas.quantities import Resources
from dunnage_schemas.records import NodeRecord, WorkloadRecord

NODES, WORKLOADS = 10_000, 300_000
_PER_FACT = 250


def _records() -> Iterator[Changes]:
    large, small, at = Resources.parse({"cpu": 64}), Resources.parse({"cpu": 1}), now()
    running = WorkloadRecord(name="w", requests=small, state="running", arrival=1, arrived_at=at)
    for first in range(0, NODES, _PER_FACT):
        names = (f"n{n}" for n in range(first, first + _PER_FACT))
        yield Changes(nodes={name: NodeRecord(name=name, capacity=large) for name in names})
    for first in range(0, WORKLOADS, _PER_FACT):
        yield Changes(
            workloads={
                f"w{n}": replace(running, name=f"w{n}", uid=f"u{n}", node=f"n{n % NODES}")
                for n in range(first, first + _PER_FACT)
            }
        )


async def _fill(deployed: Deployment) -> None:
    """Write the fleet straight into the log, which is much quicker than reporting it."""
    deployed.start("ledger").stop()
    async with visit(FLEET, Endpoints(deployed.nats_url, deployed.servers.redis.url)) as fleet:
        await fleet.mirror.catch_up()
        tip = fleet.mirror.tip
        for changes in _records():
            fact = RecordsKept(revision=tip.revision + 1, changes=changes)
            tip = await fleet.log.append(tip, [fleet.log.entry(fact, now())])


async def sweep(deployed: Deployment, workers: str) -> list[object]:
    await _fill(deployed)
    running = deployed.start(workers)
    connection, seconds = await nats.connect(deployed.nats_url), []
    await LedgerClient(connection, FLEET).judged()
    leases = running.metric("dunnage_leases_taken_total", worker="ledger")
    for _ in ("held", "removed"):
        await publish(connection, events([SyncStart()]))
        began, empty = time.monotonic(), encode_event(SyncFinish(workloads=frozenset()))
        stored = await connection.jetstream().publish(subjects.inbox(FLEET, "sync.finished"), empty)
        await LedgerClient(connection, FLEET).judged([stored.seq])
        seconds.append(f"{time.monotonic() - began:.1f}")
    await logged(connection, WORKLOADS, "workload.removed")
    await connection.close()
    lost = running.metric("dunnage_leases_taken_total", worker="ledger") - leases
    return [
        workers,
        f"{WORKLOADS:,}",
        *seconds,
        f"{lost:.0f}",
        f"{peak_bytes(running.process.pid) / 1e9:.2f}",
    ]


def measure(workers: str = "all") -> list[Table]:
    with deployment() as deployed:
        row = asyncio.run(sweep(deployed, workers))
    header = ["Workers", "Workloads", "Held, s", "Removed, s", "Leases lost", "Peak memory, GB"]
    return [Table("An empty listing and its confirmation", header, [row])]


if __name__ == "__main__":
    show(measure(*sys.argv[1:]))
