"""A stand-in for NeonVM's two controllers (pkg/neonvm/controllers), with their phases and order of writes.

It waits wherever they wait for ever, and its finalizer does the same harm. A kubelet is needed. In place of a
hypervisor, a resize takes effect at once unless the guest is in `clinging`, and a migration copies until the
test ends it. Secrets, networks and revisions are left out.
"""

import copy
import json
from uuid import uuid4

from dunnage_schemas.quantities import parse_amount
from tests.support.kubernetes.api import NEON, ApiError, name_of
from tests.support.kubernetes.objects import HOSTNAME, container, manifest, node
from tests.support.live import eventually

VM, MIGRATION = "VirtualMachine", "VirtualMachineMigration"
FINALIZER, NAME_LABEL = "vm.neon.tech/finalizer", "vm.neon.tech/name"
REQUIRED = "requiredDuringSchedulingIgnoredDuringExecution"
DEVICES = ("neonvm/kvm", "neonvm/vhost-net")


def vm_node(*arguments, **options):
    """A node on which NeonVM's device plug-in runs."""
    return node(*arguments, resources=dict.fromkeys(DEVICES, "1000"), **options)


def using(vm):
    """The CPU in thousandths and the memory in bytes that a VM's spec gives it."""
    guest = vm["spec"]["guest"]
    slot = parse_amount("memory", guest["memorySlotSize"])
    return parse_amount("cpu", guest["cpus"]["use"]), guest["memorySlots"]["use"] * slot


def phase_of(item):
    return item.get("status", {}).get("phase", "")


class NeonVM:
    def __init__(self, api):
        self._api = api
        # The VMs whose guests give no memory back.
        self.clinging = set()
        # What the hypervisor says of each migration's copying, by the migration's uid.
        self._copying = {}

    async def runner(self, vm):
        """The name of the VM's present pod, once that exists."""

        async def created():
            machine = await self._api.get(VM, vm)
            return await self._pod(machine, machine.get("status", {}).get("podName"))

        return name_of(await eventually(created))

    async def migration(self, vm, phase="Running"):
        """The VM's migration, once it is in this phase."""

        async def found():
            for migration in await self._api.list(MIGRATION):
                if (_beside(migration, migration["spec"]["vmName"]), phase_of(migration)) == (vm, phase):
                    return migration
            return None

        return await eventually(found)

    async def complete(self, vm):
        """Let the VM's migration succeed, once it runs. Returns it as it was while running."""
        return await self._end(vm, "completed")

    async def fail(self, vm):
        return await self._end(vm, "failed")

    async def _end(self, vm, outcome):
        migration = await self.migration(vm)
        self._copying[migration["metadata"]["uid"]] = outcome

        async def ended():
            found = await self._api.get(MIGRATION, name_of(migration))
            return not found or phase_of(found) != "Running"

        await eventually(ended)
        return migration

    async def reconcile(self):
        for kind, reconcile in ((VM, self._reconcile_vm), (MIGRATION, self._reconcile_migration)):
            for item in await self._api.list(kind):
                try:
                    await reconcile(item)
                except ApiError as error:
                    if error.status not in (404, 409):
                        raise

    async def _reconcile_vm(self, vm):
        """It does nothing at all in the phases PreMigrating and Migrating."""
        phase, status = phase_of(vm), vm.get("status", {})
        pod = await self._pod(vm, status.get("podName"))
        if not phase:
            await self._report(vm, phase="Pending")
        elif phase == "Pending" and not status.get("podName"):
            await self._report(vm, podName=_pod_name(vm))
        elif phase == "Pending" and not pod:
            await self._api.create(_runner(vm, status["podName"], [_reference(vm, controls=True)]))
        elif phase in ("Pending", "Running", "Scaling"):
            if pod:
                await self._copy_metadata(vm, pod)
            runs = phase_of(pod) if pod else "Failed"
            if runs in ("Succeeded", "Failed"):
                await self._report(vm, phase=runs)
            elif runs == "Running":
                await self._run(vm, pod)
        elif phase in ("Succeeded", "Failed"):
            if pod:
                await self._api.delete("Pod", name_of(pod), grace=5)
            cleared = dict.fromkeys(("podName", "podIP", "node", "cpus", "memorySize"))
            await self._report(vm, phase="Pending", restartCount=status.get("restartCount", 0) + 1, **cleared)

    async def _run(self, vm, pod):
        status, (cpu, memory) = vm["status"], using(vm)
        wanted = {"cpus": f"{cpu}m", "memorySize": str(memory)}
        if phase_of(vm) == "Pending":
            await self._report(vm, phase="Running", podIP="127.0.0.1", **wanted)
        elif phase_of(vm) == "Running":
            phase = "Running" if wanted.items() <= status.items() else "Scaling"
            await self._report(vm, phase=phase, node=pod["spec"]["nodeName"])
        elif name_of(vm) not in self.clinging or memory >= int(status["memorySize"]):
            await self._report(vm, phase="Running", **wanted)

    async def _reconcile_migration(self, migration):
        metadata, status, phase = migration["metadata"], migration.get("status", {}), phase_of(migration)
        vm = await self._api.get(VM, _beside(migration, migration["spec"]["vmName"]))
        if "deletionTimestamp" in metadata:
            if vm:
                await self._finalize(migration, vm)
        elif FINALIZER not in metadata.get("finalizers", []):
            await self._mark(migration, finalizers=[FINALIZER])
        elif not vm:
            await self._report(migration, phase="Failed")
        elif "ownerReferences" not in metadata:
            await self._mark(migration, ownerReferences=[_reference(vm, controls=True)])
        elif "targetPodName" not in status:
            await self._report(migration, targetPodName=_pod_name(vm))
        elif not phase and phase_of(vm) == "Running":
            await self._report(vm, phase="PreMigrating")
            await self._report(migration, phase="Pending")
        elif phase == "Pending":
            await self._prepare(migration, vm)
        elif phase == "Running":
            await self._follow(migration, vm)
        elif phase in ("Succeeded", "Failed"):
            # A VM that is PreMigrating stays so.
            if phase_of(vm) == "Migrating":
                await self._report(vm, phase="Running")
            if phase == "Succeeded" and (source := await self._pod(vm, status.get("sourcePodName"))):
                await self._api.delete("Pod", name_of(source), grace=5)
                await self._report(migration, sourcePodName=None)

    async def _prepare(self, migration, vm):
        if not (target := await self._pod(vm, migration["status"]["targetPodName"])):
            await self._api.create(_target(migration, vm))
            return
        await self._copy_metadata(vm, target)
        if not (source := await self._pod(vm, vm["status"].get("podName"))):
            return
        if _reference(migration) not in (owners := source["metadata"]["ownerReferences"]):
            await self._mark(source, ownerReferences=[*owners, _reference(migration)])
        if phase_of(target) in ("Succeeded", "Failed"):
            await self._report(migration, phase="Failed")
        elif (phase_of(target), phase_of(source), phase_of(vm)) == ("Running", "Running", "PreMigrating"):
            await self._report(vm, phase="Migrating")
            await self._report(migration, phase="Running", sourcePodName=vm["status"]["podName"])

    async def _follow(self, migration, vm):
        status = migration["status"]
        if not (target := await self._pod(vm, status["targetPodName"])):
            await self._report(migration, phase="Failed")
            return
        await self._copy_metadata(vm, target)
        asked = await self._pod(vm, vm["status"].get("podName"))
        # A hypervisor that is dead cannot be asked how the copying goes.
        copying = asked and phase_of(asked) == "Running" and self._copying.get(migration["metadata"]["uid"])
        if copying == "completed":
            await self._report(vm, phase="Running", podName=status["targetPodName"])
            await self._mark(target, ownerReferences=[_reference(vm, controls=True)])
            if source := await self._pod(vm, status["sourcePodName"]):
                await self._mark(source, ownerReferences=[_reference(migration), _reference(vm)])
                await self._report(source, phase="Succeeded")
            await self._report(migration, phase="Succeeded")
        elif copying == "failed":
            await self._report(target, phase="Succeeded")
            await self._report(vm, phase="Running")
            await self._report(migration, phase="Failed")

    async def _finalize(self, migration, vm):
        """It does not ask whether it is this migration for which the VM is PreMigrating."""
        if phase_of(migration) == "Running" or phase_of(vm) == "PreMigrating":
            if phase_of(vm) in ("PreMigrating", "Migrating"):
                await self._report(vm, phase="Running")
            if target := migration.get("status", {}).get("targetPodName"):
                await self._api.delete("Pod", _beside(vm, target), grace=5)
        await self._mark(migration, finalizers=None)

    async def _copy_metadata(self, vm, pod):
        """Whatever else is on the pod is removed."""
        present, wanted = pod["metadata"], _metadata(vm)
        if any(present.get(field, {}) != wanted[field] for field in wanted):
            changes = {field: dict.fromkeys(present.get(field, {})) | wanted[field] for field in wanted}
            pod |= await self._api.patch("Pod", name_of(pod), {"metadata": changes})

    async def _pod(self, vm, name):
        return name and await self._api.get("Pod", _beside(vm, name))

    async def _mark(self, item, **metadata):
        """Like `_report`, it fails if the object has changed since it was read."""
        version = {"resourceVersion": item["metadata"]["resourceVersion"]}
        item |= await self._api.patch(item["kind"], name_of(item), {"metadata": metadata | version})

    async def _report(self, item, **status):
        if not status.items() <= item.get("status", {}).items():
            change = {"metadata": {"resourceVersion": item["metadata"]["resourceVersion"]}, "status": status}
            item |= await self._api.patch(item["kind"], name_of(item), change, "status")


def _beside(item, name):
    return name_of({"metadata": item["metadata"] | {"name": name}})


def _pod_name(vm):
    return f"{vm['metadata']['name']}-{uuid4().hex[:5]}"


def _reference(owner, controls=False):
    identity = {"apiVersion": NEON, "kind": owner["kind"]}
    identity |= {key: owner["metadata"][key] for key in ("name", "uid")}
    return identity | ({"controller": True, "blockOwnerDeletion": True} if controls else {})


def _metadata(vm):
    metadata, spec = vm["metadata"], vm["spec"]
    labels = {"app.kubernetes.io/name": "NeonVM", NAME_LABEL: metadata["name"]}
    annotations = metadata.get("annotations", {}) | {"vm.neon.tech/resources": json.dumps(spec["guest"])}
    if "overcommit" in spec:
        annotations["vm.neon.tech/overcommit"] = json.dumps(spec["overcommit"])
    return {"labels": metadata.get("labels", {}) | labels, "annotations": annotations}


def _runner(vm, name, owners):
    wish = copy.deepcopy(vm["spec"])
    spec = {key: wish[key] for key in ("schedulerName", "nodeSelector", "tolerations") if key in wish}
    resources = wish.get("podResources", {})
    resources["limits"] = resources.get("limits", {}) | dict.fromkeys(DEVICES, "1")
    spec["containers"] = [container("neonvm-runner", resources=resources)]
    affinity = spec["affinity"] = wish.get("affinity", {})
    selector = affinity.setdefault("nodeAffinity", {}).setdefault(REQUIRED, {"nodeSelectorTerms": []})
    linux = {"key": "kubernetes.io/os", "operator": "In", "values": ["linux"]}
    selector["nodeSelectorTerms"].append({"matchExpressions": [linux]})
    pod = manifest("Pod", _beside(vm, name), **_metadata(vm), spec=spec)
    pod["metadata"]["ownerReferences"] = owners
    return pod


def _target(migration, vm):
    owners = [_reference(migration, controls=True), _reference(vm)]
    pod = _runner(vm, migration["status"]["targetPodName"], owners)
    if migration["spec"]["preventMigrationToSameHost"]:
        term = {
            "labelSelector": {"matchLabels": {NAME_LABEL: vm["metadata"]["name"]}},
            "topologyKey": HOSTNAME,
        }
        pod["spec"]["affinity"].setdefault("podAntiAffinity", {}).setdefault(REQUIRED, []).append(term)
    return pod
