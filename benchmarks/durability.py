"""What syncing to disk and replication cost, in placements a second from publish to logged fact."""

from contextlib import ExitStack
from pathlib import Path
from statistics import median
from tempfile import TemporaryDirectory

import uvloop

from benchmarks.deployment import Deployment
from benchmarks.report import Table, ratios, show
from benchmarks.throughput import ROUNDS, take_turns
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


def measure(count: int = ROUNDS) -> list[Table]:
    with ExitStack() as stack:
        measured = uvloop.run(
            take_turns([_deployed(stack, setup) for setup in SETUPS], count, with_bare=False)
        )
    rates = {setup: [each.rate for each in rounds] for setup, rounds in zip(SETUPS, measured, strict=True)}
    rows = []
    for setup, base in SETUPS.items():
        servers, syncing, delay = setup
        share = ratios(rates[setup], rates[base], ".0%")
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
