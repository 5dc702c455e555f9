"""How Nova reads a flavor and an image: what it asks Placement for, and what else they give a server."""

import re
from collections import Counter
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field
from math import ceil
from typing import NamedTuple

from dunnage.platforms.openstack.base.keys import DEDICATED_CPU

Properties = Mapping[str, object]

# The page size of a server that takes huge pages of any size.
LARGE = "large"
_GROUPED = re.compile(r"(resources|trait)([a-zA-Z0-9_-]{0,64}):([A-Z0-9_]+)")
_PAGE_SIZE = re.compile(r"([0-9]{1,12})(?:([KMGT])i?B)?")
# In KiB. No architecture that Nova supports has ordinary pages above this size.
_LARGEST_SMALL_PAGE = 64
_THREADS = "HW_CPU_HYPERTHREADING"
_ENCRYPTION_TRAITS = {
    "amd-sev": "HW_CPU_X86_AMD_SEV",
    "amd-sev-es": "HW_CPU_X86_AMD_SEV_ES",
    "amd-sev-snp": "HW_CPU_X86_AMD_SEV_SNP",
    "intel-tdx": "HW_CPU_X86_INTEL_TDX",
}
# By setting and value, the trait that Nova then requires.
_IMPLIED_TRAITS = {
    ("os:secure_boot", "required"): "COMPUTE_SECURITY_UEFI_SECURE_BOOT",
    ("hw:maxphysaddr_mode", "passthrough"): "COMPUTE_ADDRESS_SPACE_PASSTHROUGH",
    ("hw:maxphysaddr_mode", "emulate"): "COMPUTE_ADDRESS_SPACE_EMULATED",
    ("hw:pci_numa_affinity_policy", "socket"): "COMPUTE_SOCKET_PCI_NUMA_AFFINITY",
    ("hw:sound_model", "virtio"): "COMPUTE_SOUND_MODEL_VIRTIO",
    ("hw:tpm_version", "1.2"): "COMPUTE_SECURITY_TPM_1_2",
    ("hw:tpm_version", "2.0"): "COMPUTE_SECURITY_TPM_2_0",
}


class Flavor(NamedTuple):
    vcpus: int
    memory_mb: int
    root_gb: int = 0
    ephemeral_gb: int = 0
    swap_mb: int = 0
    extra_specs: Mapping[str, str] = {}


@dataclass(slots=True)
class RequestGroup:
    """Amounts by Placement's class, and the traits of the providers that give them."""

    resources: dict[str, int] = field(default_factory=dict)
    required: set[str] = field(default_factory=set)
    forbidden: set[str] = field(default_factory=set)


# Groups are keyed by the suffix of their extra specs. One provider must satisfy a whole group, unless its
# suffix is empty.
RequestGroups = dict[str, RequestGroup]


def request_groups(
    flavor: Flavor, image: Properties, *, volume_backed: bool, pinning: bool = True
) -> RequestGroups:
    """What Nova asks Placement for. Without `pinning`, it is Nova's second request for pinned CPUs."""
    specs, groups = flavor.extra_specs, {"": RequestGroup()}
    main = groups[""]
    for key, value in specs.items():
        if match := _GROUPED.fullmatch(key):
            kind, suffix, name = match.groups()
            group = groups.setdefault(suffix, RequestGroup())
            if kind == "resources" and (amount := count_of(value)) is not None:
                group.resources[name] = amount
            elif kind == "trait" and value in ("required", "forbidden"):
                (group.required if value == "required" else group.forbidden).add(name)
    main.required.update(image_traits(image), _implied_traits(specs, image))
    if pinning:
        _pin(main, flavor, image)
    # A class that any group names, even with 0, is not taken from the flavor's sizes.
    named = {name for group in groups.values() for name in group.resources}
    disk = (0 if volume_backed else flavor.root_gb) + flavor.ephemeral_gb + ceil(flavor.swap_mb / 1024)
    sizes = {"MEMORY_MB": flavor.memory_mb, "DISK_GB": disk}
    sizes |= {} if DEDICATED_CPU in named else {"VCPU": flavor.vcpus}
    main.resources |= {name: amount for name, amount in sizes.items() if name not in named}
    if is_encrypted(specs, image):
        main.resources["MEM_ENCRYPTION_CONTEXT"] = 1
    labels = filter(None, map(str.strip, specs.get("hw:pmem", "").split(",")))
    main.resources |= Counter(
        f"CUSTOM_PMEM_NAMESPACE_{re.sub('[^0-9A-Z]+', '_', label.upper())}" for label in labels
    )
    for group in groups.values():
        group.resources = {name: amount for name, amount in group.resources.items() if amount}
    return groups


def amounts_of(groups: RequestGroups) -> Counter[str]:
    return sum((Counter(group.resources) for group in groups.values()), Counter[str]())


def _pin(main: RequestGroup, flavor: Flavor, image: Properties) -> None:
    specs = flavor.extra_specs
    policy = _setting("hw:cpu_policy", specs, image)
    if policy in ("dedicated", "mixed"):
        pinned = flavor.vcpus if policy == "dedicated" else _pinned_of_mixed(flavor, image)
        if policy == "mixed":
            main.resources["VCPU"] = flavor.vcpus - pinned
        main.resources[DEDICATED_CPU] = pinned + (specs.get("hw:emulator_threads_policy") == "isolate")
    match _setting("hw:cpu_thread_policy", specs, image):
        case "isolate":
            main.forbidden.add(_THREADS)
        case "require":
            main.required.add(_THREADS)


def _pinned_of_mixed(flavor: Flavor, image: Properties) -> int:
    specs = flavor.extra_specs
    if mask := specs.get("hw:cpu_dedicated_mask"):
        return _masked(mask, flavor.vcpus)
    if not _is_true(specs.get("hw:cpu_realtime")):
        return 0
    # For this one setting the image wins.
    mask = str(image.get("hw_cpu_realtime_mask") or specs.get("hw:cpu_realtime_mask", ""))
    return _masked(mask, flavor.vcpus) if mask else flavor.vcpus


def _masked(mask: str, vcpus: int) -> int:
    """How many CPUs a mask such as `0-3,^2` names. One that starts by excluding starts from all of them."""
    named: set[int] = set()
    excluded: set[int] = set()
    # Nova stores no more of an extra spec than this.
    for part in mask[:255].replace(" ", "").split(","):
        first, _, last = part.removeprefix("^").partition("-")
        if (start := count_of(first)) is not None and (stop := count_of(last or first)) is not None:
            (excluded if part.startswith("^") else named).update(range(start, min(stop + 1, vcpus, 4096)))
    return vcpus - len(excluded) if mask.strip().startswith("^") else len(named - excluded)


def _implied_traits(specs: Mapping[str, str], image: Properties) -> Iterator[str]:
    for (key, value), trait in _IMPLIED_TRAITS.items():
        if _setting(key, specs, image) == value:
            yield trait
    if _is_true(image.get("hw_firmware_stateless")) and image.get("hw_firmware_type") == "uefi":
        yield "COMPUTE_SECURITY_STATELESS_FIRMWARE"
    if _is_true(_setting("hw:ephemeral_encryption", specs, image)):
        yield "COMPUTE_EPHEMERAL_ENCRYPTION"
    if is_encrypted(specs, image):
        model = _setting("hw:mem_encryption_model", specs, image)
        yield _ENCRYPTION_TRAITS.get(model, _ENCRYPTION_TRAITS["amd-sev"])
    if secret := tpm_secret(specs, image):
        crb = _setting("hw:tpm_model", specs, image) == "tpm-crb"
        yield "COMPUTE_SECURITY_TPM_CRB" if crb else "COMPUTE_SECURITY_TPM_TIS"
        yield f"COMPUTE_SECURITY_TPM_SECRET_SECURITY_{secret.upper()}"


def may_fall_back(specs: Mapping[str, str], image: Properties) -> bool:
    """Whether Nova also offers hosts that have no `PCPU`, where the server then takes `VCPU`."""
    return _setting("hw:cpu_policy", specs, image) == "dedicated"


def is_encrypted(specs: Mapping[str, str], image: Properties) -> bool:
    """Whether the server's memory is encrypted."""
    return _is_true(specs.get("hw:mem_encryption")) or _is_true(image.get("hw_mem_encryption"))


def tpm_secret(specs: Mapping[str, str], image: Properties) -> str | None:
    """Who keeps the secret of the server's vTPM, if it has one."""
    has_tpm = _setting("hw:tpm_version", specs, image)
    return specs.get("hw:tpm_secret_security") or "user" if has_tpm else None


def huge_page_size(specs: Mapping[str, str], image: Properties) -> str | None:
    """The size in KiB, or `LARGE`, of the huge pages that a server cannot do without."""
    asked = specs.get("hw:mem_page_size", "")
    if asked in (LARGE, "any"):
        asked = str(image.get("hw_mem_page_size") or asked)
    return page_size(asked) if asked else None


def page_size(written: str) -> str | None:
    """A size such as `2MB` in KiB, or `LARGE`. It is None for pages that are not huge."""
    if not (match := _PAGE_SIZE.fullmatch(written.strip())):
        return LARGE if written.strip() == LARGE else None
    size = int(match[1]) * 1024 ** "KMGT".index(match[2] or "K")
    return str(size) if size > _LARGEST_SMALL_PAGE else None


def image_traits(image: Properties) -> set[str]:
    """Return the traits that an image requires, as either Glance or Nova's request writes them."""
    listed = image.get("traits_required")
    return {*traits_of(image, "required"), *map(str, listed if isinstance(listed, list) else ())}


def traits_of(specs: Properties, value: str) -> Iterator[str]:
    return (key.removeprefix("trait:") for key in specs if key.startswith("trait:") and specs[key] == value)


def count_of(written: object) -> int | None:
    text = str(written).strip()
    return int(text) if text.isascii() and text.isdigit() and len(text) < 19 else None


def _setting(key: str, specs: Mapping[str, str], image: Properties) -> str:
    """An extra spec such as `hw:cpu_policy`, or else the image's property of that name."""
    return specs.get(key) or str(image.get(key.replace(":", "_")) or "")


def _is_true(written: object) -> bool:
    return str(written).strip().lower() in ("1", "t", "true", "on", "y", "yes")
