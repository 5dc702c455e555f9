"""Narrows a list of `get`, or of its route, by name, label, node, state or project."""

import re
from collections.abc import Callable, Collection, Iterable, Mapping, Sequence
from typing import Any, NamedTuple, get_args

from dunnage.engine.model.matching import meets
from dunnage.engine.model.shape import labels_of
from dunnage.engine.rules.slots import phase_of
from dunnage.engine.state import State
from dunnage.files.errors import BadValue, suggest
from dunnage.runtime.admin import views
from dunnage.runtime.base.tasks import now
from dunnage.runtime.metrics.tenancy import GangState
from dunnage_schemas.constraints import Requirement
from dunnage_schemas.records import NodeRecord

_WORD = r"[^\s,()=!]"
_TERM = re.compile(
    rf"\s*(?:!\s*(?P<absent>{_WORD}+)|(?P<key>{_WORD}+)"
    rf"(?:\s*(?P<sign>==?|!=)\s*(?P<value>[^,()=!]*?)|\s+(?P<set>in|notin)\s*\((?P<values>[^()]*)\))?)\s*(?:,|\Z)"
)
_MOST_SELECTOR_CHARACTERS = 4096
NODE_STATES = ("ready", "not-ready", "fenced", "faulty", "cordoned", "drained", "over-budget")


def read_selector(flag: str, text: str) -> tuple[Requirement, ...]:
    """Read a label selector as kubectl writes it, such as `app=web,tier!=db,zone in (a,b),!spot`."""
    if len(text) > _MOST_SELECTOR_CHARACTERS:
        raise BadValue(f"{flag}: it is longer than {_MOST_SELECTOR_CHARACTERS:,} characters")
    requirements, position, text = [], 0, text.strip()
    while position < len(text):
        if not (term := _TERM.match(text, position)):
            forms = "KEY=VALUE, KEY!=VALUE, KEY in (A,B), KEY notin (A,B), KEY or !KEY"
            raise BadValue(f"{flag}: {text[position:]!r:.60} is not {forms}")
        position = term.end()
        if term["absent"]:
            requirements.append(Requirement(key=term["absent"], operator="DoesNotExist"))
        elif term["sign"] or term["set"]:
            values = (term["value"],) if term["sign"] else tuple(map(str.strip, term["values"].split(",")))
            negated = term["sign"] == "!=" or term["set"] == "notin"
            requirements.append(
                Requirement(key=term["key"], operator="NotIn" if negated else "In", values=values)
            )
        else:
            requirements.append(Requirement(key=term["key"], operator="Exists"))
    return tuple(requirements)


def _node_states(state: State, node: NodeRecord) -> Iterable[str]:
    holds = (
        node.ready and not node.fault,
        not node.ready,
        node.fenced,
        node.fault,
        node.cordoned or node.drain,
        node.is_emptying,
        state.overloaded_resources(node),
    )
    return (word for word, is_so in zip(NODE_STATES, holds, strict=True) if is_so)


def _of_move(*keys: str) -> Callable[[State, Any], Iterable[str]]:
    return lambda _, move: map(views.move_view(move).get, keys)  # type: ignore[arg-type]


# For each filter, the lists that take it, and what a record of that list has for it.
_Reader = Callable[[State, Any], Any]
_READERS: dict[str, dict[str, _Reader]] = {
    "name": dict.fromkeys(views.LISTS, lambda _, record: [record.name])
    | {"quotas": lambda _, use: [use.quota.name], "moves": _of_move("id", "workload")},
    "selector": {
        "nodes": lambda _, node: labels_of(node),
        "workloads": lambda _, workload: workload.labels,
        "pools": lambda _, pool: pool.template.labels,
    },
    "node": {
        "workloads": lambda _, workload: [workload.node],
        "moves": _of_move("from", "to"),
        "reservations": lambda _, reservation: reservation.nodes,
        "notes": lambda _, note: [note.name] if note.about == "node" else [],
    },
    "state": {
        "nodes": _node_states,
        "workloads": lambda _, workload: [workload.state],
        "moves": _of_move("state"),
        "reservations": lambda _, reservation: [phase_of(reservation, now())],
        "gangs": lambda _, gang: [gang.state],
    },
    "project": {"workloads": lambda _, workload: [workload.project]},
}
STATES: Mapping[str, Sequence[str]] = {
    "nodes": NODE_STATES,
    "workloads": get_args(views.WorkloadState),
    "moves": get_args(views.MoveState),
    "reservations": get_args(views.ReservationState),
    "gangs": get_args(GangState),
}


def filters_of(plural: str) -> list[str]:
    return [name for name, readers in _READERS.items() if plural in readers]


class ListFilter(NamedTuple):
    """A record must have one of the values of each filter that is given, and meet the selector."""

    plural: str
    wanted: Mapping[str, Collection[str]]
    selector: tuple[Requirement, ...]

    def apply(self, state: State, records: Iterable[Any]) -> list[Any]:
        for name, values in self.wanted.items():
            read = _READERS[name][self.plural]
            records = [record for record in records if any(each in values for each in read(state, record))]
        if self.selector:
            read = _READERS["selector"][self.plural]
            records = [record for record in records if meets(self.selector, read(state, record))]
        return list(records)


def read_filter(plural: str, given: Mapping[str, Sequence[str]], prefix: str = "") -> ListFilter:
    """`given` has each filter's values. `prefix` turns a filter's name into the flag that an error names."""
    wanted = {name: set(values) for name, values in given.items() if values}
    for name in wanted:
        if plural not in _READERS[name]:
            raise BadValue(f"{prefix}{name} is for {', '.join(_READERS[name])}, not {plural}")
    if "state" in wanted:
        wanted["state"] = {word.strip().lower() for words in wanted["state"] for word in words.split(",")}
        for word in sorted(wanted["state"] - {*STATES[plural]}):
            hint = suggest(word, STATES[plural]) or f"; there are {', '.join(STATES[plural])}"
            raise BadValue(f"{prefix}state: {plural} have no state {word!r:.60}{hint}")
    selectors = (read_selector(f"{prefix}selector", text) for text in wanted.pop("selector", ()))
    return ListFilter(plural, wanted, tuple(term for selector in selectors for term in selector))
