"""The routes that read a fleet. Each gives what its command does with `-o json`."""

import asyncio
from collections.abc import AsyncIterator
from contextlib import aclosing, asynccontextmanager
from functools import partial
from heapq import merge
from itertools import islice
from types import GenericAlias

from litestar import Response
from litestar.exceptions import NotFoundException
from litestar.response import Stream

from dunnage.engine.planners.capacity import Answer
from dunnage.engine.state import State
from dunnage.files.errors import BadValue
from dunnage.runtime.admin import fleet_export, views
from dunnage.runtime.admin.capacity_question import Words, read_question
from dunnage.runtime.admin.fact_filter import FactFilter, named_types
from dunnage.runtime.admin.list_filter import ListFilter, filters_of, read_filter
from dunnage.runtime.admin.log_range import Moment, between, check_order, kept_revisions, latest, live_facts
from dunnage.runtime.base.tasks import OUTAGES, describe
from dunnage.runtime.fleet.handles import Fleet
from dunnage.runtime.metrics.health import Health, check_health
from dunnage.workers.api.fleets import ServedFleets, connected
from dunnage.workers.api.openapi import LoggedEvent, Route
from dunnage.workers.api.pacing import Pacer
from dunnage.workers.api.query import FLEET, MOMENT, NATURAL, TEXT, Parameter, Query, integer
from dunnage.workers.api.replies import BATCH_TYPE, JSON_TYPE, Reply, array_in_chunks, file_in_chunks, reply
from dunnage_schemas.codec import encode
from dunnage_schemas.facts import Changes
from dunnage_schemas.fleetfile import FleetFile

_DEFAULT_FACTS, _MAX_FACTS = 1000, 10_000
# One request for facts looks at no more revisions than the first, and returns no more bytes than the second.
_MAX_SEARCHED = 100_000
_MAX_BYTES = 32 * 2**20

_REVISION = Parameter("Dunnage-Revision", "The revision that the answer was begun at", NATURAL, "reply")
_TOTAL = Parameter("Dunnage-Total", "How many there are before offset and limit", NATURAL, "reply")
_NEXT = Parameter("Dunnage-Next", "The revision to give as since in order to go on", NATURAL, "reply")
_OF_STATE = [FLEET, Parameter("at", "The fleet as it was at this moment", MOMENT), _REVISION]
_OF_LIST = [
    *_OF_STATE,
    Parameter("offset", "Leave out the first so many", integer()),
    Parameter("limit", "Give at most so many", integer()),
    _TOTAL,
]
_WORKLOAD = Parameter("workload", "Its name", TEXT | {"minLength": 1}, required=True)
_TEXTS = {"type": "array", "items": TEXT}
_FILTERS = {
    "name": Parameter("name", "Only those of this name", _TEXTS),
    "selector": Parameter("selector", "Only those with these labels, such as app=web,zone in (a,b)", _TEXTS),
    "node": Parameter("node", "Only those on this node", _TEXTS),
    "state": Parameter("state", "Only those in this state", _TEXTS),
    "project": Parameter("project", "Only those of this project or namespace"),
}
_OF_CAPACITY = [
    *_OF_STATE,
    Parameter("fit", "How many more of this size fit, such as cpu=16,memory=64Gi"),
    Parameter("selector", "With fit: only on nodes with this label, such as zone=a", _TEXTS),
    Parameter("trait", "With fit: only on nodes with this trait, or with a leading ! without it", _TEXTS),
    Parameter("toleration", "With fit: also on nodes with this taint, as KEY or KEY=VALUE", _TEXTS),
    Parameter("project", "With fit: for this project, with its quota, slots and fences"),
    Parameter("protected", "With fit: protected ones, which need failover room too", {"type": "boolean"}),
    Parameter("lose", "What losing the nodes with this label strands, such as rack=b", _TEXTS),
    Parameter("loseEach", "The same for each value of this label, or with @name for each node"),
]
_OF_FACTS = [
    FLEET,
    Parameter("type", "Such as move.planned, or move for all of those", _TEXTS),
    Parameter("workload", "Only facts about this workload"),
    Parameter("node", "Only facts that name this node"),
    Parameter("pool", "Only facts that change this pool"),
    Parameter("since", "From this moment on", MOMENT),
    Parameter("until", "Up to this moment", MOMENT),
    Parameter("limit", f"Only the first so many; by default {_DEFAULT_FACTS:,}", integer(1, _MAX_FACTS)),
    Parameter("last", "Only the last so many. It excludes limit.", integer(0, _MAX_FACTS)),
    _NEXT,
]


@Route("listFleets", "/v1/fleets", list[str])
async def _fleets(fleets: ServedFleets, _: Query) -> Reply:
    """The names of the fleets that this api serves."""
    return reply(fleets.names)


@Route("getStatus", "/v1/status", Health, [FLEET], statuses={200: "Also for a fleet that is not healthy"})
async def _status(fleets: ServedFleets, query: Query) -> Reply:
    """Whether the fleet is healthy, and what it is doing."""
    name = fleets.choose(query.fleet)
    try:
        # This does not wait for the current state, since a mirror that is behind is to be reported.
        fleet = connected(fleets.served(name))
        return reply(await check_health(fleet, fleet.mirror.state))
    except OUTAGES as error:
        return reply(Health(name, healthy=False, problems=[describe(error)]))


def _list_route(plural: str) -> Route:
    listed, parameters = views.LISTS[plural], [*_OF_LIST, *(_FILTERS[name] for name in filters_of(plural))]
    reply_type = GenericAlias(list, listed.view_type)
    route = Route(f"list{plural.title()}", f"/v1/{plural}", reply_type, parameters, summary=listed.summary)
    return route(_list_workloads if plural == "workloads" else partial(_list, plural))


async def _list(plural: str, fleets: ServedFleets, query: Query) -> Reply:
    page, wanted = slice(*_page(query)), _list_filter(plural, query)
    async with _asked_state(fleets, query) as (state, headers):
        records, view = views.listing(state, plural)
        records = wanted.apply(state, records)
        parts = [encode(view(record)) async for record in fleets.pacer.over(records[page])]
    return reply(_array(parts), headers=headers | {_TOTAL.name: str(len(records))})


async def _list_workloads(fleets: ServedFleets, query: Query) -> Stream:
    """Workloads are too many to sort, skip or encode at once, which would hold up the other workers."""
    (offset, stop), wanted = _page(query), _list_filter("workloads", query)
    async with _asked_state(fleets, query) as (state, headers):
        records, view = views.shown_workloads(state), _workload_viewer(state)
    runs = [views.listed_workloads(wanted.apply(state, part)) async for part in fleets.pacer.slices(records)]
    chosen = islice(merge(*runs, key=views.BY_NAME), stop)
    async for _ in fleets.pacer.slices(islice(chosen, offset)):
        pass
    headers[_TOTAL.name] = str(sum(map(len, runs)))
    return Stream(array_in_chunks(map(view, chosen), fleets.pacer), media_type=JSON_TYPE, headers=headers)


@Route("explainWorkload", "/v1/explain", views.ExplanationView, [*_OF_STATE, _WORKLOAD])
async def _explain(fleets: ServedFleets, query: Query) -> Reply:
    """Why a workload is where it is, or why it is nowhere."""
    (workload,) = query.texts("workload")
    async with _asked_state(fleets, query) as (state, headers):
        if (view := views.explanation_view(state, workload)) is None:
            raise NotFoundException(f"there is no workload {workload!r:.520}")
        return reply(view, headers=headers)


@Route("exportFleet", "/v1/export", FleetFile, _OF_STATE)
async def _export(fleets: ServedFleets, query: Query) -> Stream:
    """The fleet as a fleet file."""
    async with _asked_state(fleets, query) as (state, headers):
        exported = fleet_export.exporter(state)
    chunks = file_in_chunks(await asyncio.to_thread(exported), fleets.pacer)
    return Stream(chunks, media_type=JSON_TYPE, headers=headers)


@Route("getCapacity", "/v1/capacity", Answer, _OF_CAPACITY)
async def _capacity(fleets: ServedFleets, query: Query) -> Reply:
    """How many more workloads fit, or what the loss of some nodes would strand.

    Give one of fit, lose and loseEach, or none for an overview. A caller may ask one question at a time.
    """
    fit, project, lose_each = map(query.text, ("fit", "project", "loseEach"))
    selector, trait, toleration, lose = map(query.texts, ("selector", "trait", "toleration", "lose"))
    words = Words(fit, selector, trait, toleration, project, query.flag("protected"), lose, lose_each)
    question, warnings = read_question(words, lambda name: name.replace("_each", "Each"))
    line, client = fleets.capacity_lines[fleets.choose(query.fleet)], query.request.client
    async with _asked_state(fleets, query) as (state, headers):
        tables = line.tables_of(state)
    found = await line.ask(client.host if client else "", tables, question)
    found.summary += warnings
    return reply(found, headers=headers)


@Route("listDeadLetters", "/v1/dead", list[views.DeadLetterView], [FLEET])
async def _dead_letters(fleets: ServedFleets, query: Query) -> Reply:
    """The events that were rejected, and why."""
    letters = await connected(fleets.served(query.fleet)).dead.listed()
    return reply(_array([encode(views.letter_view(letter)) async for letter in fleets.pacer.over(letters)]))


@Route("listEvents", "/v1/events", list[LoggedEvent], _OF_FACTS, BATCH_TYPE)
async def _events(fleets: ServedFleets, query: Query) -> Reply:
    """The facts of the log, oldest first.

    One request looks at 100,000 revisions at most.
    """
    found, following = await _facts(fleets.served(query.fleet), query, fleets.pacer)
    return Response(_array(found), media_type=BATCH_TYPE, headers={_NEXT.name: str(following)})


ROUTES = [
    _fleets,
    _status,
    *map(_list_route, views.LISTS),
    _explain,
    _export,
    _capacity,
    _dead_letters,
    _events,
]


@asynccontextmanager
async def _asked_state(fleets: ServedFleets, query: Query) -> AsyncIterator[tuple[State, dict[str, str]]]:
    """Yields the state that the request asks for, and the header that names its revision."""
    fleet, moment = fleets.served(query.fleet), query.moment("at")
    async with fleets.state(connected(fleet), await _revision(fleet, moment)) as state:
        yield state, {_REVISION.name: str(state.revision)}


def _list_filter(plural: str, query: Query) -> ListFilter:
    given = {name: query.texts(name) for name in filters_of(plural)}
    if (project := query.text("project")) is not None:
        given["project"] = [project]
    return read_filter(plural, given)


def _page(query: Query) -> tuple[int, int | None]:
    offset, limit = query.number("offset") or 0, query.number("limit")
    return offset, None if limit is None else offset + limit


def _workload_viewer(state: State) -> views.Viewer:
    """Shows workloads as of now, however the state goes on."""
    kept = State()
    kept.notes.update(state.notes)
    kept.change(Changes(reservations={**state.reservations}))
    return partial(views.workload_view, kept)


def _array(parts: list[bytes]) -> bytes:
    return b"[%b]" % b",".join(parts)


async def _revision(fleet: Fleet, moment: Moment | None) -> int | None:
    if moment is None:
        return None
    kept = await kept_revisions(fleet)
    if isinstance(moment, int) and moment >= kept.stop:
        raise BadValue(f"at: the log ends at revision {kept.stop - 1}")
    if not (through := await between(fleet, kept, None, moment)):
        raise BadValue(f"at: nothing is kept from before revision {kept.start}")
    return through[-1]


async def _facts(fleet: Fleet, query: Query, pacer: Pacer) -> tuple[list[bytes], int]:
    """Returns the chosen facts, and the revision from which to go on."""
    start, end = query.moment("since"), query.moment("until")
    check_order(start, end, "")
    last, limit = query.number("last"), query.number("limit")
    if last is not None and limit:
        raise BadValue("give either last or limit")
    types = named_types("type", query.texts("type"))
    choice = FactFilter(types, query.text("workload"), query.text("node"), query.text("pool"))
    found, size = list[bytes](), 0
    asked = await between(connected(fleet), await kept_revisions(fleet), start, end)
    if last is not None:
        newest = await latest(fleet, asked[-_MAX_SEARCHED:], lambda fact: choice.matches(fact.event), last)
        return [fact.event for fact in newest], asked.stop
    stop = min(asked.stop, asked.start + _MAX_SEARCHED)
    async with aclosing(live_facts(fleet, asked.start - 1, stop - 1)) as facts:
        async for fact in facts:
            if choice.matches(fact.event):
                found.append(fact.event)
                size += len(fact.event)
                if len(found) == (limit or _DEFAULT_FACTS) or size > _MAX_BYTES:
                    return found, fact.revision + 1
            await pacer.rest_if_due()
    return found, stop
