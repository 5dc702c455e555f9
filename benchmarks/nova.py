"""CPU for one filter and weigh pass, against Nova's HostManager on the same hosts and requests."""

import json
import os
import subprocess
import sys
import time
from collections.abc import Mapping
from pathlib import Path
from statistics import mean
from typing import Any

from msgspec.structs import replace

from benchmarks import fleets
from benchmarks.released import released_build
from benchmarks.report import Table, ratios, show, with_range
from dunnage.engine.model.shape import shape_of
from dunnage.engine.planners.scheduler.placing import try_placing
from dunnage.engine.rules import judge
from dunnage.engine.scoring.explain import decide
from dunnage.engine.scoring.pipeline import Pipeline
from dunnage.engine.state import State
from dunnage_schemas.model import Workload
from dunnage_schemas.quantities import WHOLE, Resources

HOSTS, TURNS = (1_000, 10_000), 3
REQUESTS, PLACED_BETWEEN = 300, 20
# Nearly each of so many first requests has a size or a constraint that no cache has seen.
COLD = 30
_NOVA_PYTHON = Path(__file__).parents[1] / ".servers/openstack/bin/python"
_MIB = 2**20


def _as_vm(workload: Workload) -> Workload:
    """With whole cores, and only the constraints that Nova's filters have."""
    cores = -(-workload.requests["cpu"] // WHOLE)
    return Workload(
        name=workload.name,
        uid=workload.uid,
        requests=Resources({"cpu": cores * WHOLE, "memory": workload.requests["memory"]}),
        selector=workload.selector,
        group=workload.group,
    )


def _hosts(state: State) -> list[dict[str, Any]]:
    return [
        {
            "name": name,
            "cpu": node.capacity["cpu"] // WHOLE,
            "memory": node.capacity["memory"] // _MIB,
            "usedCpu": (account := state.accounts.of(name)).reserved.get("cpu", 0) // WHOLE,
            "usedMemory": account.reserved.get("memory", 0) // _MIB,
            "servers": [state.workloads[one].uid for one in account.residents],
            "labels": {key: node.labels[key] for key in ("zone", "kind")},
        }
        for name, node in state.nodes.items()
    ]


def _request(state: State, vm: Workload) -> dict[str, Any]:
    members = [one for one in state.workloads.values() if vm.group and one.group == vm.group and one.node]
    return {
        "cpu": vm.requests["cpu"] // WHOLE,
        "memory": vm.requests["memory"] // _MIB,
        "selector": {
            key: one if isinstance(one, str) else " ".join(f"<or> {value}" for value in one)
            for key, one in vm.selector.items()
        },
        "group": vm.group
        and {"members": [one.uid for one in members], "hosts": [one.node for one in members]},
    }


def _place(state: State, vms: list[Workload]) -> None:
    for vm in vms:
        judge.observe(state, vm, fleets.NOW)
        try_placing(state, state.workloads[vm.name])


def _row(count: int) -> list[str]:
    services = fleets.Services()
    state = fleets.state_of(replace(node, taints=(), devices={}) for node in fleets.nodes(count))
    _place(state, [_as_vm(one) for one in services.workloads(2 * count)])
    vms = [_as_vm(one) for one in services.workloads(REQUESTS)]
    given = json.dumps({"hosts": _hosts(state), "requests": [_request(state, vm) for vm in vms]})
    script = Path(__file__).with_name("nova_pass.py")
    theirs = json.loads(
        subprocess.check_output([_NOVA_PYTHON, "-I", "-W", "ignore", script], input=given, text=True)
    )
    usual, uncached = [], []
    for vm, their in zip(vms, theirs, strict=True):
        judge.observe(state, vm, fleets.NOW)
        # Other placements come and go, so that what is cached is out of date as it would be in service.
        with state.speculation():
            _place(state, [_as_vm(one) for one in services.workloads(PLACED_BETWEEN)])
        # Bringing the hosts' own figures up to date is no part of either side's pass.
        state.pipeline.nodes.refresh()
        for pipeline, times in ((state.pipeline, usual), (Pipeline(state.pipeline.nodes), uncached)):
            began = time.process_time()
            explanation = decide(pipeline, vm.name, shape_of(state.workloads[vm.name]))
            times.append(time.process_time() - began)
        fitting = explanation.nodes - sum(one.removed for one in explanation.filters)
        assert fitting == their["fitting"], f"Nova finds {their['fitting']} hosts for {vm}, and we {fitting}"
    peer = [one["seconds"] for one in theirs]

    def compared(ours: list[float]) -> str:
        return f"{mean(ours) * 1e3:.2f} ({mean(peer[: len(ours)]) / mean(ours):,.0f} times less)"

    return [f"{count:,}", f"{mean(peer) * 1e3:,.0f}", *map(compared, (usual, usual[:COLD], uncached))]


def _times_less(count: int, build: Mapping[str, str]) -> float:
    """Run a build's own copy of this benchmark, and read its ratio from the table's row."""
    script = f"from benchmarks.nova import _row; print(_row({count})[2])"
    cell = subprocess.check_output([sys.executable, "-c", script], env=os.environ | build, text=True)
    return float(cell.partition("(")[2].split()[0].replace(",", ""))


def measure() -> list[Table]:
    header = ["Hosts", "Nova", "Dunnage", f"Its first {COLD} requests", "With no cached scores"]
    with released_build() as build:
        turns = [(_times_less(HOSTS[0], build), _times_less(HOSTS[0], {})) for _ in range(TURNS)]
    earlier, today = zip(*turns, strict=True)
    compared = [with_range(earlier, ".0f"), with_range(today, ".0f"), ratios(today, earlier)]
    return [
        Table("CPU for one filter and weigh pass, in ms", header, list(map(_row, HOSTS))),
        Table(f"Times less than Nova, at {HOSTS[0]:,} hosts", ["Released", "Today", "Ratio"], [compared]),
    ]


if __name__ == "__main__":
    show(measure())
