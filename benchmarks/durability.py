"""What syncing to disk and replication cost, in placements a second from publish to logged fact."""

from contextlib import ExitStack
from pathlib import Path
from statistics import median
from tempfile import TemporaryDirectory

import nats
import uvloop

from benchmarks import fleets
from benchmarks.deployment import Deployment
from benchmarks.publishing import events, logged, publish
from benchmarks.report import Table, show
from benchmarks.throughput import NODES, ROUNDS, WORKLOADS, placement_rate
from tests.support.clusters import nats_cluster

# The number of servers, whether they sync, and the seconds that a message takes from one to another.
Setup = tuple[int, bool, float | None]
UNSYNCED: Setup = 1, False, None
SYNCED: Setup = 1, True, None
# Each with the one that it is compared to.
SETUPS = {
    UNSYNCED: UNSYNCED,
    SYNCED: UNSYNCED,
    (3, False, None): UNSYNCED,
    (3, True, None): SYNCED,
    (3, True, 0.002): SYNCED,
}


def _deployed(stack: ExitStack, setup: Setup) -> Deployment:
    (servers, syncing, delay), folder = setup, Path(stack.enter_context(TemporaryDirectory()))
    cluster = stack.enter_context(nats_cluster(folder, delay=delay, syncing=syncing)) if servers > 1 else None
    deployed = Deployment(folder, stack, syncing=syncing, nats_url=cluster and cluster.url)
    deployed.start("ledger")
    deployed.start("scheduler")
    return deployed


async def _rates(deployments: dict[Setup, Deployment], count: int) -> dict[Setup, list[float]]:
    """The setups take turns with the same workloads, since the machine's speed varies."""
    connections = {setup: await nats.connect(one.nats_url.split(",")) for setup, one in deployments.items()}
    for connection in connections.values():
        await publish(connection, events(fleets.nodes(NODES)))
        await logged(connection, NODES, "node.updated")
    services, rates = fleets.Services(), {setup: list[float]() for setup in deployments}
    for number in range(count + 1):
        messages = list(events(services.workloads(WORKLOADS)))
        for setup, connection in connections.items():
            rate = await placement_rate(connection, messages, (number + 1) * WORKLOADS)
            await deployments[setup].at_rest()
            # The first round only warms up.
            if number:
                rates[setup].append(rate)
    for connection in connections.values():
        await connection.close()
    return rates


def measure(count: int = ROUNDS) -> list[Table]:
    with ExitStack() as stack:
        rates = uvloop.run(_rates({setup: _deployed(stack, setup) for setup in SETUPS}, count))
    rows = []
    for setup, base in SETUPS.items():
        servers, syncing, delay = setup
        shares = [rate / other for rate, other in zip(rates[setup], rates[base], strict=True)]
        share = f"{median(shares):.0%} ({min(shares):.0%} to {max(shares):.0%})"
        against = f"{share} of one server that {'syncs' if base == SYNCED else 'does not sync'}"
        name = f"{servers}, {delay * 1000:g} ms apart" if delay else servers
        rows.append(
            [name, "yes" if syncing else "no", f"{median(rates[setup]):,.0f}", against * (setup != base)]
        )
    return [
        Table("Syncing and replication", ["NATS servers", "Synced", "Placements a second", "Share"], rows)
    ]


if __name__ == "__main__":
    show(measure())
