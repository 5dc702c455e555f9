"""Tells who would have to restart if the nodes with some label were lost, and who would then fit nowhere."""

from collections import defaultdict
from collections.abc import Callable, Collection, Iterator, Sequence

from msgspec import Struct

from dunnage.engine.model.amounts import total_charge
from dunnage.engine.model.shape import topology_of
from dunnage.engine.model.wording import counted
from dunnage.engine.planners.capacity.wording import amounts_text
from dunnage.engine.planners.restarts import who_is_stranded
from dunnage.engine.planners.restarts.survey import Survey
from dunnage.engine.rules import Invalid
from dunnage.engine.state import State
from dunnage_schemas.constraints import NAME_KEY
from dunnage_schemas.quantities import MAX_AMOUNT, Resources

# Is told how many steps of some work are done, and how many there are.
Tick = Callable[[int, int], None]
# An answer gives the reasons for this many stranded workloads in all, and for this many of one domain.
_MOST_EXPLAINED, _MOST_IN_A_DOMAIN = 100, 5
_MOST_LISTED = 8


class Losses(Struct, rename="camel"):
    displaced: list[str]
    stranded: list[str]
    nodes: int
    # What the stranded are charged together, and why the first of them fit nowhere.
    stranded_requests: Resources
    reasons: dict[str, str]


class Lost(Losses):
    """Who must restart if some nodes are lost, and who then fits nowhere."""

    summary: list[str]


class LostDomain(Losses):
    value: str


class EachLoss(Struct):
    """The same for the loss of each domain of a label by itself."""

    domains: list[LostDomain]
    # How many nodes lack the label.
    unlabelled: int
    summary: list[str]


def _domains(state: State, key: str) -> dict[str, list[str]]:
    domains = defaultdict[str, list[str]](list)
    for node in state.nodes.values():
        if (value := topology_of(node).get(key)) is not None:
            domains[value].append(node.name)
    if not domains:
        keys = {key for node in state.nodes.values() for key in node.labels}
        known = f"there are: {_listed({*keys, NAME_KEY})}" if state.nodes else "the fleet has no nodes"
        raise Invalid(f"no node has the label {key!r:.80}; {known}")
    return domains


def _listed(names: Collection[str]) -> str:
    return ", ".join(sorted(names)[:_MOST_LISTED]) + (" and more" if len(names) > _MOST_LISTED else "")


def _losses(
    survey: Survey, lost: Collection[str], explained: int
) -> tuple[list[str], list[str], int, Resources, dict[str, str]]:
    displaced, stranded, reasons = who_is_stranded(survey, lost, explained)
    total = total_charge(map(survey.state.workloads.__getitem__, stranded))
    requests = Resources({name: min(amount, MAX_AMOUNT) for name, amount in total.items()})
    return displaced, stranded, len(lost), requests, reasons


def lose(state: State, labels: Sequence[tuple[str, str]], tick: Tick) -> Lost:
    lost, notes = set[str](), list[str]()
    for key in dict(labels):
        domains = _domains(state, key)
        for value in (value for its_key, value in labels if its_key == key):
            if value not in domains:
                raise Invalid(
                    f"no node has the label {f'{key}={value}'!r:.160}; there are: {_listed(domains)}"
                )
            lost.update(domains[value])
        notes += _about_unlabelled(state, key, domains)
    found = Lost(*_losses(Survey(state, lambda: tick(0, 1)), lost, _MOST_EXPLAINED), [])
    which = " and ".join(f"{key}={value}" for key, value in dict.fromkeys(labels))
    found.summary += [
        f"Losing {which} ({counted(len(lost), 'node')}) displaces "
        f"{counted(len(found.displaced), 'workload')}, and strands {_how_much(state, found)}.",
        *notes,
        *_caveats(state, found.displaced, lost),
    ]
    return found


def lose_each(state: State, key: str, tick: Tick) -> EachLoss:
    domains, found, explained = _domains(state, key), list[LostDomain](), 0
    survey = Survey(state, lambda: tick(len(found), len(domains)))
    for value in sorted(domains):
        most = min(_MOST_IN_A_DOMAIN, _MOST_EXPLAINED - explained)
        found.append(LostDomain(*_losses(survey, domains[value], most), value))
        explained += len(found[-1].reasons)
    among = counted(len(found), "node") if key == NAME_KEY else f"{counted(len(found), 'domain')} of {key}"
    if stranding := sum(bool(domain.stranded) for domain in found):
        worst = max(found, key=lambda domain: len(domain.stranded))
        summary = [
            f"Of {among}, the loss of {stranding:,} would strand workloads.",
            f"The worst is {worst.value}, which strands {_how_much(state, worst)}.",
        ]
    else:
        most = max(len(domain.displaced) for domain in found)
        summary = [f"Any one of {among} can be lost. That displaces up to {counted(most, 'workload')}."]
    displaced = [name for domain in found for name in domain.displaced]
    summary += [*_about_unlabelled(state, key, domains), *_caveats(state, displaced, ())]
    return EachLoss(found, len(state.nodes) - sum(domain.nodes for domain in found), summary)


def _how_much(state: State, losses: Losses) -> str:
    if not losses.stranded:
        return "none"
    amounts = f" ({amounts_text(losses.stranded_requests)})" if losses.stranded_requests else ""
    return f"{len(losses.stranded):,}{amounts}"


def _about_unlabelled(state: State, key: str, domains: dict[str, list[str]]) -> Iterator[str]:
    if names := state.nodes.keys() - {name for members in domains.values() for name in members}:
        yield f"No loss is tried of {counted(len(names), 'node')} without the label {key}: {_listed(names)}."


def _caveats(state: State, displaced: Sequence[str], lost: Collection[str]) -> Iterator[str]:
    if kept := [name for name in displaced if state.workloads[name].no_restart]:
        yield (
            f"Dunnage would not restart {counted(len(kept), 'displaced workload')} by itself, such as "
            f"{kept[0]}: {state.workloads[kept[0]].no_restart}."
        )
    down = (name for name, node in state.nodes.items() if not node.ready and name not in lost)
    if there := sum(len(state.accounts.of(name).residents) for name in down):
        yield f"No room is counted for {counted(there, 'workload')} on other nodes that are down already."
