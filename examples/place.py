"""Publishes nodes and workloads to a running Dunnage and reads the placements, with nats-py alone.

Start `dunnage up`, and then: python examples/place.py [FLEET]
"""

import asyncio
import json
import os
import sys
from pathlib import Path

import nats
from nats.js.api import DeliverPolicy

FLEET = sys.argv[1] if len(sys.argv) > 1 else "default"
NODES = [
    {"name": "small", "capacity": {"cpu": 4, "memory": "16Gi"}},
    {"name": "large", "capacity": {"cpu": 16, "memory": "64Gi"}, "devices": {"gpu": 2}},
]
WORKLOADS = [
    {"name": "web", "requests": {"cpu": "500m", "memory": "1Gi"}},
    {"name": "model", "requests": {"cpu": 2, "memory": "8Gi", "gpu": 0.5}},
    {"name": "giant", "requests": {"cpu": 2, "memory": "100Gi"}},
]


def event(event_type, data):
    return json.dumps({"type": event_type, "data": data}).encode()


def show(decision):
    data = decision["data"]
    if decision["type"] == "workload.placed":
        print(f"{data['workload']} is placed on {data['node']}", data["devices"] or "")
    else:
        print(f"{data.get('workload', 'the request')} is not placed: {data['reason']}")


def address():
    """`dunnage up` and Compose keep NATS's address, with its password, in their data folder."""
    url = os.environ.get("DUNNAGE_NATS_URL", "nats://127.0.0.1:4222")
    host, _, port = url.rpartition(":")
    saved = Path(os.environ.get("DUNNAGE_DATA", "dunnage-data"), f"nats-{port}.url")
    return saved.read_text() if host in ("nats://127.0.0.1", "nats://localhost") and saved.exists() else url


async def main():
    connection = await nats.connect(address())
    jetstream = connection.jetstream()

    async def publish(event_type, data):
        # This returns once the event is stored.
        await jetstream.publish(f"dunnage.in.{FLEET}.{event_type}", event(event_type, data))

    facts = await jetstream.subscribe(
        f"dunnage.log.{FLEET}.workload.*", ordered_consumer=True, deliver_policy=DeliverPolicy.NEW
    )
    for node in NODES:
        await publish("node.observed", node)
    for workload in WORKLOADS:
        # The removal only matters on a second run, when the workload would already have its node.
        await publish("workload.removed", {"name": workload["name"]})
        await publish("workload.observed", workload)

    undecided = {workload["name"] for workload in WORKLOADS}
    while undecided:
        fact = json.loads((await facts.next_msg(timeout=20)).data)
        if (
            fact["type"] in ("workload.placed", "workload.unschedulable")
            and fact["data"]["workload"] in undecided
        ):
            undecided.remove(fact["data"]["workload"])
            show(fact)

    # The same by request and reply.
    request = event("workload.observed", {"name": "batch", "requests": {"cpu": 8}})
    show(json.loads((await connection.request(f"dunnage.rpc.{FLEET}.place", request, timeout=20)).data))
    await connection.close()


asyncio.run(main())
