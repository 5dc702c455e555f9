"""The limits on a fleet as a whole, for what costs far more to hold than to report.

Only growth beyond a limit is refused, so what was stored before the limit existed can still be reported.
"""

from collections.abc import Iterator

from msgspec.structs import asdict

from dunnage.engine.model.amounts import resource_names
from dunnage.engine.model.policies import in_force, stored_as
from dunnage.engine.rules import Invalid
from dunnage.engine.scoring.steps.catalog import policy_faults
from dunnage.engine.state import State
from dunnage.engine.usage.devices import devices_needed
from dunnage_schemas import limits
from dunnage_schemas.base import Schema
from dunnage_schemas.facts import CURRENT
from dunnage_schemas.fleetfile import FleetFile
from dunnage_schemas.inbound import PoolSurvey, SyncStart, encode_event
from dunnage_schemas.model import Node, Pool, Template, Workload
from dunnage_schemas.policy import Policy, PolicyExtension
from dunnage_schemas.records import NodeRecord, PoolRecord

_HELD = "devices in use, counted once for each workload"
_STORED = {"nodes": NodeRecord, "pools": PoolRecord}


def check(state: State, data: Schema) -> None:
    """Raises `Invalid` if an event would take the fleet beyond a limit."""
    match data:
        case Workload():
            if data.node and (data.devices or state.devices_offered):
                _check_held(state, data)
        case Node():
            old = state.nodes.get(data.name)
            _check_names(state, old, data)
            more = sum(data.devices.values()) - (sum(old.devices.values()) if old else 0)
            _within("devices", state.devices_offered, more, limits.MAX_FLEET_DEVICES)
        case Pool():
            pool = state.pools.get(data.name)
            _within("pools", len(state.pools), pool is None, limits.MAX_POOLS)
            _check_names(state, pool.template if pool else None, data.template)
        case PoolSurvey(settings=Pool() as settings):
            check(state, settings)
        case SyncStart():
            syncs = state.status.syncs
            _within("open syncs", len(syncs), data.id not in syncs, limits.MAX_SYNCS)
        case Policy() | PolicyExtension():
            (key, part), stored = stored_as(data), state.tables["policy"]
            is_new = key not in (CURRENT, *stored) and part != Policy()
            _within("sources of policy", len(stored.keys() - {CURRENT}), is_new, limits.MAX_SOURCES)
            _check_policy(state, key, part)


def given_policy_faults(policy: Policy) -> Iterator[tuple[str, str]]:
    """The path and cause of all that is wrong with a policy from a file, its size included."""
    yield from policy_faults(policy)
    if found := limits.excess(policy, encode_event(policy)):
        yield found[0].removeprefix("."), found[1]


def faults(fleet: FleetFile) -> Iterator[tuple[str, str]]:
    """The path and cause of the first object that takes a fleet file beyond a limit by itself."""
    state = State()
    for key in ("nodes", "pools"):
        for number, report in enumerate(getattr(fleet, key)):
            try:
                check(state, report)
            except Invalid as error:
                yield f"{key}[{number}]", str(error)
                return
            state.put(key, report.name, _STORED[key](**asdict(report)))
    held = 0
    for number, workload in enumerate(fleet.workloads):
        held += _devices_wanted(state, workload)
        if held > limits.MAX_HELD_DEVICES:
            yield f"workloads[{number}]", _beyond(_HELD, held, limits.MAX_HELD_DEVICES)
            return


def _check_names(state: State, old: Template | None, new: Template) -> None:
    known, names = state.resource_names, resource_names(new)
    if added := sum(name not in known for name in names):
        dropped = sum(known[name] == 1 and name not in names for name in resource_names(old)) if old else 0
        _within("resource names", len(known), added - dropped, limits.MAX_FLEET_RESOURCES)


def _check_held(state: State, report: Workload) -> None:
    if wanted := _devices_wanted(state, report):
        old = state.workloads.get(report.name)
        more = wanted - (sum(map(len, old.devices.values())) if old else 0)
        _within(_HELD, state.devices_held, more, limits.MAX_HELD_DEVICES)


def _devices_wanted(state: State, report: Workload) -> int:
    """How many devices a running workload will be recorded on, which overload does not limit."""
    node = state.nodes.get(report.node or "")
    offered = node.devices.items() if node else ()
    needed = sum(min(count, devices_needed(report.requests.get(name, 0))) for name, count in offered)
    return max(needed, sum(map(len, report.devices.values())))


def _check_policy(state: State, key: str, part: Policy) -> None:
    before = limits.policy_sizes(state.policy)
    after = limits.policy_sizes(in_force({**state.tables["policy"], key: part}))
    for (_, noun, had, limit), (_, _, has, _) in zip(before, after, strict=True):
        _within(noun, had, has - had, limit)


def _within(noun: str, count: int, more: int, limit: int) -> None:
    if more > 0 and count + more > limit:
        raise Invalid(_beyond(noun, count + more, limit))


def _beyond(noun: str, count: int, limit: int) -> str:
    return f"the fleet would have {count:,} {noun}, and the limit is {limit:,}"
