"""Creates and deletes VirtualMachineMigrations, only when NeonVM's controller comes to no harm by it.

Deleting is the only way to end a migration. NeonVM's finalizer then looks at the VM's phase, and does not ask
which migration set it: if that is PreMigrating, it resets the VM and deletes the target pod of the migration
that is going. After a success, that pod is the one that runs the VM. So each decision here is made on what
the API server says at that moment, and a VM has one migration of ours at a time.
"""

from datetime import timedelta
from time import monotonic

from dunnage.platforms.kubernetes.base.kinds import MACHINES, MIGRATIONS, PODS
from dunnage.platforms.kubernetes.base.wire import Custom, Machine, Pod
from dunnage.platforms.kubernetes.client.api import Api, ApiError
from dunnage.platforms.kubernetes.client.informer import listing
from dunnage.platforms.kubernetes.translate import neon
from dunnage.runtime.base.tasks import now
from dunnage.runtime.fleet.ports import NotYet

# NeonVM takes a runner for failed once its deletion is overdue by this much.
_OVERDUE = timedelta(seconds=5)
# NeonVM tries every second to start copying to a target that runs. After this long it is not about to.
_STALLED_SECONDS = 30.0


class Migrations:
    def __init__(self, api: Api) -> None:
        self._api = api
        # When each migration that is to be deleted was first found waiting with a target that runs.
        self._startable_since: dict[str, float] = {}

    async def create(self, pod: Pod, machine: str, move_id: str) -> None:
        for other in await self._of(machine):
            if neon.move_of(other) == move_id:
                return
            if neon.is_schedulers(other) or other.metadata.deletion_timestamp or not neon.has_ended(other):
                raise NotYet(f"the earlier migration {other.key} is still there")
        path = MIGRATIONS.path(f"{pod.metadata.namespace}/")
        try:
            await self._api.call("POST", path, neon.migration_for(pod, machine, move_id))
        except ApiError as error:
            if error.status == 409:
                raise NotYet(str(error)) from None
            raise

    async def delete(self, key: str, move_id: str | None) -> None:
        """Delete a move's migration, or raise `NotYet` while that could kill or freeze its VM."""
        migration = await self._api.get(MIGRATIONS, key)
        if migration is None or migration.metadata.deletion_timestamp or neon.move_of(migration) != move_id:
            return
        machine = await self._api.get(MACHINES, neon.machine_in(migration))
        if machine and (danger := await self._why_keep(migration, machine)):
            raise NotYet(f"the migration {key} is kept, since {danger}")
        metadata = migration.metadata
        preconditions = {"uid": metadata.uid, "resourceVersion": metadata.resource_version}
        await self._api.call("DELETE", MIGRATIONS.path(key), {"preconditions": preconditions})
        self._startable_since.pop(metadata.uid, None)

    async def _why_keep(self, migration: Custom, machine: Machine) -> str | None:
        """Return why it is not safe to delete a migration now, or None if it is."""
        phase, preparing = neon.phase_of(migration), machine.status.phase == "PreMigrating"
        others = [other for other in await self._of(machine.key) if other.key != migration.key]
        # A migration whose target failed leaves the VM PreMigrating, and the next one waits for it to go.
        blocking = phase != "Succeeded" and (preparing or not neon.has_ended(migration))
        for other in others:
            queued = blocking and not neon.phase_of(other)
            if not (neon.has_ended(other) or queued):
                return f"{other.key} is under way"
        if phase == "Succeeded":
            if preparing:
                return "its VM is preparing another"
            source = await self._pod(machine, migration.status.get("sourcePodName"))
            staying = source and not source.metadata.deletion_timestamp
            return "NeonVM has yet to delete its source" if staying else None
        return None if phase == "Failed" else await self._why_let_run(migration, machine)

    async def _why_let_run(self, migration: Custom, machine: Machine) -> str | None:
        """Return why an unfinished migration must go on.

        Deleting it as the copying starts freezes the VM, and deleting it as the copying ends kills the VM.
        """
        target_name = migration.status.get("targetPodName")
        if target_name and target_name == machine.status.pod_name:
            return "its target has taken over"
        if _is_dead(await self._pod(machine, machine.status.pod_name)):
            return None
        if neon.phase_of(migration) == "Running" or machine.status.phase == "Migrating":
            return "the VM is being copied"
        target = await self._pod(machine, target_name)
        if target and target.status.phase == "Running":
            since = self._startable_since.setdefault(migration.metadata.uid, monotonic())
            if monotonic() - since < _STALLED_SECONDS:
                return "the VM is about to be copied"
        return None

    async def _of(self, machine: str) -> list[Custom]:
        found = (await listing(self._api, MIGRATIONS, MIGRATIONS.decode)).objects
        return [item for item in found if isinstance(item, Custom) and neon.machine_in(item) == machine]

    async def _pod(self, machine: Machine, name: str | None) -> Pod | None:
        return await self._api.get(PODS, f"{machine.metadata.namespace}/{name}") if name else None


def _is_dead(runner: Pod | None) -> bool:
    if runner is None or runner.status.phase in ("Succeeded", "Failed"):
        return True
    due = runner.metadata.deletion_timestamp
    return due is not None and now() - due > _OVERDUE
