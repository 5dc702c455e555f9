"""Memory, start-up and the time of a decision, in one fleet and in another that is ten times as large.

The fleet is restored to real servers from an archive, with an explanation for each workload. Each worker then
starts in a process of its own, with every feature on.
"""

import asyncio
import json
import multiprocessing
import time
from collections.abc import Callable
from concurrent.futures import ProcessPoolExecutor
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
from benchmarks.report import Table, show
from dunnage.engine.model.shape import shape_of
from dunnage.engine.scoring.explain import decide
from dunnage.files.storage.archive import create_archive
from dunnage.files.storage.folds import EncodedState
from dunnage_schemas.codec import convert, encode
from dunnage_schemas.policy import Policy

SIZES = ((10_000, 100_000), (100_000, 1_000_000))
DECISIONS = 3_000
_REPLICAS_OF_A_SERVICE = 50
_PLANNERS = ("descheduler", "overcommit", "packleft", "autoscaler")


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


def run(nodes: int, workloads: int) -> Figures:
    with deployment() as deployed:
        archive = deployed.folder / "fleet.jsonl"
        with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as apart:
            apart.submit(write_archive, archive, nodes, workloads).result()
        deployed.command("restore", str(archive))
        return uvloop.run(_figures(deployed))


def measure() -> list[Table]:
    small, large = (run(*size) for size in SIZES)

    def row(what: str, one: float, other: float, form: str) -> list[str]:
        return [what, format(one, form), format(other, form), f"{other / one:.1f}"]

    rows = [row("A decision, in ms", small.decision * 1e3, large.decision * 1e3, ".2f")]
    for worker, peak in small.peaks.items():
        rows.append(row(f"Peak memory of the {worker}, in MB", peak / 1e6, large.peaks[worker] / 1e6, ",.0f"))
    for worker, seconds in small.starts.items():
        rows.append(row(f"Start-up of the {worker}, in s", seconds, large.starts[worker], ".1f"))
    header = ["", *(f"{nodes:,} nodes, {workloads:,} workloads" for nodes, workloads in SIZES), "Growth"]
    return [Table("Ten times the fleet", header, rows)]


if __name__ == "__main__":
    show(measure())
