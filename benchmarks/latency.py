"""A placement by request and reply at low load, against a bare round trip to another process."""

import asyncio
import json
import multiprocessing
import time
from contextlib import suppress
from itertools import product
from statistics import median

import nats
import uvloop
from nats.aio.msg import Msg
from nats.errors import NoRespondersError

from benchmarks import fleets
from benchmarks.deployment import Deployment, deployment
from benchmarks.publishing import FLEET, events, logged, publish
from benchmarks.report import Table, percentile, show
from dunnage_schemas import subjects
from dunnage_schemas.inbound import encode_event

REQUESTS, WARM_UP = 1_000, 1_000
# Nodes, and the seconds between a reply and the next request.
CASES = (1_000, 0.02), (10_000, 0.02), (10_000, 0.002)
# The echo and Dunnage take turns of so many requests, so that the work which trails ours slows only ours.
_TURN = 50


def _echo(url: str) -> None:
    async def answer(message: Msg) -> None:
        await message.respond(message.data)

    async def serve() -> None:
        await (await nats.connect(url)).subscribe("echo", cb=answer)
        await asyncio.Event().wait()

    uvloop.run(serve())


async def _seconds(deployed: Deployment, nodes: int, pause: float) -> tuple[list[float], list[float]]:
    connection, services = await nats.connect(deployed.nats_url), fleets.Services()
    await publish(connection, events([*fleets.nodes(nodes), *services.workloads(WARM_UP)]))
    await logged(connection, WARM_UP, "workload.placed", "workload.unschedulable")
    while True:
        with suppress(NoRespondersError):
            await connection.request("echo")
            break
    await deployed.at_rest()
    times: dict[str, list[float]] = {"echo": [], subjects.place(FLEET): []}
    for _ in range(REQUESTS // _TURN):
        payloads = list(map(encode_event, services.workloads(_TURN)))
        for (subject, measured), payload in product(times.items(), payloads):
            await asyncio.sleep(pause)
            began = time.perf_counter()
            reply = await connection.request(subject, payload, 10)
            measured.append(time.perf_counter() - began)
            assert reply.data == payload or json.loads(reply.data)["type"] == "workload.placed", reply.data
    await connection.close()
    bare, ours = times.values()
    return bare, ours


def measure() -> list[Table]:
    rows = []
    for nodes, pause in CASES:
        with deployment() as deployed:
            echo = multiprocessing.get_context("spawn").Process(target=_echo, args=[deployed.nats_url])
            echo.start()
            try:
                deployed.start("ledger")
                deployed.start("scheduler")
                bare, ours = uvloop.run(_seconds(deployed, nodes, pause))
            finally:
                echo.kill()
        figures = [f"{percentile(one, share) * 1e3:.2f}" for one in (bare, ours) for share in (0.5, 0.99)]
        rows.append([f"{nodes:,}", f"{pause * 1e3:g}", *figures, f"{median(ours) / median(bare):.1f}"])
    header = ["Nodes", "Pause", "Bare median", "Bare p99", "Our median", "Our p99", "Ratio of medians"]
    return [Table("Request and reply, in ms", header, rows)]


if __name__ == "__main__":
    show(measure())
