"""A real cluster for `Hypervisor` and `Reservation` objects, with the shipped role."""

import asyncio
from pathlib import Path

from tests.support.kubernetes.cluster import Cluster
from tests.support.kubernetes.plane import ROOT, control_plane

PATH = "/apis/kvm.cloud.sap/v1/hypervisors"
_MANIFESTS = (Path(__file__).parents[1] / "crds.yaml", ROOT / "infra/openstack/hypervisors.yaml")


async def start_cluster(stack, folder):
    plane = await asyncio.to_thread(stack.enter_context, control_plane(folder))
    cluster = Cluster(plane, stack)
    await cluster.kubectl("create", *(f"--filename={path}" for path in _MANIFESTS))
    await cluster.kubectl("wait", "--for=condition=Established", "crd", "--all")
    return cluster


async def create(cluster, name, **parts):
    head = {"apiVersion": "kvm.cloud.sap/v1", "kind": "Hypervisor", "metadata": {"name": name}}
    await cluster.call("POST", PATH, head | parts)
