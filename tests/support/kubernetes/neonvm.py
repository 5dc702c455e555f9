"""A stand-in for NeonVM's two controllers, with their order of writes and their owner references.

A migration runs from when its target pod does, so a kubelet is needed, and until the test ends it.
Left out: scaling phases, restarts, and the runner's requests for the devices neonvm/kvm and neonvm/vhost-net.
"""

import copy
import json

from tests.support.kubernetes.api import NEON, name_of
from tests.support.kubernetes.objects import HOSTNAME, container, manifest
from tests.support.live import eventually

VM, MIGRATION = "VirtualMachine", "VirtualMachineMigration"
FINALIZER, NAME_LABEL = "vm.neon.tech/finalizer", "vm.neon.tech/name"
REQUIRED = "requiredDuringSchedulingIgnoredDuringExecution"


class NeonVM:
    def __init__(self, api):
        self._api, self._outcomes = api, {}

    async def runner(self, vm):
        """The name of the VM's present pod, once that exists."""

        async def created():
            machine = await self._api.get(VM, vm)
            return await self._pod(machine, machine.get("status", {}).get("podName"))

        return name_of(await eventually(created))

    async def migration(self, vm, phase="Running"):
        """The VM's migration, once it is in this phase."""

        async def found():
            for one in await self._api.list(MIGRATION):
                if (_beside(one, one["spec"]["vmName"]), _phase(one)) == (vm, phase):
                    return one
            return None

        return await eventually(found)

    async def complete(self, vm):
        """Let the VM's migration succeed, once it runs. Returns it as it was while running."""
        return await self._end(vm, self._succeed)

    async def fail(self, vm):
        return await self._end(vm, self._fail)

    async def _end(self, vm, outcome):
        migration = await self.migration(vm)
        self._outcomes[migration["metadata"]["uid"]] = outcome
        await eventually(lambda: migration["metadata"]["uid"] not in self._outcomes)
        return migration

    async def reconcile(self):
        for vm in await self._api.list(VM):
            await self._run(vm)
        for migration in await self._api.list(MIGRATION):
            await self._migrate(migration)

    async def _run(self, vm):
        name = vm.get("status", {}).get("podName")
        if not name:
            await self._report(vm, phase="Pending", podName=_pod_name(vm, vm))
        elif pod := await self._pod(vm, name):
            if _phase(vm) in ("Pending", "Running"):  # not during a migration
                await self._copy_metadata(vm, pod)
            if _phase(vm) == "Pending" and _phase(pod) == "Running":
                await self._report(vm, phase="Running", node=pod["spec"]["nodeName"])
        elif _phase(vm) == "Pending":
            await self._api.create(_runner(vm, name, [_reference(vm, controls=True)]))

    async def _migrate(self, migration):
        metadata, status = migration["metadata"], migration.get("status", {})
        vm = await self._api.get(VM, _beside(migration, migration["spec"]["vmName"]))
        if "deletionTimestamp" in metadata:
            await self._finalize(migration, vm)
        elif FINALIZER not in metadata.get("finalizers", []):
            await self._mark(MIGRATION, migration, finalizers=[FINALIZER])
        elif not vm:
            await self._report(migration, phase="Failed")
        elif "ownerReferences" not in metadata:
            await self._mark(MIGRATION, migration, ownerReferences=[_reference(vm, controls=True)])
        elif "targetPodName" not in status:
            await self._report(migration, targetPodName=_pod_name(vm, migration))
        elif not _phase(migration) and _phase(vm) == "Running":
            await self._report(vm, phase="PreMigrating")
            await self._report(migration, phase="Pending")
        elif _phase(migration) == "Pending":
            await self._prepare(migration, vm)
        elif _phase(migration) == "Running":
            await self._follow(migration, vm)
        elif _phase(migration) == "Succeeded" and status.get("sourcePodName"):
            await self._api.delete("Pod", _beside(vm, status["sourcePodName"]), grace=5)
            await self._report(migration, sourcePodName=None)
        elif _phase(migration) == "Failed" and _phase(vm) == "Migrating":
            await self._report(vm, phase="Running")

    async def _prepare(self, migration, vm):
        target = await self._pod(vm, migration["status"]["targetPodName"])
        if not target:
            await self._api.create(_target(migration, vm))
            return
        await self._copy_metadata(vm, target)
        if not (source := await self._pod(vm, vm["status"]["podName"])):
            return
        if _reference(migration) not in (owners := source["metadata"]["ownerReferences"]):
            await self._mark("Pod", source, ownerReferences=[*owners, _reference(migration)])
        if _phase(target) == "Running":
            await self._report(vm, phase="Migrating")
            await self._report(migration, phase="Running", sourcePodName=vm["status"]["podName"])
        elif _phase(target) != "Pending":
            await self._report(migration, phase="Failed")

    async def _follow(self, migration, vm):
        if not (target := await self._pod(vm, migration["status"]["targetPodName"])):
            await self._report(migration, phase="Failed")
            return
        await self._copy_metadata(vm, target)
        if outcome := self._outcomes.get(migration["metadata"]["uid"]):
            await outcome(migration, vm, target)
            del self._outcomes[migration["metadata"]["uid"]]

    async def _succeed(self, migration, vm, target):
        await self._report(vm, phase="Running", podName=target["metadata"]["name"])
        await self._mark("Pod", target, ownerReferences=[_reference(vm, controls=True)])
        if source := await self._pod(vm, migration["status"]["sourcePodName"]):
            await self._mark("Pod", source, ownerReferences=[_reference(migration), _reference(vm)])
        await self._report(migration, phase="Succeeded")

    async def _fail(self, migration, vm, target):
        await self._report(vm, phase="Running")
        await self._report(migration, phase="Failed")
        # Its hypervisor has been told to quit. Nothing deletes the pod.
        await self._api.patch("Pod", name_of(target), {"status": {"phase": "Succeeded"}}, "status")

    async def _finalize(self, migration, vm):
        if vm and (_phase(migration) == "Running" or _phase(vm) == "PreMigrating"):
            await self._report(vm, phase="Running")
            if target := migration.get("status", {}).get("targetPodName"):
                await self._api.delete("Pod", _beside(vm, target), grace=5)
        await self._mark(MIGRATION, migration, finalizers=None)

    async def _copy_metadata(self, vm, pod):
        """Whatever else is on the pod is removed, as NeonVM does."""
        for field, wanted in _metadata(vm).items():
            if (present := pod["metadata"].get(field, {})) != wanted:
                await self._mark("Pod", pod, **{field: dict.fromkeys(present) | wanted})

    async def _pod(self, vm, name):
        return name and await self._api.get("Pod", _beside(vm, name))

    async def _mark(self, kind, item, **metadata):
        await self._api.patch(kind, name_of(item), {"metadata": metadata})

    async def _report(self, item, **status):
        await self._api.patch(item["kind"], name_of(item), {"status": status}, "status")


def _phase(item):
    return item.get("status", {}).get("phase")


def _beside(item, name):
    return name_of({"metadata": item["metadata"] | {"name": name}})


def _pod_name(vm, cause):
    return f"{vm['metadata']['name']}-{cause['metadata']['uid'][:5]}"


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
    spec["containers"] = [container("neonvm-runner", resources=wish.get("podResources", {}))]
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
