"""Puts Alibaba's openb trace through `dunnage apply` and real servers, and recounts from its own CSV."""

import argparse
import csv
import json
import sys
import time
from collections import Counter
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from benchmarks.deployment import deployment

Rows = dict[str, dict[str, str]]


def rows(path: str, key: str) -> Rows:
    with Path(path).open(newline="") as file:
        return {row[key]: row for row in csv.DictReader(file)}


def faults(nodes: Rows, pods: Rows, workloads: list[dict[str, Any]]) -> Iterator[str]:
    """Only each pod's node and GPU numbers come from Dunnage. All amounts are the trace's own."""
    if {workload["name"] for workload in workloads} != pods.keys():
        yield "the workloads are not the trace's pods"
    used: Counter[tuple[str, str | int]] = Counter()
    for workload in workloads:
        pod, node, gpus = pods[workload["name"]], workload.get("node"), workload["devices"].get("gpu", [])
        if node is None:
            if workload["state"] != "unschedulable" or not workload["reason"]:
                yield f"{pod['name']} is undecided"
            continue
        if len(set(gpus)) != int(pod["num_gpu"]) or any(gpu >= int(nodes[node]["gpu"]) for gpu in gpus):
            yield f"{pod['name']} has the GPUs {gpus}"
        if pod.get("gpu_spec") and nodes[node]["model"] not in pod["gpu_spec"].split("|"):
            yield f"{pod['name']} is on the wrong model"
        used.update({(node, column): int(pod[column]) for column in ("cpu_milli", "memory_mib")})
        used.update({(node, gpu): int(pod["gpu_milli"]) for gpu in gpus})
    for (node, what), amount in used.items():
        if amount > (int(nodes[node][what]) if isinstance(what, str) else 1000):
            yield f"{node} is over capacity in {what}"


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("nodes")
    parser.add_argument("pods")
    parser.add_argument("--schedulers", type=int, default=1)
    options = parser.parse_args()
    with deployment() as deployed:
        for worker in ("ledger", *["scheduler"] * options.schedulers):
            deployed.start(worker)
        began = time.monotonic()
        print(
            deployed.command("apply", "--nodes", options.nodes, "--workloads", options.pods, "--wait"), end=""
        )
        print(f"From the command's start to the last decision: {time.monotonic() - began:.1f} s")
        workloads = json.loads(deployed.command("get", "workloads", "-o", "json"))
    found = list(faults(rows(options.nodes, "sn"), rows(options.pods, "name"), workloads))
    print(*found, f"The recount found {len(found)} faults.", sep="\n")
    return int(bool(found))


if __name__ == "__main__":
    sys.exit(main())
