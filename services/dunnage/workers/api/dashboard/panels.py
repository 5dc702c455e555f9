"""The data of the dashboard's lists. Each is cut to one page, however large the fleet is."""

from heapq import merge, nlargest, nsmallest
from itertools import islice

from dunnage.engine.model.amounts import limits, planned_in
from dunnage.engine.rules import failover
from dunnage.engine.state import State
from dunnage.runtime.admin import views
from dunnage.runtime.admin.views import View
from dunnage.runtime.base.tasks import now
from dunnage.runtime.metrics import tenancy
from dunnage.runtime.metrics.health import activity_of
from dunnage.workers.api.dashboard.heatmap import Amount, main_first
from dunnage.workers.api.pacing import Pacer
from dunnage.workers.api.query import Query
from dunnage_schemas.records import NodeRecord, WorkloadRecord

PAGE = 25
PAGED = "waiting", "notes", "quotas", "gangs", "reservations", "cover", "detail"
MAX_POOLS = 50


async def panels(state: State, query: Query, pacer: Pacer) -> View:
    workload, (pools, pool_view) = query.text("workload"), views.listing(state, "pools")
    newest_moves = nlargest(PAGE, state.moves.values(), key=lambda move: planned_in(move.id))
    text, detail_page = (query.text("find") or "").strip().casefold(), query.number("detail") or 0
    # All but the search is read without awaiting, and so at one revision.
    shown = {
        "revision": state.revision,
        "readAt": now().timestamp(),
        "activity": activity_of(state),
        "waiting": _waiting(state, query.number("waiting") or 0),
        "notes": _notes(state, query.number("notes") or 0),
        "quotas": _quotas(state, query.number("quotas") or 0),
        "gangs": _gangs(state, query.number("gangs") or 0),
        "reservations": _reservations(state, query.number("reservations") or 0),
        "cover": _cover(state, query.number("cover") or 0),
        "moves": list(map(views.move_view, newest_moves)),
        "pools": {"total": len(pools), "rows": list(map(pool_view, pools[:MAX_POOLS]))},
        "node": _node(state, query.text("node") or "", detail_page),
        "workload": _workload(state, workload) if workload else None,
    }
    return shown | {"found": await _found(state, text, detail_page, pacer)}


def _span(page: int, total: int) -> tuple[int, int]:
    """A page that is no longer there stands for the last one."""
    start = min(page, max(total - 1, 0) // PAGE) * PAGE
    return start, start + PAGE


def _page(rows: list[View], start: int, total: int) -> View:
    return {"rows": rows, "page": start // PAGE, "start": start, "total": total}


def _brief(workload: WorkloadRecord) -> View:
    requests = str(workload.requests)
    return {"name": workload.name, "state": workload.state, "node": workload.node, "requests": requests}


def _waiting(state: State, page: int) -> View:
    queues = (state.backlog.pending, state.backlog.foreign, *state.backlog.unschedulable.values())
    start, stop = _span(page, total := sum(map(len, queues)))
    workloads = (state.workloads[key.name] for key in islice(merge(*queues), start, stop))
    rows = [_brief(workload) | {"reason": views.waiting_reason(state, workload)} for workload in workloads]
    return _page(rows, start, total)


def _notes(state: State, page: int) -> View:
    """Proposed actions are listed before obstacles."""
    start, stop = _span(page, len(state.notes))
    keys = nsmallest(stop, ((note.proposed is None, key) for key, note in state.notes.items()))[start:]
    return _page([views.note_view(state.notes[key]) for _, key in keys], start, len(state.notes))


def _quotas(state: State, page: int) -> View:
    start, stop = _span(page, len(state.quotas))
    uses = tenancy.quota_uses(state, sorted(state.quotas)[start:stop])
    return _page(list(map(views.quota_view, uses)), start, len(state.quotas))


def _gangs(state: State, page: int) -> View:
    """Those that run are listed last. Each row names a member, whose explanation tells more."""
    gangs = sorted(tenancy.gang_statuses(state), key=lambda gang: gang.state == "running")
    start, stop = _span(page, len(gangs))
    rows = [
        views.gang_view(state, gang) | {"member": (gang.first_waiting or gang.members[0]).name}
        for gang in gangs[start:stop]
    ]
    return _page(rows, start, len(gangs))


def _reservations(state: State, page: int) -> View:
    """Those that lack slots are listed first."""
    records = sorted(state.capacity_reservations.values(), key=lambda each: (not each.reason, each.name))
    start, stop = _span(page, len(records))
    rows = [
        views.reservation_view(state, each) | {"size": str(each.requests)} for each in records[start:stop]
    ]
    return _page(rows, start, len(records))


def _cover(state: State, page: int) -> View:
    """The domains that have lost their cover, each with one workload that could not restart."""
    domains = list(failover.uncovered(state).items())
    start, stop = _span(page, len(domains))
    rows = [
        {"domain": failover.describe(domain), "workloads": len(names), "first": names[0]}
        for domain, names in domains[start:stop]
    ]
    return _page(rows, start, len(domains)) | {"keys": [each.topology_key for each in state.policy.failover]}


def _node(state: State, name: str, page: int) -> View | None:
    if (node := state.nodes.get(name)) is None:
        return None
    account, offered = state.accounts.of(name), limits(node)
    takers = {state.reservations[key].name for key in account.reservations} & state.workloads.keys()
    names, reserved = account.names | takers, tenancy.reserved_on(state, name)
    start, stop = _span(page, len(names))
    residents = [_brief(state.workloads[resident]) for resident in nsmallest(stop, names)[start:]]
    return views.node_view(state, node) | {
        "amounts": [Amount.of(key, reserved.get(key, 0), offered[key]) for key in main_first(offered)],
        "residents": _page(residents, start, len(names)),
    }


def _workload(state: State, name: str) -> View | None:
    view, record = views.explanation_view(state, name), state.workloads.get(name)
    return view and view | {
        "reason": views.headline(view),
        "requests": str(record.requests) if record else "",
    }


async def _found(state: State, text: str, page: int, pacer: Pacer) -> View:
    """Returns the nodes and workloads whose names contain a text, best match first, or else the newest."""

    def order(record: NodeRecord | WorkloadRecord) -> tuple[object, ...]:
        if isinstance(record, WorkloadRecord) and not text:
            return (-record.arrival,)
        # Shorter names come first, so an exact match leads and web-2 stands before web-10.
        return not record.name.casefold().startswith(text), len(record.name), record.name

    records: list[NodeRecord | WorkloadRecord] = [
        *(state.nodes.values() if text else ()),
        *state.workloads.values(),
    ]
    runs, total = [], 0
    async for chunk in pacer.slices(records):
        part = [record for record in chunk if text in record.name.casefold()] if text else chunk
        runs.append(nsmallest((page + 1) * PAGE, part, key=order))
        total += len(part)
    start, stop = _span(page, total)
    best = islice(merge(*runs, key=order), stop)
    async for _ in pacer.slices(islice(best, start)):
        pass
    rows = [_brief(each) if isinstance(each, WorkloadRecord) else {"name": each.name} for each in best]
    return _page(rows, start, total)
