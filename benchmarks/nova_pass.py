"""Times Nova's own HostManager. It runs in Nova's environment, and has JSON on standard input and output."""

import json
import sys
import time
from uuid import uuid4

from oslo_utils import netutils

# Importing Nova's settings would otherwise open a socket toward an outside address.
netutils.get_my_ipv4, netutils.get_my_ipv6 = lambda: "127.0.0.1", lambda: "::1"

import nova.conf  # noqa: E402
from nova import objects  # noqa: E402

objects.register_all()

from nova.scheduler import host_manager  # noqa: E402
from oslo_utils import timeutils  # noqa: E402

FILTERS = [
    "ComputeFilter",
    "AggregateInstanceExtraSpecsFilter",
    "ServerGroupAntiAffinityFilter",
    "ServerGroupAffinityFilter",
]
WEIGHERS = [
    "ram.RAMWeigher",
    "cpu.CPUWeigher",
    "affinity.ServerGroupSoftAffinityWeigher",
    "affinity.ServerGroupSoftAntiAffinityWeigher",
]


class WithoutDatabase(host_manager.HostManager):
    def refresh_cells_caches(self):
        pass

    def _init_aggregates(self):
        pass


def host_state(host, aggregates):
    state = host_manager.HostState(host["name"], host["name"], None)
    state.vcpus_total, state.vcpus_used = host["cpu"], host["usedCpu"]
    state.total_usable_ram_mb, state.free_ram_mb = host["memory"], host["memory"] - host["usedMemory"]
    state.cpu_allocation_ratio = state.ram_allocation_ratio = 1.0
    state.service = {"host": host["name"], "disabled": False, "last_seen_up": timeutils.utcnow()}
    state.instances = dict.fromkeys(host["servers"])
    for key, value in host["labels"].items():
        if (key, value) not in aggregates:
            aggregates[key, value] = objects.Aggregate(id=len(aggregates), metadata={key: value})
        state.aggregates.append(aggregates[key, value])
    return state


def request_spec(request):
    wanted = {f"aggregate_instance_extra_specs:{key}": value for key, value in request["selector"].items()}
    group = request["group"] and objects.InstanceGroup(
        policy="anti-affinity", policies=["anti-affinity"], rules={}, **request["group"]
    )
    return objects.RequestSpec(
        instance_uuid=str(uuid4()),
        flavor=objects.Flavor(vcpus=request["cpu"], memory_mb=request["memory"], extra_specs=wanted),
        instance_group=group,
        scheduler_hints={},
        **dict.fromkeys(["ignore_hosts", "force_hosts", "force_nodes"]),
    )


def main():
    given, conf = json.load(sys.stdin), nova.conf.CONF
    conf([], default_config_files=[])
    conf.set_override("service_down_time", 3600)
    for name, value in {
        "enabled_filters": FILTERS,
        "weight_classes": [f"nova.scheduler.weights.{name}" for name in WEIGHERS],
        "track_instance_changes": False,
        "ram_weight_multiplier": -1.0,
        "cpu_weight_multiplier": -1.0,
    }.items():
        conf.set_override(name, value, "filter_scheduler")
    manager, aggregates, passes = WithoutDatabase(), {}, []
    hosts = [host_state(host, aggregates) for host in given["hosts"]]
    for request in given["requests"]:
        spec = request_spec(request)
        # Nova leaves this test to Placement, so it is not timed.
        roomy = [
            host
            for host in hosts
            if host.vcpus_total - host.vcpus_used >= request["cpu"] and host.free_ram_mb >= request["memory"]
        ]
        began = time.process_time()
        ranked = manager.get_weighed_hosts(manager.get_filtered_hosts(roomy, spec), spec)
        passes.append({"seconds": time.process_time() - began, "fitting": len(ranked)})
    json.dump(passes, sys.stdout)


if __name__ == "__main__":
    main()
