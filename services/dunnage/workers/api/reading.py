"""The routes that read a fleet. Each gives what its command does with `-o json`."""

import asyncio
from collections.abc import AsyncIterator, Callable
from contextlib import aclosing, asynccontextmanager
from functools import partial
from heapq import merge
from itertools import islice

from litestar import Response, get
from litestar.exceptions import NotFoundException
from litestar.handlers import HTTPRouteHandler
from litestar.response import Stream

from dunnage.engine.state import State
from dunnage.files.errors import BadValue
from dunnage.runtime.admin import views
from dunnage.runtime.admin.fact_filter import Choice, named_types
from dunnage.runtime.admin.log_range import Moment, between, check_order, kept_revisions, latest, live_facts
from dunnage.runtime.base.tasks import OUTAGES, describe
from dunnage.runtime.fleet.handles import Fleet
from dunnage.runtime.metrics.health import examine, out_of_reach
from dunnage.workers.api.fleets import ServedFleet, ServedFleets
from dunnage.workers.api.publishing import BATCH_TYPE
from dunnage.workers.api.query import Query, Request
from dunnage.workers.api.replies import Reply, reply
from dunnage.workers.api.streaming import array_in_chunks, file_in_chunks, streamed
from dunnage_schemas.codec import encode
from dunnage_schemas.records import WorkloadRecord

_DEFAULT_FACTS, _MAX_FACTS = 1000, 10_000
# One request looks at no more of the log than this, and gives no more bytes of it than the next.
_MAX_SEARCHED = 100_000
_MAX_BYTES = 32 * 2**20


def handlers(fleets: ServedFleets) -> list[HTTPRouteHandler]:
    @asynccontextmanager
    async def asked_state(query: Query) -> AsyncIterator[State]:
        served, moment = fleets.served(query.fleet), query.moment("at")
        async with served.state(await _revision(served.fleet, moment)) as state:
            yield state

    def lister(kind: views.Kind) -> HTTPRouteHandler:
        @get(f"/{kind}")
        async def listed(request: Request) -> Reply:
            query = Query(request, "at", "offset", "limit")
            page = slice(*_page(query))
            async with asked_state(query) as state:
                headers, (records, view) = _told(state), views.listing(state, kind)
                parts = [encode(view(one)) async for one in fleets.pacer.over(records[page])]
            return reply(_array(parts), headers=headers | {"Dunnage-Total": str(len(records))})

        return listed

    @get("/workloads")
    async def workloads(request: Request) -> Stream:
        query = Query(request, "at", "offset", "limit", "project")
        (offset, stop), project = _page(query), query.text("project")
        async with asked_state(query) as state:
            headers, records, view = _told(state), list(state.workloads.values()), _workload_viewer(state)
        # Sorting or skipping them all at once would hold up the workers.
        runs = [views.listed_workloads(some, project) async for some in fleets.pacer.slices(records)]
        chosen = islice(merge(*runs, key=views.BY_NAME), stop)
        async for _ in fleets.pacer.slices(islice(chosen, offset)):
            pass
        headers["Dunnage-Total"] = str(sum(map(len, runs)))
        return streamed(array_in_chunks(map(view, chosen), fleets.pacer), headers)

    @get("/fleets")
    async def names(request: Request) -> Reply:
        Query(request)
        return reply(fleets.names)

    @get("/status")
    async def status(request: Request) -> Reply:
        name = fleets.choose(Query(request).fleet)
        try:
            # Not the current state, since a mirror that is behind is among the things to report.
            fleet = fleets.served(name).fleet
            return reply(await examine(fleet, fleet.mirror.state))
        except OUTAGES as error:
            return reply(out_of_reach(name, describe(error)))

    @get("/explain")
    async def explain(request: Request) -> Reply:
        query = Query(request, "workload", "at")
        if not (workload := query.text("workload")):
            raise BadValue("workload: give the name of one")
        async with asked_state(query) as state:
            if (view := views.explanation_view(state, workload)) is None:
                raise NotFoundException(f"there is no workload {workload!r:.520}")
            return reply(view, headers=_told(state))

    @get("/export")
    async def export(request: Request) -> Stream:
        async with asked_state(Query(request, "at")) as state:
            exported, headers = views.exporter(state), _told(state)
        return streamed(file_in_chunks(await asyncio.to_thread(exported), fleets.pacer), headers)

    @get("/dead")
    async def dead(request: Request) -> Reply:
        letters = await fleets.served(Query(request).fleet).fleet.dead.listed()
        return reply(_array([encode(views.letter_view(one)) async for one in fleets.pacer.over(letters)]))

    @get("/events")
    async def events(request: Request) -> Reply:
        query = Query(request, "type", "workload", "node", "pool", "since", "until", "last", "limit")
        found, following = await _facts(fleets.served(query.fleet), query)
        return Response(_array(found), media_type=BATCH_TYPE, headers={"Dunnage-Next": str(following)})

    lists = [workloads if kind == views.Kind.workloads else lister(kind) for kind in views.Kind]
    return [names, status, *lists, explain, export, dead, events]


def _page(query: Query) -> tuple[int, int | None]:
    offset, limit = query.number("offset") or 0, query.number("limit")
    return offset, None if limit is None else offset + limit


def _workload_viewer(state: State) -> Callable[[WorkloadRecord], views.View]:
    """Shows workloads as of now, however the state goes on. Of the state, a view reads only the notes."""
    kept = State()
    kept.notes.update(state.notes)
    return partial(views.workload_view, kept)


def _array(parts: list[bytes]) -> bytes:
    return b"[%b]" % b",".join(parts)


def _told(state: State) -> dict[str, str]:
    return {"Dunnage-Revision": str(state.revision)}


async def _revision(fleet: Fleet, moment: Moment | None) -> int | None:
    if moment is None:
        return None
    kept = await kept_revisions(fleet)
    if isinstance(moment, int) and moment >= kept.stop:
        raise BadValue(f"at: the log ends at revision {kept.stop - 1}")
    if not (through := await between(fleet, kept, None, moment)):
        raise BadValue(f"at: nothing is kept from before revision {kept.start}")
    return through[-1]


async def _facts(served: ServedFleet, query: Query) -> tuple[list[bytes], int]:
    """The chosen facts, and the revision from which to go on."""
    start, end = query.moment("since"), query.moment("until")
    check_order(start, end, "")
    last, limit = query.number("last", 0, _MAX_FACTS), query.number("limit", 1, _MAX_FACTS)
    if last is not None and limit:
        raise BadValue("give either last or limit")
    choice = Choice(named_types("type", query.texts("type")), *map(query.text, ("workload", "node", "pool")))
    fleet, found, size = served.fleet, list[bytes](), 0
    asked = await between(fleet, await kept_revisions(fleet), start, end)
    if last is not None:
        newest = await latest(fleet, asked[-_MAX_SEARCHED:], lambda fact: choice.takes(fact.event), last)
        return [fact.event for fact in newest], asked.stop
    stop = min(asked.stop, asked.start + _MAX_SEARCHED)
    async with aclosing(live_facts(fleet, asked.start - 1, stop - 1)) as facts:
        async for fact in facts:
            if choice.takes(fact.event):
                found.append(fact.event)
                size += len(fact.event)
                if len(found) == (limit or _DEFAULT_FACTS) or size > _MAX_BYTES:
                    return found, fact.revision + 1
            await served.pacer.rest_if_due()
    return found, stop
