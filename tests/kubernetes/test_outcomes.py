"""Given the same cluster and Deployments, Dunnage's result is as safe as kube-scheduler's, on fewer nodes.

OUTCOME_SEEDS is the number of clusters; `-s` shows the figures.
"""

import os
from collections import defaultdict
from random import Random
from typing import NamedTuple

import pytest

from tests.support.kubernetes.cluster import refusal
from tests.support.kubernetes.objects import ZONE, deployment, node
from tests.support.live import eventually

SEEDS = int(os.environ.get("OUTCOME_SEEDS", "3"))
DISK = "example.com/disk"


class Outcome(NamedTuple):
    bound: int
    # The services of several replicas that are wholly on one node, and wholly in one zone.
    on_one_node: int
    in_one_zone: int
    nodes_used: int


def scenario(seed, scheduler):
    """Nodes in three zones, and Deployments that ask for about half of their CPU."""
    chance = Random(seed)
    cores = [chance.choice([8, 8, 16]) for _ in range(chance.choice([12, 15, 18]))]
    machines = [
        node(f"n{n}", cpu, f"{4 * cpu}Gi", labels={ZONE: "abc"[n % 3], DISK: "ssd" if n < 6 else "hdd"})
        for n, cpu in enumerate(cores)
    ]
    selectors = [{ZONE: zone} for zone in "abc"] + [{DISK: "ssd"}] + [{}] * 12
    services, left = [], sum(cores) * chance.uniform(0.4, 0.55)
    while left > 0:
        replicas, cpu = chance.choice([1, 1, 2, 2, 3, 3, 4, 6]), chance.choice([0, 0.25, 0.5, 1, 1, 2])
        options = {"cpu": cpu, "memory": f"{int(1024 * cpu * chance.choice([1, 2, 4]))}Mi"}
        options |= {"nodeSelector": chance.choice(selectors), "schedulerName": scheduler}
        services.append(deployment(f"s{len(services)}", replicas, **options))
        left -= replicas * cpu
    return machines, services


def outcome_of(pods, machines):
    zones = {machine["metadata"]["name"]: machine["metadata"]["labels"][ZONE] for machine in machines}
    hosts = defaultdict(list)
    for pod in pods:
        if host := pod["spec"].get("nodeName"):
            hosts[pod["metadata"]["labels"]["app"]].append(host)
    several = [names for names in hosts.values() if len(names) > 1]
    return Outcome(
        bound=sum(map(len, hosts.values())),
        on_one_node=sum(len(set(names)) == 1 for names in several),
        in_one_zone=sum(len({zones[name] for name in names}) == 1 for names in several),
        nodes_used=len({name for names in hosts.values() for name in names}),
    )


async def run(cluster, live, seed, scheduler):
    """The Deployments come one by one, since the controllers would mix their pods anew in each run."""
    machines, services = scenario(seed, scheduler)
    replicas = 0

    async def all_decided():
        pods = await cluster.list("Pod")
        decided = [pod for pod in pods if pod["spec"].get("nodeName") or refusal(pod)]
        return len(decided) == replicas and decided

    await cluster.empty()
    await live.until(lambda state: not (state.nodes or state.workloads))
    await cluster.create(machines)
    await live.until(lambda state: len(state.nodes) == len(machines))
    for service in services:
        await cluster.create([service])
        replicas += service["spec"]["replicas"]
        pods = await eventually(all_decided, 90)
    return outcome_of(pods, machines)


@pytest.mark.timeout(120 + 60 * SEEDS)
async def test_it_binds_as_many_pods_and_stacks_no_more_services_on_fewer_nodes(cluster, live, dunnage):
    await cluster.start_scheduler()
    await dunnage()
    for seed in range(SEEDS):
        theirs = await run(cluster, live, seed, "default-scheduler")
        ours = await run(cluster, live, seed, "dunnage")
        print(figures := f"With seed {seed}, kube-scheduler: {theirs}; Dunnage: {ours}")
        assert ours.bound >= theirs.bound, figures
        assert ours.on_one_node <= theirs.on_one_node, figures
        assert ours.in_one_zone <= theirs.in_one_zone, figures
        assert ours.nodes_used < theirs.nodes_used, figures
