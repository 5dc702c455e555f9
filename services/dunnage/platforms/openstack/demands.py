"""What a server needs of its host. Listed servers and scheduling requests are both read with this."""

from collections.abc import Iterator, Mapping
from math import ceil
from typing import NamedTuple

from dunnage.platforms.openstack import keys
from dunnage_schemas.constraints import NodeRule, Requirement
from dunnage_schemas.model import Group, Selector, Workload
from dunnage_schemas.quantities import Resources

_KVM = ("ch", "qemu")
_FAMILIES = dict.fromkeys(_KVM, "kvm") | {"vmware vcenter server": "vmware"}
_PURPOSES = ("general-purpose-load-balancing", "hana-bin-packing")
INFERRED_PIPELINES = frozenset(f"{family}-{one}" for family in _FAMILIES.values() for one in _PURPOSES)

_CAPABILITIES = {
    "capabilities:hypervisor_type": keys.HYPERVISOR_TYPE,
    "capabilities:cpu_arch": keys.CPU_ARCH,
    "capabilities:cpu_info:arch": keys.CPU_ARCH,
}
_OPERATORS = frozenset(
    ("=", "==", "!=", ">=", "<=", "s==", "s!=", "s<", "s<=", "s>", "s>=", "<in>", "<all-in>", "<or>")
)


class Flavor(NamedTuple):
    vcpus: int
    memory_mb: int
    root_gb: int = 0
    ephemeral_gb: int = 0
    swap_mb: int = 0
    extra_specs: Mapping[str, str] = {}


def server_workload(
    name: str,
    flavor: Flavor,
    *,
    project: str | None = None,
    domain: str | None = None,
    zone: str | None = None,
    image_properties: Mapping[str, object] = {},
    volume_backed: bool = False,
    group: Group | None = None,
) -> Workload:
    """A server's requests and hard constraints. `zone` is the one that it is tied to, if any."""
    specs = flavor.extra_specs
    required = {*traits_of(specs, "required"), *traits_of(image_properties, "required")}
    if isinstance(listed := image_properties.get("traits_required"), list):
        required.update(map(str, listed))
    if "accel:device_profile" in specs:
        required.add("COMPUTE_ACCELERATORS")
    return Workload(
        name=name,
        requests=_requests(flavor, image_properties, volume_backed),
        project=project or None,
        labels={keys.DOMAIN: domain} if domain else {},
        selector=_capabilities(specs) | ({keys.ZONE: zone} if zone else {}),
        traits=tuple(sorted(required)),
        forbidden_traits=tuple(sorted(traits_of(specs, "forbidden"))),
        node_affinity=image_rules(image_properties),
        group=group,
        pipeline=inferred_pipeline(specs),
    )


def server_group(uuid: str, policy: str | None, rules: Mapping[str, object] | None = None) -> Group | None:
    """None for a policy that Nova does not have today."""
    match policy:
        case "anti-affinity":
            limit = _count((rules or {}).get("max_server_per_host")) or 1
            return Group(name=uuid, policy=policy, max_per_node=min(limit, 1_000_000))
        case "affinity" | "soft-affinity" | "soft-anti-affinity":
            return Group(name=uuid, policy=policy)
    return None


def inferred_pipeline(extra_specs: Mapping[str, str]) -> str | None:
    """The name of the pipeline that Cortex would choose for a flavor, if it would choose one."""
    family = _FAMILIES.get(extra_specs.get("capabilities:hypervisor_type", "").lower())
    hana = extra_specs.get("trait:CUSTOM_HANA_EXCLUSIVE_HOST", "").lower() == "required"
    return family and f"{family}-{_PURPOSES[hana]}"


def image_rules(properties: Mapping[str, object]) -> tuple[NodeRule, ...]:
    """An image for VMware or bare metal keeps off KVM hosts."""
    kind = properties.get("img_hv_type", properties.get("hypervisor_type"))
    if not isinstance(kind, str) or kind.lower() not in ("vmware", "baremetal"):
        return ()
    elsewhere = Requirement(key=keys.HYPERVISOR_TYPE, operator="NotIn", values=_spellings(*_KVM))
    return (NodeRule(any_of=((elsewhere,),), imposed_by="its image"),)


def _requests(flavor: Flavor, image: Mapping[str, object], volume_backed: bool) -> Resources:
    specs = flavor.extra_specs
    disk = (0 if volume_backed else flavor.root_gb) + flavor.ephemeral_gb + ceil(flavor.swap_mb / 1024)
    amounts = {"VCPU": flavor.vcpus, "MEMORY_MB": flavor.memory_mb, "DISK_GB": disk}
    policy = specs.get("hw:cpu_policy") or image.get("hw_cpu_policy")
    dedicated = _count(specs.get("resources:PCPU")) or 0
    if policy == "dedicated":
        dedicated = flavor.vcpus
    elif policy == "mixed" and not dedicated:
        dedicated = _masked(specs.get("hw:cpu_dedicated_mask", ""), flavor.vcpus)
    amounts |= {"VCPU": flavor.vcpus - dedicated, keys.DEDICATED_CPU: dedicated}
    for key, value in specs.items():
        if key.startswith("resources:") and key != "resources:" and (amount := _count(value)) is not None:
            amounts[key.removeprefix("resources:")] = amount
    if amounts[keys.DEDICATED_CPU] and specs.get("hw:emulator_threads_policy") == "isolate":
        amounts[keys.DEDICATED_CPU] += 1
    return keys.resources_of(amounts)


def _masked(mask: str, vcpus: int) -> int:
    """How many CPUs a mask such as `0-3,^2` names. One that starts by excluding starts from all of them."""
    named: set[int] = set()
    excluded: set[int] = set()
    # Nova stores no more of an extra spec than this.
    for part in mask[:255].replace(" ", "").split(","):
        first, _, last = part.removeprefix("^").partition("-")
        if (start := _count(first)) is not None and (stop := _count(last or first)) is not None:
            (excluded if part.startswith("^") else named).update(range(start, min(stop + 1, vcpus, 4096)))
    return vcpus - len(excluded) if mask.strip().startswith("^") else len(named - excluded)


def _count(written: object) -> int | None:
    text = str(written).strip()
    return int(text) if text.isascii() and text.isdigit() and len(text) < 19 else None


def traits_of(specs: Mapping[str, object], value: str) -> Iterator[str]:
    return (key.removeprefix("trait:") for key in specs if key.startswith("trait:") and specs[key] == value)


def values_of(spec: str) -> list[str]:
    """What an extra spec allows by equality or `<or>`. With another operator, nothing."""
    operator, *words = spec.split() or [""]
    if operator not in _OPERATORS:
        return [spec]
    return words[::2] if operator in ("<or>", "s==") else []


def _capabilities(specs: Mapping[str, str]) -> Selector:
    """Other capabilities are left to Nova's own filter."""
    return {
        label: _spellings(*values)
        for key, label in _CAPABILITIES.items()
        if specs.get(key, "").strip() and (values := values_of(specs[key]))
    }


def _spellings(*values: str) -> tuple[str, ...]:
    return tuple(sorted({one for value in values for one in (value, value.lower(), value.upper())}))
