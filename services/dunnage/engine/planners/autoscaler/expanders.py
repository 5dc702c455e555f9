"""Chooses among the pools that could grow."""

from collections import Counter
from collections.abc import Callable, Sequence
from dataclasses import dataclass

from dunnage.engine.model.amounts import charge, limits
from dunnage_schemas.model import Template
from dunnage_schemas.policy import Expander
from dunnage_schemas.records import PoolRecord
from dunnage_schemas.reservations import Occupant


@dataclass(frozen=True, slots=True)
class Option:
    """One way to grow: this many new nodes of the pool would take the `helped` workloads."""

    pool: PoolRecord
    template: Template
    nodes: int
    helped: list[Occupant]


def _total(workloads: Sequence[Occupant]) -> dict[str, int]:
    total = Counter[str]()
    for workload in workloads:
        total.update(charge(workload))
    return total


def _waste(option: Option) -> float:
    """The mean share of the new nodes' resources that would lie idle."""
    used = _total(option.helped)
    offered = limits(option.template)
    idle = [1 - used.get(name, 0) / (limit * option.nodes) for name, limit in offered.items() if limit]
    return sum(idle) / max(len(idle), 1)


def _price(option: Option, demand: dict[str, int]) -> float:
    """The cost for each part of the demand that is met."""
    met = sum(amount / demand[name] for name, amount in _total(option.helped).items() if amount)
    return (option.pool.cost or 0) * option.nodes / (met or 1)


def choose(options: list[Option], expanders: Sequence[Expander], waiting: Sequence[Occupant]) -> Option:
    """Each expander keeps the options that it likes best. Price has a say only if all of them have a cost."""
    demand = _total(waiting)
    measures: dict[Expander, Callable[[Option], float]] = {
        "priority": lambda option: -option.pool.priority,
        "price": lambda option: _price(option, demand),
        "least-waste": _waste,
        "most-workloads": lambda option: -len(option.helped),
        "most-pods": lambda option: -len(option.helped),
    }
    for expander in expanders:
        if expander != "price" or all(option.pool.cost is not None for option in options):
            scores = [round(measures[expander](option), 9) for option in options]
            options = [option for option, score in zip(options, scores, strict=True) if score == min(scores)]
    return min(options, key=lambda option: (option.nodes, option.pool.name))
