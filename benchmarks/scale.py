"""Memory, start-up and the time of a decision, in one fleet and in another that is ten times as large.

The fleet is restored to real servers from an archive, with an explanation for each workload. Each worker then
starts in a process of its own, with every feature on. The released build gets the same large fleet, and its
scheduler and today's take turns to start.
"""

import asyncio
import json
import os
import subprocess
import sys
import time
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from itertools import cycle
from pathlib import Path
from typing import NamedTuple

import nats
import uvloop
from msgspec.structs import replace

from benchmarks import fleets
from benchmarks.deployment import Deployment, Running, deployment, peak_bytes
from benchmarks.planners import POLICY
from benchmarks.publishing import FLEET, events, logged, publish
from benchmarks.released import released_build
from benchmarks.report import Table, ratios, show, with_range
from dunnage.engine.model.shape import shape_of
from dunnage.engine.scoring.explain import decide
from dunnage.files.storage.archive import create_archive
from dunnage.files.storage.folds import EncodedState
from dunnage_schemas.codec import convert, encode
from dunnage_schemas.policy import Policy

SIZES = ((10_000, 100_000), (100_000, 1_000_000))
DECISIONS, STARTS = 3_000, 3
_REPLICAS_OF_A_SERVICE = 50
_PLANNERS = ("descheduler", "overcommit", "packleft", "autoscaler")
_WRITE = """
import pathlib, sys
from benchmarks.scale import write_archive
write_archive(pathlib.Path(sys.argv[1]), *map(int, sys.argv[2:]))
"""


class Figures(NamedTuple):
    # By worker: its most bytes, and the seconds until it was ready.
    peaks: dict[str, int]
    starts: dict[str, float]
    decision: float


def write_archive(path: Path, nodes: int, workloads: int) -> None:
    fleet, services = fleets.nodes(nodes), fleets.Services(workloads // _REPLICAS_OF_A_SERVICE, 1, "old")
    state = fleets.state_of(
        fleet, fleets.running(fleet, services.workloads(workloads)), convert(POLICY, Policy)
    )
    assert len(state.workloads) == workloads
    # Deciding them all would take too long, so each has a copy of one of some real explanations.
    some = zip(range(100), state.workloads.values(), strict=False)
    models = [decide(state.pipeline, one.name, shape_of(one)) for _, one in some]
    image = EncodedState(1, tables={name: {} for name in ("policy", "nodes", "workloads", "explanations")})
    for table in ("policy", "nodes", "workloads"):
        image.tables[table] = {key: encode(record) for key, record in state.tables[table].items()}
    for one, model in zip(state.workloads.values(), cycle(models)):
        explanation = replace(model, workload=one.name, revision=one.arrival, at=fleets.NOW)
        image.tables["explanations"][one.name] = encode(explanation)
    with create_archive(path, FLEET, image):
        pass


async def _until(test: Callable[[], object]) -> None:
    while not await asyncio.to_thread(test):
        await asyncio.sleep(0.5)


async def _figures(deployed: Deployment) -> Figures:
    connection, peaks, starts = await nats.connect(deployed.nats_url), {}, {}
    settings = deployed.folder / "settings.json"

    async def start(worker: str, **retention: str) -> Running:
        settings.write_text(json.dumps({"fleets": {FLEET: {"retention": retention}}}))
        began = time.monotonic()
        running = await asyncio.to_thread(deployed.start, worker, "-c", str(settings))
        starts[worker] = time.monotonic() - began
        return running

    def stop(running: Running) -> None:
        peaks[running.workers] = max(peaks.get(running.workers, 0), peak_bytes(running.process.pid))
        running.stop()

    # The first ledger starts from a checkpoint and fills Redis. With so short an age, it makes another.
    ledger = await start("ledger", age="20s")
    while (await connection.jetstream().stream_info(f"dunnage-log-{FLEET}")).state.first_seq < 2:
        await asyncio.sleep(1)
    await deployed.at_rest()
    stop(ledger)
    ledger, scheduler, services = await start("ledger"), await start("scheduler"), fleets.Services()
    for number in (1, 2):
        before = (
            scheduler.metric("dunnage_decision_seconds_sum"),
            scheduler.metric("dunnage_decision_seconds_count"),
        )
        await publish(connection, events(services.workloads(DECISIONS)))
        await logged(connection, number * DECISIONS, "workload.placed", "workload.unschedulable")
    seconds = scheduler.metric("dunnage_decision_seconds_sum") - before[0]
    decision = seconds / (scheduler.metric("dunnage_decision_seconds_count") - before[1])
    stop(scheduler)
    for worker in (*_PLANNERS, "api"):
        running = await start(worker)
        if worker in _PLANNERS:
            await _until(lambda running=running: running.metric("dunnage_planning_seconds_count"))
        stop(running)
    stop(ledger)
    await connection.close()
    return Figures(peaks, starts, decision)


@contextmanager
def _restored(nodes: int, workloads: int, build: Mapping[str, str] = {}) -> Iterator[Deployment]:
    """Each build writes the archive with its own copy of this module, and so in its own format."""
    with deployment(build) as deployed:
        archive = deployed.folder / "fleet.jsonl"
        writing = [sys.executable, "-c", _WRITE, archive, str(nodes), str(workloads)]
        subprocess.run(writing, env=os.environ | build, cwd=Path(__file__).parents[1], check=True)
        deployed.command("restore", str(archive))
        archive.unlink()
        yield deployed


def _start(deployed: Deployment) -> tuple[float, int]:
    """The seconds until a scheduler is ready, and its most bytes by then."""
    began = time.monotonic()
    running = deployed.start("scheduler")
    figures = time.monotonic() - began, peak_bytes(running.process.pid)
    running.stop()
    return figures


def _against_released(deployed: Deployment, nodes: int, workloads: int) -> Table:
    with released_build() as build, _restored(nodes, workloads, build) as released:
        # A ledger fills Redis, from which the schedulers start.
        ledger = released.start("ledger")
        uvloop.run(released.at_rest())
        ledger.stop()
        turns = [(*_start(released), *_start(deployed)) for _ in range(STARTS)]
    earlier, earlier_peaks, starts, peaks = zip(*turns, strict=True)
    rows = [
        ["Seconds", with_range(earlier, ".0f"), with_range(starts, ".0f"), ratios(starts, earlier)],
        [
            "Peak MB",
            *(f"{max(each) / 1e6:,.0f}" for each in (earlier_peaks, peaks)),
            ratios(peaks, earlier_peaks),
        ],
    ]
    return Table(f"A scheduler's start on {workloads:,} workloads", ["", "Released", "Today", "Ratio"], rows)


def measure() -> list[Table]:
    with _restored(*SIZES[0]) as deployed:
        small = uvloop.run(_figures(deployed))
    with _restored(*SIZES[1]) as deployed:
        large = uvloop.run(_figures(deployed))
        compared = _against_released(deployed, *SIZES[1])

    def row(what: str, one: float, other: float, form: str) -> list[str]:
        return [what, format(one, form), format(other, form), f"{other / one:.1f}"]

    rows = [row("A decision, in ms", small.decision * 1e3, large.decision * 1e3, ".2f")]
    for worker, peak in small.peaks.items():
        rows.append(row(f"Peak memory of the {worker}, in MB", peak / 1e6, large.peaks[worker] / 1e6, ",.0f"))
    for worker, seconds in small.starts.items():
        rows.append(row(f"Start-up of the {worker}, in s", seconds, large.starts[worker], ".1f"))
    header = ["", *(f"{nodes:,} nodes, {workloads:,} workloads" for nodes, workloads in SIZES), "Growth"]
    return [Table("Ten times the fleet", header, rows), compared]


if __name__ == "__main__":
    show(measure())
