"""Nova's scheduling requests and Cortex's manifests, and a fleet without servers that answers with them."""

import json
from itertools import count

from dunnage.engine.planners.offers import answer
from dunnage.engine.rules import holds
from dunnage.platforms.openstack.cortex.manifests import extension
from dunnage.platforms.openstack.cortex.request import read_request
from dunnage.platforms.openstack.cortex.settings import CortexSettings
from dunnage.platforms.openstack.cortex.sources import read_objects
from dunnage.platforms.openstack.cortex.translate import offer_of
from dunnage_schemas.codec import convert
from tests.support.fleets import Fleet, node, workload

KVM = {"capabilities:hypervisor_type": "QEMU"}
GENERAL = "kvm-general-purpose-load-balancing"
_VALUES = {bool: "boolValue", int: "floatValue", float: "floatValue", list: "stringListValue"}


def wrapped(name, /, **data):
    return {"nova_object.name": name, "nova_object.namespace": "nova", "nova_object.data": data}


def group(policy, *members, hosts=(), **rules):
    fields = {"uuid": "group-1", "name": "web", "members": members, "hosts": hosts, "_rules": rules}
    return wrapped("InstanceGroup", policy=policy, **fields)


def request(hosts, server="new", vcpus=1, gb=1, *, specs=None, image=None, hints=None, **more):
    """`hosts` are names with spaces between them, or weights by name. Other keywords go where they belong."""
    weights = dict.fromkeys(hosts.split(), 0.0) if isinstance(hosts, str) else hosts
    outer = {key: more.pop(key) for key in ("pipeline", "options") if key in more}
    sizes = {"vcpus": vcpus, "memory_mb": gb * 1024, "root_gb": 10, "ephemeral_gb": 0, "swap": 0}
    spec = {
        "instance_uuid": server,
        "project_id": "blue",
        "num_instances": 1,
        "flavor": wrapped("Flavor", name="some", description=None, extra_specs=specs or {}, **sizes),
        "image": wrapped("ImageMeta", properties=wrapped("ImageMetaProps", **image or {})),
        "scheduler_hints": {key: [value] for key, value in (hints or {}).items()},
        **dict.fromkeys(("availability_zone", "ignore_hosts", "force_hosts", "instance_group", "retry")),
    }
    return {
        "spec": wrapped("RequestSpec", **spec | more),
        "context": {"auth_token": "the-users-token", "roles": None},
        "hosts": [{"host": host, "hypervisor_hostname": f"{host}.test"} for host in weights],
        "weights": weights,
        **outer,
    }


def step(name, multiplier=None, **params):
    written = [{"key": key, _VALUES.get(type(one), "floatMapValue"): one} for key, one in params.items()]
    return {"name": name, "params": written} | ({} if multiplier is None else {"multiplier": multiplier})


def binpack(multiplier=None):
    return step("kvm_binpack", multiplier, resourceWeights={"memory": 1.0})


def manifest(name=GENERAL, **spec):
    kind = "detector" if "detectors" in spec else "filter-weigher"
    head = {"apiVersion": "cortex.cloud/v1alpha1", "kind": "Pipeline", "metadata": {"name": name}}
    return head | {"spec": {"schedulingDomain": "nova", "type": kind} | spec}


def cortex_object(kind, name, spec, **status):
    head = {"apiVersion": "cortex.cloud/v1alpha1", "kind": kind}
    metadata = {"name": name, "creationTimestamp": "2020-06-01T00:00:00Z"}
    return head | {"metadata": metadata, "spec": spec, "status": status}


def slot(name, on, cpu=4, *, project="blue", commitment="u1", servers=(), **spec):
    """One of Cortex's `Reservation` objects for a commitment."""
    owner = {"projectID": project, "commitmentUUID": commitment, "allocations": {key: {} for key in servers}}
    usual = {"type": "CommittedResourceReservation", "schedulingDomain": "nova", "targetHost": on}
    usual |= {"resources": {"cpu": str(cpu), "memory": "4Gi"}, "committedResourceReservation": owner}
    return cortex_object("Reservation", name, usual | spec, host=on)


def commitment(state, **spec):
    return cortex_object("CommittedResource", "shop", {"commitmentUUID": "u1", "state": state} | spec)


def host(name, cpu=16, gb=64, **fields):
    return node(name, cpu, f"{gb}Gi", **fields)


def hosts(names, **fields):
    return [host(name, **fields) for name in names.split()]


def server(name, on, cpu=1, gb=1, **fields):
    return workload(name, cpu, f"{gb}Gi", on=on, **fields)


class Region(Fleet):
    """Answers as the api does. Once it has been given a pipeline, requests name that one."""

    def __init__(self, *events, protected_flavors=(), **settings):
        super().__init__(*events)
        self._protected_flavors = protected_flavors
        self.settings, self.named, self._seeds = convert(settings, CortexSettings), {}, count()

    def load(self, *manifests):
        reading = read_objects(manifests)
        assert not reading.faults
        self.see(extension("cortex/files", reading.manifests))
        return self

    def using(self, **spec):
        self.named = {"pipeline": "chosen"}
        return self.load(manifest("chosen", **spec))

    def answer(self, body, acting=True):
        asked, seed = read_request(json.dumps(body).encode()), str(next(self._seeds))
        offer = offer_of(asked, self.state, self.settings, seed, self._protected_flavors)
        order, proposal = answer(self.state, offer, self.now, acting=acting)
        self.accept([proposal] if proposal else [])
        return " ".join(order)

    def ask(self, *arguments, acting=True, **more):
        """The hosts, with spaces between them."""
        return self.answer(request(*arguments, **self.named | more), acting)

    def peek(self, *arguments, **more):
        return self.ask(*arguments, **more, options={"read_only": True})

    def held(self):
        return {holds.shown_name(hold): hold.node for hold in holds.all_holds(self.state)}
