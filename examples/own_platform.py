"""Acts as the platform of an `events` fleet. The client asks for the orders, and makes the reports.

Start `dunnage up -c examples/settings.yaml`, and then: python examples/own_platform.py [FLEET]

It starts workloads, resizes one, migrates another off a hot node, boots a node for a pool, and evicts a
workload for a more important one. Its first pool is out of capacity, which it reports.
"""

import asyncio
import sys

from dunnage.client import Adapter, Failed, connect
from dunnage_schemas.codec import convert
from dunnage_schemas.model import Node, Pool, Workload
from dunnage_schemas.policy import Policy

SIZE = {"capacity": {"cpu": 10}}


class Printing(Adapter):
    """A real one would call its hypervisors or its cloud where this one prints."""

    async def start(self, order):
        print(f"starting {order.workload.name} on {order.workload.node}")

    async def resize(self, order):
        print(f"resizing {order.workload.name} to {order.workload.reserved}")

    async def evict(self, order):
        print(f"evicting {order.workload.name}, since {order.reason}")

    async def migrate(self, order):
        print(f"migrating {order.workload.name} from {order.source} to {order.to}")

    async def scale(self, order):
        print(f"resizing the pool {order.pool} to {order.target}")
        if order.pool == "spot" and order.target:
            raise Failed("out of capacity")
        return [node(f"{order.pool}-{number + 1}") for number in range(order.target)]


def node(name):
    return convert({"name": name, **SIZE}, Node)


def pool(name, cost, most):
    return convert({"name": name, "cost": cost, "max": most, "template": SIZE}, Pool)


def workload(name, cpu, **fields):
    return convert({"name": name, "requests": {"cpu": cpu}, **fields}, Workload)


async def main(fleet):
    async with connect(fleet) as client:
        facts = client.facts(after=0)

        async def until_runs(name, where=None):
            async for fact in facts:
                record = fact.changes.workloads.get(name)
                if record and record.state == "running" and where in (None, record.node):
                    return

        serving = asyncio.create_task(Printing().serve(client))
        await client.publish(Policy(watermark=0.8), pool("spot", 1, 3), pool("steady", 3, 3))
        web, db = workload("web", 4, node="n1", migratable=True), {"node": "n1", "step": {"cpu": 1}}
        await client.sync([node("n1"), node("n2")], [web, workload("db", 2, **db)])

        print("db asks for more, which makes n1 hot")
        await client.publish(workload("db", 6, **db))
        await until_runs("web", "n2")

        print("batch arrives, and fits on no node")
        await client.publish(workload("batch", 8, priority=-1))
        await until_runs("batch")

        print("urgent arrives when the pools cannot grow, and may preempt")
        await client.publish(pool("steady", 3, 1), workload("urgent", 8, priority=100, preempts=True))
        await until_runs("urgent")
        serving.cancel()


asyncio.run(main(sys.argv[1] if len(sys.argv) > 1 else "default"))
