"""How much of a fleet `pack` allocates when workloads keep coming, one at a time, and none leaves.

The GPU runs follow Weng et al., "Beware of Fragmentation" (USENIX ATC 2023), on the openb trace: that is
cluster-trace-gpu-v2023 in github.com/alibaba/clusterdata. The VM runs use a seeded fleet.
"""

import sys
from argparse import ArgumentParser
from collections.abc import Callable, Sequence
from concurrent.futures import ProcessPoolExecutor
from functools import partial
from itertools import product
from pathlib import Path
from random import Random
from statistics import mean
from typing import NamedTuple

import numpy as np
from msgspec.structs import replace

from benchmarks.fleets import NOW, state_of
from benchmarks.report import Table, show
from dunnage.cli.base.terminal import warn
from dunnage.engine.model.amounts import limits
from dunnage.engine.model.shape import Shape
from dunnage.engine.planners.scheduler.placing import try_placing
from dunnage.engine.rules import judge
from dunnage.engine.scoring.columns import Columns
from dunnage.engine.scoring.node_rows import Rows, Scores
from dunnage.engine.scoring.steps import Weigher
from dunnage.engine.scoring.steps.catalog import WEIGHERS
from dunnage.files.errors import BadFile
from dunnage.files.fleet import read_fleet
from dunnage_schemas.codec import convert
from dunnage_schemas.inbound import WorkloadRemoval
from dunnage_schemas.model import Node, Workload
from dunnage_schemas.policy import Policy

# The means of the authors' ten runs of BestFit and of FGD, in percent of the GPUs.
PUBLISHED = {
    "default": (93.08, 95.39),
    "cpu250": (91.45, 93.41),
    "gpushare100": (85.01, 86.90),
    "gpuspec33": (93.09, 94.55),
    "multigpu50": (95.74, 97.18),
}
SEEDS = range(10)
_DEMAND = 1.3
# Cores and GiB of each kind of host, and for each family of flavours its GiB a core and its weight.
_HOSTS = ((64, 256), (96, 384), (64, 512), (96, 192))
_VM_FLEETS = {"alike": _HOSTS[:1], "mixed": _HOSTS}
_FAMILIES = {2: 4, 4: 4, 8: 2}
_CORES = {1: 16, 2: 16, 4: 8, 8: 4, 16: 2, 32: 1}


class PublishedBestFit(Weigher, frozen=True):
    """The baseline of the paper: whole points for how little is left of 128 cores and of 8 GPUs."""

    name = "published-best-fit"
    cached_by = "size"

    def scores(self, nodes: Columns, shape: Shape, rows: Rows) -> Scores:
        left = 0.0
        for name, largest in (("cpu", 128_000), ("gpu", 8000)):
            column = nodes.resource(name)
            left += (column.limit[rows] - column.reserved[rows] - shape.charge.get(name, 0)) / largest / 2
        points: Scores = np.floor((1 - left) * 100)
        return points


WEIGHERS.register(PublishedBestFit)


def _policy(*weighers: dict[str, object]) -> Policy:
    return convert({"pipeline": "other", "pipelines": {"other": {"weighers": weighers}}}, Policy)


POLICIES = {
    "pack": Policy(),
    "fullness": _policy({"name": "fullness"}),
    "BestFit": _policy(
        {"name": PublishedBestFit.name},
        *({"name": name, "multiplier": 0} for name in ("spare-devices", "spare-domains")),
    ),
}


class Outcome(NamedTuple):
    """In percent."""

    allocated: dict[str, float]
    # Of the nodes, when half of the workloads have come.
    used_halfway: float
    # Of the first resource, when a workload first fits nowhere.
    before_refusal: float


def _inflated(workloads: Sequence[Workload], resource: str, most: float, chance: Random) -> list[Workload]:
    """Shuffled, and then with random ones dropped or random copies added until they ask for `most`."""
    queue = chance.sample(workloads, len(workloads))
    asked = sum(one.requests.get(resource, 0) for one in queue)
    if asked > most:
        while asked > most:
            asked -= queue.pop(chance.randrange(len(queue))).requests.get(resource, 0)
        return queue
    while (asked := asked + (copy := chance.choice(workloads)).requests.get(resource, 0)) <= most:
        queue.append(copy)
    return queue


def _fill(
    nodes: Sequence[Node], workloads: Sequence[Workload], resources: Sequence[str], policy: str, seed: int
) -> Outcome:
    """The state hears of a workload only when its turn comes, and one that fits nowhere is dropped."""
    chance = Random(seed)
    totals = {name: sum(limits(node).get(name, 0) for node in nodes) for name in resources}
    queue = _inflated(workloads, resources[0], _DEMAND * totals[resources[0]], chance)
    # Names break ties between nodes and decide which workloads are sampled, so each seed has its own.
    named = (replace(node, name=f"{chance.getrandbits(32):08x}-{node.name}") for node in nodes)
    state = state_of(named, policy=POLICIES[policy])

    def allocated(name: str) -> float:
        return 100 * sum(one.reserved.get(name, 0) for one in state.accounts.values()) / totals[name]

    used, before_refusal = 0.0, None
    for number, workload in enumerate(queue):
        name = f"{workload.name}-{seed}-{number}"
        judge.observe(state, replace(workload, name=name), NOW)
        if try_placing(state, state.workloads[name]).explanation.winner is None:
            judge.observe(state, WorkloadRemoval(name=name), NOW)
            before_refusal = before_refusal or allocated(resources[0])
        if number == len(queue) // 2:
            used = 100 * len(state.accounts) / len(nodes)
    assert not any(map(state.overloaded_resources, state.nodes.values()))
    return Outcome({name: allocated(name) for name in resources}, used, before_refusal or 100)


def openb(data: Path, pods: str, policy: str, seed: int) -> Outcome:
    folder = data / "openb" if (data / "openb").is_dir() else data
    files = folder / "openb_node_list_gpu_node.csv", folder / f"openb_pod_list_{pods}.csv"
    fleet = read_fleet(None, files[:1], files[1:], warn=warn)
    return _fill(fleet.nodes, fleet.workloads, ["gpu"], policy, seed)


def vms(hosts: str, policy: str, seed: int) -> Outcome:
    def sized(cores: int, gib: int) -> dict[str, object]:
        return {"cpu": cores, "memory": f"{gib}Gi"}

    kinds = _VM_FLEETS[hosts]
    nodes = [convert({"name": f"h{n}", "capacity": sized(*kinds[n % len(kinds)])}, Node) for n in range(200)]
    flavours = [
        convert({"name": "vm", "requests": sized(cores, cores * gib)}, Workload)
        for gib, family_weight in _FAMILIES.items()
        for cores, weight in _CORES.items()
        for _ in range(family_weight * weight)
    ]
    return _fill(nodes, flavours, ["cpu", "memory"], policy, seed)


def _spread(values: Sequence[float]) -> str:
    return f"{mean(values):.2f} ({min(values):.2f} to {max(values):.2f})"


def measure(
    data: Path, lists: Sequence[str] = tuple(PUBLISHED), seeds: Sequence[int] = SEEDS, jobs: int = 1
) -> list[Table]:
    with ProcessPoolExecutor(jobs) as pool:

        def runs(run: Callable[..., Outcome], *arguments: object) -> list[Outcome]:
            return list(pool.map(partial(run, *arguments), seeds))

        gpu_rows = []
        for pods in lists:
            best_fit, pack = (
                _spread([one.allocated["gpu"] for one in runs(openb, data, pods, policy)])
                for policy in ("BestFit", "pack")
            )
            published = [f"{figure:.2f}" for figure in PUBLISHED[pods]]
            gpu_rows.append((f"`{pods}`", published[0], best_fit, published[1], pack))
        vm_rows = []
        for hosts, policy in product(_VM_FLEETS, ("fullness", "pack")):
            figures = [
                (*one.allocated.values(), one.before_refusal, one.used_halfway)
                for one in runs(vms, hosts, policy)
            ]
            vm_rows.append((hosts, f"`{policy}`", *map(_spread, zip(*figures, strict=True))))
    method = f"in percent: mean and range of {len(seeds)} seeds"
    return [
        Table(
            f"GPU capacity allocated on openb, {method}",
            ("Pod list", "BestFit, published", "BestFit, here", "FGD, published", "`pack`"),
            gpu_rows,
        ),
        Table(
            f"Capacity allocated to VMs, {method}",
            ("Hosts", "Pipeline", "CPU", "Memory", "CPU at the first refusal", "Hosts in use halfway"),
            vm_rows,
        ),
    ]


if __name__ == "__main__":
    parser = ArgumentParser(description=__doc__)
    parser.add_argument("data", type=Path, help="the folder with the openb files, or with a folder `openb`")
    parser.add_argument("--lists", nargs="*", choices=PUBLISHED, default=list(PUBLISHED))
    parser.add_argument("--seeds", nargs="+", type=int, default=SEEDS, help="by default 0 to 9")
    parser.add_argument("--jobs", type=int, choices=range(1, 65), metavar="N", default=1, help="processes")
    options = parser.parse_args()
    try:
        show(measure(options.data, options.lists, options.seeds, options.jobs))
    except BadFile as error:
        print(f"error: {error}", file=sys.stderr)
        sys.exit(2)
