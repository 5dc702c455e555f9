"""The api: the HTTP API and the dashboard, and Nova's call with the Cortex pipelines that answer it."""

from collections.abc import Collection, Mapping
from functools import partial
from pathlib import Path
from typing import NamedTuple

from dunnage.platforms.openstack.cortex.settings import CortexSettings
from dunnage.platforms.openstack.cortex.sources import follow_files
from dunnage.runtime.app.application import Worker
from dunnage.runtime.app.web import Secure, Site
from dunnage.runtime.base.access import ApiSettings
from dunnage.runtime.fleet.context import FleetContext
from dunnage.workers.api.advisor import Advisor
from dunnage.workers.api.pipelines import Pipelines, Source
from dunnage.workers.api.routes import routes
from dunnage.workers.api.served import Fleets


class CortexWiring(NamedTuple):
    settings: CortexSettings
    # Follows the manifests in a cluster.
    cluster: Source | None = None


def worker(
    settings: ApiSettings,
    fleets: Mapping[str, CortexWiring | None],
    secure: Secure | None,
    blind: Collection[str] = (),
) -> Worker:
    """A fleet with no Cortex settings is answered for with the pipelines that it has, and keeps them.

    `blind` names the fleets that are clouds whose `Hypervisor` objects are not read.
    """
    served = Fleets(fleets)

    async def run(context: FleetContext) -> None:
        cortex = fleets[context.fleet.name]
        pipelines = Pipelines(context, _sources(cortex) if cortex else {}, blind=context.fleet.name in blind)
        served.start(
            context.fleet, Advisor(context, cortex.settings if cortex else CortexSettings(), pipelines)
        )
        if cortex:
            await pipelines.keep()

    return Worker(run, site=Site(partial(routes, settings, served), secure))


def _sources(cortex: CortexWiring) -> dict[str, Source | None]:
    paths = [Path(one) for one in cortex.settings.pipelines]
    return {"cortex/cluster": cortex.cluster, "cortex/files": partial(follow_files, paths) if paths else None}
