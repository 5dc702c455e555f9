"""Placements a second from publish to logged fact, with more and more schedulers.

The peers are NATS alone carrying the same messages, and the released build.
"""

import time
from collections.abc import Sequence
from contextlib import ExitStack
from math import nan
from statistics import median
from typing import NamedTuple

import nats
import uvloop
from nats.aio.client import Client

from benchmarks import fleets
from benchmarks.deployment import Deployment, deployment
from benchmarks.publishing import IN_FLIGHT, count_logged, events, logged, publish
from benchmarks.released import released_build
from benchmarks.report import Table, ratios, show

NODES, WORKLOADS, ROUNDS = 10_000, 10_000, 5
REPLICAS = (1, 2, 3, 4)
_PARTS = {"ledger": "Ledger", "scheduler": "All schedulers", "nats": "NATS", "redis": "Redis"}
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


class Round(NamedTuple):
    rate: float
    bare_rate: float
    # Seconds of CPU for each placement, by server and kind of worker.
    cpu: dict[str, float]


async def take_turns(deployments: Sequence[Deployment], count: int, *, with_bare: bool) -> list[list[Round]]:
    """Give each deployment the same rounds, in turn. A first round only warms up, and is left out."""
    connections = [await nats.connect(deployed.nats_url.split(",")) for deployed in deployments]
    for connection in connections:
        await publish(connection, events(fleets.nodes(NODES)))
        await logged(connection, NODES, "node.updated")
    services, measured = fleets.Services(), [list[Round]() for _ in deployments]
    for number in range(count + 1):
        messages = list(events(services.workloads(WORKLOADS)))
        for deployed, connection, rounds in zip(deployments, connections, measured, strict=True):
            limit = await bare(connection, [payload for _, payload in messages]) if with_bare else nan
            before = deployed.cpu_seconds()
            rate = await placement_rate(connection, messages, (number + 1) * WORKLOADS)
            await deployed.at_rest()
            cpu = {name: (used - before[name]) / WORKLOADS for name, used in deployed.cpu_seconds().items()}
            rounds.append(Round(rate, limit, cpu))
    for connection in connections:
        await connection.close()
    return [rounds[1:] for rounds in measured]


def _refused(deployed: Deployment) -> float:
    sent, refused = (
        sum(running.metric("dunnage_proposals_total", **labels) for running in deployed.running)
        for labels in ({}, {"outcome": "refused"})
    )
    return refused / sent


def measure(count: int = ROUNDS) -> list[Table]:
    with ExitStack() as stack:
        released = stack.enter_context(released_build())
        cases = {str(replicas): ({}, replicas) for replicas in REPLICAS} | {"1, released": (released, 1)}
        deployments = [stack.enter_context(deployment(build)) for build, _ in cases.values()]
        for deployed, (_, replicas) in zip(deployments, cases.values(), strict=True):
            for worker in ("ledger", *["scheduler"] * replicas):
                deployed.start(worker)
        measured = uvloop.run(take_turns(deployments, count, with_bare=True))
        refusals = list(map(_refused, deployments))

    def used(rounds: list[Round], name: str) -> list[float]:
        return [each.cpu[name] for each in rounds]

    rates, costs, (alone, *_, earlier) = [], [], measured
    for name, rounds, refused in zip(cases, measured, refusals, strict=True):
        own, limits = [each.rate for each in rounds], [each.bare_rate for each in rounds]
        shares = ratios(own, (each.rate for each in alone)), ratios(own, limits, ".0%")
        rates.append([name, f"{median(own):,.0f}", *shares, f"{refused:.1%}"])
        micros = [f"{median(used(rounds, part)) * 1e6:,.0f}" for part in _PARTS]
        scheduling = ratios(used(rounds, "scheduler"), used(alone, "scheduler"))
        costs.append([name, *micros, scheduling, ratios(used(earlier, "ledger"), used(rounds, "ledger"))])
    return [
        Table(
            f"From publish to logged fact, at {NODES:,} nodes",
            ["Schedulers", "Placements a second", "Against one", "Against bare NATS", "Proposals refused"],
            rates,
        ),
        Table(
            "CPU for each placement, in µs",
            ["Schedulers", *_PARTS.values(), "Schedulers against one", "Ledger's rate against the released"],
            costs,
        ),
    ]


if __name__ == "__main__":
    show(measure())
