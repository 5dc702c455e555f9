"""The planners. Each takes a state and the time, leaves the state as it was, and returns a plan.

This package may import every other part of the engine.
"""

from dataclasses import dataclass, field
from datetime import datetime
from zlib import crc32

from dunnage.engine.rules.judge import attempt
from dunnage.engine.state import State
from dunnage_schemas.proposals import Action


@dataclass(frozen=True, slots=True)
class Share:
    """The part of the work that falls to one of `count` replicas."""

    index: int = 0
    count: int = 1

    def owns(self, name: str) -> bool:
        return self.count == 1 or crc32(name.encode()) % self.count == self.index


ALONE = Share()
# Why a planner cannot act, keyed by the kind and name of the object concerned.
Obstacles = dict[tuple[str, str], str]


@dataclass(slots=True)
class Plan:
    # They are in an order in which the ledger can accept them all.
    actions: list[Action] = field(default_factory=list)
    obstacles: Obstacles = field(default_factory=dict)

    def attempt(self, state: State, action: Action, now: datetime) -> bool:
        """Add an action if the ledger would accept it, and apply it to `state`, which is in a speculation."""
        accepted = attempt(state, action, now)
        if accepted:
            self.actions.append(action)
        return accepted
