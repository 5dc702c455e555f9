"""The api worker: the routes under `/v1`, their OpenAPI document, and the dashboard.

It may import the runtime and the layers below it. A platform adds its own routes as an `ApiExtension`.
"""

from collections.abc import Iterable
from functools import partial

from dunnage.runtime.app.api_extension import ApiExtension
from dunnage.runtime.app.application import Worker
from dunnage.runtime.app.web import Secure, Site
from dunnage.runtime.base.access import ApiSettings
from dunnage.runtime.fleet.context import FleetContext
from dunnage.workers.api.fleets import ServedFleets
from dunnage.workers.api.router import build_router


def worker(
    settings: ApiSettings, fleet_names: Iterable[str], secure: Secure | None, extension: ApiExtension
) -> Worker:
    fleets = ServedFleets(fleet_names)

    async def run(context: FleetContext) -> None:
        fleets.start(context.fleet)
        await extension.run(context)

    return Worker(run, site=Site(partial(build_router, settings, fleets, extension), secure))
