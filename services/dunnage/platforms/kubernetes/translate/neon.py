"""Translates NeonVM's runner pods, the annotations through which a VM asks for room, and migrations."""

from collections.abc import Mapping
from math import ceil
from typing import Any, Literal, TypeVar

import msgspec
from msgspec import field
from msgspec.structs import replace

from dunnage.engine.model.amounts import exact, largest
from dunnage.platforms.kubernetes.base.kinds import MACHINES, MIGRATIONS
from dunnage.platforms.kubernetes.base.wire import Custom, Guest, Object, Owner, Pod, Quantity, Wire
from dunnage.platforms.kubernetes.translate.cluster_reader import ClusterReader
from dunnage_schemas.inbound import MoveFinish
from dunnage_schemas.model import Workload
from dunnage_schemas.quantities import WHOLE, Resources, parse_amount

T = TypeVar("T")

UNIT = "autoscaling.neon.tech/scaling-unit"
REQUESTED = "internal.autoscaling.neon.tech/resources-requested"
APPROVED = "internal.autoscaling.neon.tech/resources-approved"
_OURS = "autoscaling.neon.tech/created-by-scheduler"
_MOVE = "dunnage/move"
_PREFIX = "schedplugin-"
SCALED = ("cpu", "memory")


class Size(Wire, frozen=True):
    cpu: Quantity = field(name="vCPUs", default=0)
    memory: Quantity = field(name="mem", default=0)

    def amounts(self) -> Resources:
        return Resources.parse({"cpu": self.cpu, "memory": self.memory})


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
    size = _annotation(source, key, Size)
    return None if size is None else size.amounts()


def written(size: Mapping[str, int]) -> str:
    scaled = Resources({name: size.get(name, 0) for name in SCALED}).written()
    return msgspec.json.encode({"vCPUs": scaled["cpu"], "mem": scaled["memory"]}).decode()


def _owner(pod: Pod, kind: str) -> Owner | None:
    owners = pod.metadata.owner_references
    return next((owner for owner in owners if (owner.api_version, owner.kind) == (MACHINES.api, kind)), None)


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
    """Whether a VM that scales lacks the first approval, of its own size, that Neon's plugin gives."""
    settled = pod.spec.node_name and not (pod.metadata.deletion_timestamp or is_in_migration(pod))
    return bool(settled and _flag(pod, "enabled") and APPROVED not in pod.metadata.annotations)


def size_of(guest: Guest, which: Literal["use", "max"] = "use") -> Resources:
    slots = parse_amount("memory", getattr(guest.memory_slots, which))
    return Size(getattr(guest.cpus, which), slots * parse_amount("memory", guest.memory_slot_size)).amounts()


def guest_size(pod: Pod) -> Resources:
    guest = _annotation(pod, "vm.neon.tech/resources", Guest)
    if guest is None:
        raise ValueError("it runs a VirtualMachine, and lacks the annotation vm.neon.tech/resources")
    return size_of(guest)


def _real_size(pod: Pod, machine: str, cluster: ClusterReader) -> Resources:
    """Return what a VM has. An increase counts once its spec shows it, a decrease once its status does."""
    found = cluster.find_readable(MACHINES, machine)
    if found is None:
        return guest_size(pod)
    plugged = Size(found.status.cpus, found.status.memory_size).amounts()
    return largest(guest_size(pod), size_of(found.spec.guest), plugged)


def as_runner(workload: Workload, pod: Pod, machine: str, cluster: ClusterReader) -> Workload:
    """Adapt a runner pod's workload: its CPU and memory are its VM's, and it moves by live migration.

    Whatever is approved, it is charged at least its VM's real size, and the requests by which its kubelet
    admits it.
    """
    has = wish = guest_size(pod)
    step, target = None, is_migration_target(pod)
    if _flag(pod, "enabled"):
        unit, requested = size_in(pod, UNIT), size_in(pod, REQUESTED)
        if requested and not (unit and all(unit.values())):
            raise ValueError(f"it requests scaling, and has no usable {UNIT}")
        has = size_in(pod, APPROVED) or has
        step, wish = (unit, requested) if requested and not target else (None, has)
    ratios = _annotation(pod, "vm.neon.tech/overcommit", _Overcommit) or _Overcommit()
    overcommit = {
        name: parse_amount("overcommit", ratio) / WHOLE
        for name in SCALED
        if (ratio := getattr(ratios, name)) is not None
    }
    if not all(overcommit.values()):
        raise ValueError("the annotation vm.neon.tech/overcommit has a ratio of 0")
    min_charge = {
        name: max(ceil(amount / exact(overcommit.get(name, 1))), workload.requests.get(name, 0))
        for name, amount in _real_size(pod, machine, cluster).items()
    }
    migration = cluster.find_readable(MIGRATIONS, migration_key(pod.key))
    preparing_for = move_of(migration) if migration and phase_of(migration) in ("", "Pending") else None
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
        overcommit=overcommit,
        min_charge=Resources(min_charge),
        migratable=pinned is None,
        pinned=pinned,
        always_migrate=always and pinned is None,
        migrating=not target
        and bool(preparing_for or is_in_migration(pod) or cluster.has_migration_target(machine)),
        detached_for=preparing_for,
        overlaps=True,
        ready=not target,
        lineage=machine,
    )


def migration_for(pod: Pod, machine: str, move_id: str) -> dict[str, Any]:
    return {
        "apiVersion": MIGRATIONS.api,
        "kind": MIGRATIONS.name,
        "metadata": {
            "name": _PREFIX + pod.metadata.name,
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


def migration_key(pod: str) -> str:
    """The key of the migration that a scheduler makes for a pod."""
    return pod.replace("/", f"/{_PREFIX}", 1)


def source_in(migration: Custom) -> str:
    """The key of the pod for which a scheduler made a migration."""
    return migration.key.replace(f"/{_PREFIX}", "/", 1)


def machine_in(migration: Custom) -> str:
    return f"{migration.metadata.namespace}/{migration.spec.get('vmName')}"


def phase_of(migration: Custom) -> str:
    """Return the phase: empty until the VM is ready, then Pending until the target runs, then Running."""
    return str(migration.status.get("phase", ""))


def has_ended(migration: Custom) -> bool:
    return phase_of(migration) in ("Succeeded", "Failed")


def is_schedulers(migration: Custom) -> bool:
    """Whether a scheduler, Dunnage or Neon's own, made a migration."""
    return _OURS in migration.metadata.labels


def is_spent(migration: Custom, workloads: Mapping[str, Workload]) -> bool:
    """Whether a scheduler's migration has ended or lost its source, and so can be deleted."""
    if not is_schedulers(migration) or migration.metadata.deletion_timestamp:
        return False
    source = workloads.get(source_in(migration))
    orphaned = source_in(migration) != migration.key and (source is None or source.ending)
    return has_ended(migration) or orphaned


def failure_of(migration: Custom) -> MoveFinish | None:
    """Return the event for a move whose migration failed. A success shows in the pods, and needs none."""
    move_id = move_of(migration)
    if not move_id or phase_of(migration) != "Failed":
        return None
    return MoveFinish(id=move_id[:100], outcome="failed", reason=f"the migration {migration.key} failed")
