"""The dashboard: the files of its page, and the data that the page asks for. None of it is public surface.

The files hold nothing of a fleet and need no token. The page asks the user for one, and sends it as a header.
This package may import the rest of the api, apart from its router.
"""

from collections import defaultdict
from importlib.resources import files
from pathlib import PurePath

from litestar import Response, get
from litestar.exceptions import NotFoundException
from litestar.handlers import HTTPRouteHandler

from dunnage.runtime.admin.log_range import between, kept_revisions
from dunnage.workers.api.dashboard.heatmap import HeatMaps
from dunnage.workers.api.dashboard.panels import PAGED, panels
from dunnage.workers.api.dashboard.timeline import Timeline
from dunnage.workers.api.fleets import ServedFleets, connected
from dunnage.workers.api.guard import Guard
from dunnage.workers.api.query import Parameter, Query, Request, integer
from dunnage.workers.api.replies import Reply, reply

_MEDIA_TYPES = {".html": "text/html", ".css": "text/css", ".js": "text/javascript", ".svg": "image/svg+xml"}
_VIEW_PARAMETERS = [
    *map(Parameter, ("at", "by", "resource", "layout", "node", "workload", "find")),
    *(Parameter(page, schema=integer()) for page in PAGED),
]


def handlers(fleets: ServedFleets, guard: Guard) -> list[HTTPRouteHandler]:
    guards = [guard.require_own_site, guard.require_token]
    maps, timelines = defaultdict[str, HeatMaps](HeatMaps), defaultdict[str, Timeline](Timeline)
    folder = files(__package__).joinpath("static").iterdir()
    static = {file.name: file.read_bytes() for file in folder if PurePath(file.name).suffix in _MEDIA_TYPES}

    # This answers 200 without a token too, since a browser logs every 401 as an error.
    @get("/dashboard/data/session", guards=[guard.require_own_site])
    async def session(request: Request) -> Reply:
        return reply({"fleets": fleets.names if guard.may_read(request) else None})

    @get("/dashboard/data/view", guards=guards)
    async def view(request: Request) -> Reply:
        query = Query(request, _VIEW_PARAMETERS)
        fleet, revision = connected(fleets.served(query.fleet)), None
        # A moment before the log's start stands for that start, since the log may have been trimmed since.
        if (moment := query.moment("at")) is not None and (kept := await kept_revisions(fleet)):
            revision = max(kept.start, (await between(fleet, kept, None, moment)).stop - 1)
        async with fleets.state(fleet, revision) as state:
            shown = await panels(state, query, fleets.pacer)
            return reply(shown | {"map": await maps[fleet.name].drawn(state, query, fleets.pacer)})

    @get("/dashboard/data/timeline", guards=guards)
    async def timeline(request: Request) -> Reply:
        query = Query(request, [Parameter("span", schema=integer())])
        fleet = connected(fleets.served(query.fleet))
        return reply(await timelines[fleet.name].charts(fleet, query.number("span"), fleets.pacer))

    @get(["/", "/dashboard/{name:str}"])
    async def file(request: Request) -> Reply:
        name = request.path_params.get("name", "index.html")
        if name not in static:
            raise NotFoundException
        return Response(static[name], media_type=_MEDIA_TYPES[PurePath(name).suffix])

    return [session, view, timeline, file]
