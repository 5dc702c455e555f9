"""Runs Nova's filter and weigh pass with the plug-in, in Nova's environment, for options that a running
scheduler cannot change.

Usage: choosing.py FILE..., with Nova's files. For each line of `{options, project, hints}` it
prints the hosts, best first.
"""

import json
import sys
from importlib import import_module
from uuid import uuid4

# It keeps this process on loopback, and has to come before Nova.
import_module("service")

from dunnage_nova.scheduler import DunnageFilter, DunnageWeigher  # noqa: E402
from nova import config, objects  # noqa: E402
from nova.scheduler import filters, host_manager, weights  # noqa: E402
from nova.scheduler.weights.ram import RAMWeigher  # noqa: E402
from oslo_config import cfg  # noqa: E402

# Nova's own order is b, c, a.
FREE_MB = {"a": 1000, "b": 3000, "c": 2000}


def choose(options, project, hints):
    hosts = [host_manager.HostState(name, f"{name}.test", None) for name in FREE_MB]
    for host in hosts:
        host.free_ram_mb = FREE_MB[host.host]
    flavor = objects.Flavor(vcpus=1, memory_mb=512, extra_specs={})
    spec = objects.RequestSpec(instance_uuid=uuid4(), project_id=project, flavor=flavor, force_hosts=None)
    spec.scheduler_hints = hints
    for name, value in options.items():
        cfg.CONF.set_override(name, value, "dunnage")
    allowed = filters.HostFilterHandler().get_filtered_objects([FILTER], hosts, spec)
    weighed = weights.HostWeightHandler().get_weighed_objects([RAMWeigher(), DunnageWeigher()], allowed, spec)
    for name in options:
        cfg.CONF.clear_override(name, "dunnage")
    return " ".join(one.obj.host for one in weighed)


objects.register_all()
config.parse_args(["choosing"], sys.argv[1:], configure_db=False, init_rpc=False)
cfg.CONF.set_override("weight_classes", ["nova.scheduler.weights.ram.RAMWeigher"], "filter_scheduler")
FILTER = DunnageFilter()
for line in sys.stdin:
    print(choose(**json.loads(line)), flush=True)
