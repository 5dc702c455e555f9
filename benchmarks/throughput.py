"""Placements a second from publish to logged fact, against NATS alone carrying the same messages."""

import time
from collections import Counter
from statistics import median

import nats
import uvloop
from nats.aio.client import Client

from benchmarks import fleets
from benchmarks.deployment import Deployment, deployment
from benchmarks.publishing import IN_FLIGHT, count_logged, events, logged, publish
from benchmarks.report import Table, show

NODES, WORKLOADS, ROUNDS = 10_000, 10_000, 5
_DECISIONS = ("workload.placed", "workload.unschedulable")


async def bare(connection: Client, payloads: list[bytes]) -> float:
    """Messages a second through a pipelined publish, a fetch and an acknowledgement."""
    jetstream = connection.jetstream()
    await jetstream.add_stream(name="bare", subjects=["bare.>"])
    reader, left = await jetstream.pull_subscribe("bare.>", "reader"), len(payloads)
    began = time.monotonic()
    await publish(connection, (("bare.event", payload) for payload in payloads))
    while left:
        for message in await reader.fetch(min(left, IN_FLIGHT)):
            await message.ack()
            left -= 1
    await connection.flush()
    seconds = time.monotonic() - began
    await jetstream.delete_stream("bare")
    return len(payloads) / seconds


async def placement_rate(connection: Client, messages: list[tuple[str, bytes]], decisions: int) -> float:
    """Publish workloads, and wait until the log has so many decisions in all."""
    placed, began = await count_logged(connection, "workload.placed"), time.time()
    await publish(connection, messages)
    ended = await logged(connection, decisions, *_DECISIONS)
    return (await count_logged(connection, "workload.placed") - placed) / (ended.timestamp() - began)


async def rounds(deployed: Deployment, count: int) -> tuple[list[float], list[float], Counter[str]]:
    """The bare and our rates, and the CPU seconds of ours. A first round only warms up."""
    connection, services = await nats.connect(deployed.nats_url), fleets.Services()
    await publish(connection, events(fleets.nodes(NODES)))
    await logged(connection, NODES, "node.updated")
    limits, rates, cpu = [], [], Counter[str]()
    for number in range(count + 1):
        messages = list(events(services.workloads(WORKLOADS)))
        limits.append(await bare(connection, [payload for _, payload in messages]))
        before = deployed.cpu_seconds()
        rates.append(await placement_rate(connection, messages, (number + 1) * WORKLOADS))
        await deployed.at_rest()
        if number:
            cpu.update({name: used - before[name] for name, used in deployed.cpu_seconds().items()})
    await connection.close()
    return limits[1:], rates[1:], cpu


def measure(schedulers: tuple[int, ...] = (1, 2, 3, 4), count: int = ROUNDS) -> list[Table]:
    rows, costs = [], []
    for replicas in schedulers:
        with deployment() as deployed:
            deployed.start("ledger")
            deciders = [deployed.start("scheduler") for _ in range(replicas)]
            limits, rates, cpu = uvloop.run(rounds(deployed, count))
            sent, refused = (
                sum(one.metric("dunnage_proposals_total", **labels) for one in deciders)
                for labels in ({}, {"outcome": "refused"})
            )
        shares = [rate / limit for rate, limit in zip(rates, limits, strict=True)]
        share = f"{median(shares):.1%} ({min(shares):.1%} to {max(shares):.1%})"
        rows.append(
            [replicas, f"{median(rates):,.0f}", f"{median(limits):,.0f}", share, f"{refused / sent:.1%}"]
        )
        each = {name: used / (count * WORKLOADS) for name, used in cpu.items()}
        micros = [f"{each[name] * 1e6:.0f}" for name in ("ledger", "scheduler", "nats", "redis")]
        costs.append([replicas, *micros, f"{1 / each['ledger']:,.0f}"])
    return [
        Table(
            f"From publish to logged fact, at {NODES:,} nodes",
            ["Schedulers", "Placements a second", "Bare messages a second", "Share", "Proposals refused"],
            rows,
        ),
        Table(
            "CPU for each placement, in µs",
            [
                "Schedulers",
                "Ledger",
                "All schedulers",
                "NATS",
                "Redis",
                "Placements that fill the ledger's core",
            ],
            costs,
        ),
    ]


if __name__ == "__main__":
    show(measure())
