"""Kills the leading ledger again and again, and times a placement request that is sent just afterwards."""

import asyncio
import json
import statistics
import time

import nats

from benchmarks.deployment import Deployment, deployment
from benchmarks.report import Table, show

ROUNDS = 10


async def pauses(deployed: Deployment) -> list[float]:
    leader = deployed.start("ledger")
    deployed.start("scheduler")
    connection, measured = await nats.connect(deployed.nats_url), []
    node = {"type": "node.observed", "data": {"name": "n", "capacity": {"cpu": ROUNDS}}}
    await connection.jetstream().publish("dunnage.in.default.node.observed", json.dumps(node).encode())
    for number in range(ROUNDS):
        standby = await asyncio.to_thread(deployed.start, "ledger")
        request = {"type": "workload.observed", "data": {"name": f"w{number}", "requests": {"cpu": 1}}}
        leader.process.kill()
        began = time.monotonic()
        reply = await connection.request("dunnage.rpc.default.place", json.dumps(request).encode(), 30)
        measured.append(time.monotonic() - began)
        assert json.loads(reply.data)["type"] == "workload.placed", reply.data
        leader = standby
    await connection.close()
    return measured


def measure() -> list[Table]:
    with deployment() as deployed:
        seconds = asyncio.run(pauses(deployed))
    row = [ROUNDS, f"{statistics.median(seconds):.1f}", f"{max(seconds):.1f}"]
    return [Table("From killing the ledger to a reply, in s", ["Kills", "Median", "Longest"], [row])]


if __name__ == "__main__":
    show(measure())
