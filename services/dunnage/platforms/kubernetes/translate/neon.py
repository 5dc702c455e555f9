"""NeonVM: runner pods, the annotations through which a VM asks for room, and migrations."""

from collections.abc import Container, Mapping
from typing import Any, TypeVar

import msgspec
from msgspec import field
from msgspec.structs import replace

from dunnage.platforms.kubernetes.kinds import MACHINES, MIGRATIONS
from dunnage.platforms.kubernetes.translate.surroundings import Surroundings
from dunnage.platforms.kubernetes.wire import Custom, Object, Owner, Pod, Quantity, Wire
from dunnage_schemas.inbound import MoveFinish
from dunnage_schemas.model import Workload
from dunnage_schemas.quantities import WHOLE, Resources, parse_amount

T = TypeVar("T")

UNIT = "autoscaling.neon.tech/scaling-unit"
REQUESTED = "internal.autoscaling.neon.tech/resources-requested"
APPROVED = "internal.autoscaling.neon.tech/resources-approved"
_OURS = "autoscaling.neon.tech/created-by-scheduler"
_MOVE = "dunnage/move"
SCALED = ("cpu", "memory")


class _Use(Wire, frozen=True):
    use: Quantity


class _Guest(Wire, frozen=True):
    cpus: _Use
    memory_slots: _Use
    memory_slot_size: Quantity


class _Size(Wire, frozen=True):
    cpu: Quantity = field(name="vCPUs")
    memory: Quantity = field(name="mem")


class _Overcommit(Wire, frozen=True):
    cpu: Quantity | None = None
    memory: Quantity | None = None


def _annotation(source: Object, key: str, kind: type[T]) -> T | None:
    text = source.metadata.annotations.get(key)
    try:
        return None if text is None else msgspec.json.decode(text, type=kind)
    except msgspec.DecodeError as error:
        raise ValueError(f"the annotation {key} is malformed: {error}") from None


def size_in(source: Object, key: str) -> Resources | None:
    size = _annotation(source, key, _Size)
    return None if size is None else Resources.parse({"cpu": size.cpu, "memory": size.memory})


def written(size: Mapping[str, int]) -> str:
    scaled = Resources({name: size.get(name, 0) for name in SCALED}).written()
    return msgspec.json.encode(_Size(scaled["cpu"], scaled["memory"])).decode()


def _owner(pod: Pod, kind: str) -> Owner | None:
    owners = pod.metadata.owner_references
    return next((one for one in owners if (one.api_version, one.kind) == (MACHINES.api, kind)), None)


def machine_of(pod: Pod) -> str | None:
    """The key of the VirtualMachine that a pod runs, if it runs one."""
    owner = _owner(pod, MACHINES.name)
    return f"{pod.metadata.namespace}/{owner.name}" if owner else None


def is_migration_target(pod: Pod) -> bool:
    migration = _owner(pod, MIGRATIONS.name)
    return migration is not None and migration.controller


def is_in_migration(pod: Pod) -> bool:
    return _owner(pod, MIGRATIONS.name) is not None


def _flag(pod: Pod, name: str) -> bool:
    return pod.metadata.labels.get(f"autoscaling.neon.tech/{name}") == "true"


def awaits_approval(pod: Pod) -> bool:
    """A VM's agent does nothing until a first approval is there, even of the size that the VM has."""
    settled = pod.spec.node_name and not (pod.metadata.deletion_timestamp or is_in_migration(pod))
    return bool(settled and _flag(pod, "enabled") and APPROVED not in pod.metadata.annotations)


def guest_size(pod: Pod) -> Resources:
    guest = _annotation(pod, "vm.neon.tech/resources", _Guest)
    if guest is None:
        raise ValueError("it runs a VirtualMachine, and lacks the annotation vm.neon.tech/resources")
    slots = parse_amount("memory", guest.memory_slots.use)
    memory = slots * parse_amount("memory", guest.memory_slot_size)
    return Resources.parse({"cpu": guest.cpus.use, "memory": memory})


def as_runner(workload: Workload, pod: Pod, machine: str, around: Surroundings) -> Workload:
    """A runner's CPU and memory are its VM's, and it moves by live migration."""
    has = wish = guest_size(pod)
    step, target = None, is_migration_target(pod)
    if _flag(pod, "enabled"):
        unit, requested = size_in(pod, UNIT), size_in(pod, REQUESTED)
        if requested and not (unit and all(unit.values())):
            raise ValueError(f"it requests scaling, and has no usable {UNIT}")
        has = size_in(pod, APPROVED) or has
        step, wish = (unit, requested) if requested and not target else (None, has)
    ratios = _annotation(pod, "vm.neon.tech/overcommit", _Overcommit) or _Overcommit()
    always, pinned = _flag(pod, "testing-only-always-migrate"), None
    if workload.foreign:
        pinned = "its VirtualMachine is another scheduler's"
    elif target:
        pinned = "it is a migration's target"
    elif not (always or _flag(pod, "auto-migration-enabled")):
        pinned = "its VirtualMachine lacks the label autoscaling.neon.tech/auto-migration-enabled"
    return replace(
        workload,
        requests=Resources({**workload.requests, **wish}),
        reserved=has if step else None,
        step=step or workload.step,
        overcommit={
            name: parse_amount("overcommit", ratio) / WHOLE
            for name in SCALED
            if (ratio := getattr(ratios, name)) is not None
        },
        migratable=pinned is None,
        pinned=pinned,
        always_migrate=always and pinned is None,
        migrating=not target and (is_in_migration(pod) or around.has_migration_target(machine)),
        lineage=machine,
    )


def migration_for(pod: Pod, machine: str, move_id: str) -> dict[str, Any]:
    return {
        "apiVersion": MIGRATIONS.api,
        "kind": MIGRATIONS.name,
        "metadata": {
            "name": f"schedplugin-{pod.metadata.name}",
            "labels": {_OURS: "true"},
            "annotations": {_MOVE: move_id},
        },
        "spec": {
            "vmName": machine.partition("/")[2],
            "preventMigrationToSameHost": True,
            "completionTimeout": 3600,
            "incremental": True,
            "autoConverge": True,
            "allowPostCopy": False,
            "maxBandwidth": "1Gi",
        },
    }


def move_of(migration: Object) -> str | None:
    return migration.metadata.annotations.get(_MOVE)


def is_spent(migration: Custom, pods: Container[str]) -> bool:
    """Whether a scheduler made it, and it has ended. NeonVM deletes the source pod only while it exists."""
    phase, source = migration.status.get("phase"), migration.status.get("sourcePodName")
    ended = phase == "Failed" or (
        phase == "Succeeded" and f"{migration.metadata.namespace}/{source}" not in pods
    )
    return ended and _OURS in migration.metadata.labels and not migration.metadata.deletion_timestamp


def failure_of(migration: Custom) -> MoveFinish | None:
    """Success needs no report: the source pod goes, and the target stays."""
    move_id = move_of(migration)
    if not move_id or migration.status.get("phase") != "Failed":
        return None
    return MoveFinish(id=move_id[:100], outcome="failed", reason=f"the migration {migration.key} failed")
