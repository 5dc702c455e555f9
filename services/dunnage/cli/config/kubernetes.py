"""Puts the Kubernetes platform together, for the workers and for the commands that need no servers.

The packages of its extra are imported only when a cluster is used.
"""

import asyncio
from collections.abc import Awaitable, Callable
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, TypeVar

from dunnage.cli.base.errors import BadInput, Failure
from dunnage.cli.base.terminal import warn
from dunnage.platforms.kubernetes.base.kinds import MIGRATIONS, NODES, PODS, WATCHED
from dunnage.platforms.kubernetes.base.settings import Access, ClusterOptions, KubernetesSettings
from dunnage.platforms.kubernetes.dump import Objects
from dunnage.runtime.base.extras import missing_extra

if TYPE_CHECKING:
    from dunnage.platforms.kubernetes.client.api import Api
    from dunnage.runtime.base.settings import FleetSettings
    from dunnage.runtime.fleet.ports import Platform

T = TypeVar("T")
_BEAT_SECONDS = 15.0


def require_sdk() -> None:
    if advice := missing_extra("kubernetes", "Kubernetes"):
        raise Failure(advice)


def platform(
    fleet: "FleetSettings", settings: KubernetesSettings, annotated: tuple[str, ...] = ()
) -> "Platform":
    """The watcher reports the node annotations that start with one of `annotated`."""
    require_sdk()
    from dunnage.platforms.kubernetes.act.actuator import ClusterActuator
    from dunnage.platforms.kubernetes.act.device_allocator import DeviceAllocator
    from dunnage.platforms.kubernetes.act.event_recorder import EventRecorder
    from dunnage.platforms.kubernetes.act.evictor import PodEvictor
    from dunnage.platforms.kubernetes.act.marker import ClusterMarker
    from dunnage.platforms.kubernetes.act.replacer import PodReplacer
    from dunnage.platforms.kubernetes.client.api import Api
    from dunnage.platforms.kubernetes.neonvm.listener import AgentListener
    from dunnage.platforms.kubernetes.watch.watcher import ClusterWatcher
    from dunnage.runtime.fleet.cluster_guard import ClusterGuard
    from dunnage.runtime.fleet.ports import Platform

    api, modes, neonvm, guard = Api(settings), fleet.modes, settings.neonvm, ClusterGuard(mismatch)
    acting = api.guarded(guard.check_mirrored)
    options = ClusterOptions(
        settings, scheduling=modes.scheduler == "act", marking=modes.packleft == "act", annotated=annotated
    )
    beat = min(_BEAT_SECONDS, fleet.stale_after.total_seconds() / 4) if fleet.stale_after else _BEAT_SECONDS
    recorder = EventRecorder(acting, settings.scheduler_names[0])
    return Platform(
        watcher=ClusterWatcher(api, guard, options, beat),
        actuator=ClusterActuator(acting, recorder, settings.volume_timeout),
        deallocator=DeviceAllocator(acting),
        evictor=PodEvictor(acting, settings.scheduler_names[0]),
        replacer=PodReplacer(acting),
        marker=ClusterMarker(acting, recorder),
        recorder=recorder,
        listener=AgentListener(acting, neonvm, scheduling=options.scheduling) if neonvm else None,
        guard=guard,
        closers=(api.close,),
    )


def mismatch(expected: str, found: str) -> str:
    return (
        f"the fleet is tied to the cluster {expected}, but its kubeconfig leads to the cluster {found}. "
        f"Mend the kubeconfig, or move the fleet on purpose with `kubernetes.replacesCluster: {expected}`"
    )


def tied_cluster(config: Path, fleet: str) -> str | None:
    """Returns the identity of a fleet's cluster, or None with a warning if the servers are gone."""
    from dunnage.cli.config.client import current_state

    try:
        return current_state(config, fleet).status.origin
    except Failure as error:
        warn(f"it is not checked that this is the cluster of the fleet {fleet}: {error}")
        return None


def visit(access: Access, work: Callable[["Api"], Awaitable[T]], cluster: str | None = None) -> T:
    """Connect for one command. With the identity of a `cluster`, no request goes to any other."""
    require_sdk()
    from dunnage.platforms.kubernetes.access import BadCredentials
    from dunnage.platforms.kubernetes.client.api import Api
    from dunnage.runtime.base.tasks import Interrupted
    from dunnage.runtime.fleet.cluster_guard import ClusterGuard

    async def connected() -> T:
        api = Api(access, attended=True)
        try:
            return await work(api.guarded(partial(ClusterGuard(mismatch).check, cluster)) if cluster else api)
        finally:
            await api.close()

    try:
        return asyncio.run(connected())
    except BadCredentials as error:
        raise BadInput(str(error)) from None
    except Interrupted as error:
        raise Failure(str(error)) from None


def read_cluster(access: Access) -> Objects:
    """Lists a cluster's objects. Kinds other than nodes and pods are skipped if access is forbidden."""

    async def read(api: "Api") -> Objects:
        from dunnage.platforms.kubernetes.client.api import ApiError
        from dunnage.platforms.kubernetes.client.informer import listing

        objects: Objects = {}
        for kind in (kind for kind in WATCHED if kind is not MIGRATIONS):
            try:
                listed = await listing(api, kind, kind.decode)
                objects[kind] = listed.objects if listed.version else None
            except ApiError as error:
                if error.status != 403 or kind in (NODES, PODS):
                    raise
                warn(f"{kind.resource} may not be listed, so the plan is made without them")
        return objects

    return visit(access, read)
