"""GPUs of any maker are devices."""

import json

import pytest
from msgspec.structs import replace

from dunnage.platforms.kubernetes.base.kinds import NODES
from dunnage.platforms.kubernetes.base.settings import ClusterOptions
from dunnage.platforms.kubernetes.watch.cluster_state import ClusterState
from dunnage_schemas.model import Node
from dunnage_schemas.quantities import Resources
from tests.support import audit
from tests.support.fleets import Fleet, workload
from tests.support.kubernetes.objects import node


def translated(resources):
    cluster_state, item = ClusterState(ClusterOptions(), print), node("n1", 16, resources=resources)
    item["metadata"] |= {"uid": "u1", "resourceVersion": "7"}
    cluster_state.store.put(NODES, "n1", NODES.decode(json.dumps(item).encode()))
    return next(event for event in cluster_state.events() if isinstance(event, Node))


@pytest.mark.parametrize(
    "name",
    [
        "nvidia.com/gpu",
        "nvidia.com/gpu.shared",
        "nvidia.com/mig-1g.10gb",
        "amd.com/gpu",
        "gpu.intel.com/i915",
        "gpu.intel.com/xe",
        "maker.example/gpu",
        "habana.ai/gaudi",
    ],
)
def test_a_gpu_is_a_device(name):
    report = translated({name: 4})
    assert (report.devices, name in report.capacity) == ({name: 4}, False)


@pytest.mark.parametrize(
    ("name", "amount"),
    [
        ("gpu.intel.com/millicores", 1000),
        ("gpu.intel.com/i915_monitoring", 1),
        ("aliyun.com/gpu-mem", 16),
        ("nvidia.com/gpu", 2000),
        ("example.com/dongle", 4),
    ],
)
def test_a_measure_or_another_resource_or_more_than_a_node_may_have_is_capacity(name, amount):
    report = translated({name: amount})
    assert (report.devices, report.capacity[name]) == ({}, amount * 1000)


def test_a_node_that_was_stored_with_its_gpus_as_capacity_keeps_its_count():
    def trains(name, gpus, on=None):
        return workload(name, on=on, requests={"amd.com/gpu": gpus})

    report = translated({"amd.com/gpu": 4})
    stored = replace(report, devices={}, capacity=Resources({**report.capacity, "amd.com/gpu": 4000}))
    fleet = Fleet(stored, trains("running", 2, on="n1"), trains("placed", 1))
    fleet.schedule()
    fleet.see(report, trains("too-large", 2), trains("last", 1))
    fleet.schedule()
    held = {name: record.devices.get("amd.com/gpu") for name, record in fleet.state.workloads.items()}
    assert held == {"placed": (0,), "running": (1, 2), "too-large": None, "last": (3,)}
    assert fleet.state.overloaded_resources(fleet.state.nodes["n1"]) == []
    audit.assert_counters_equal_a_recount(fleet.state)
