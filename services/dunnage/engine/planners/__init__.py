"""The deciders. Each takes a state and the time, leaves the state as it was, and returns a plan."""

from dataclasses import dataclass, field
from datetime import datetime
from zlib import crc32

from dunnage.engine.rules.judge import attempt
from dunnage.engine.state import State
from dunnage_schemas.proposals import Action


@dataclass(frozen=True, slots=True)
class Share:
    """One replica's part of work that `count` of them share."""

    index: int = 0
    count: int = 1

    def owns(self, name: str) -> bool:
        return self.count == 1 or crc32(name.encode()) % self.count == self.index


ALONE = Share()
# What stands in the way, by the kind and name of what it concerns.
Obstacles = dict[tuple[str, str], str]


@dataclass(slots=True)
class Plan:
    # In an order in which the ledger can accept them all.
    actions: list[Action] = field(default_factory=list)
    obstacles: Obstacles = field(default_factory=dict)

    def attempt(self, state: State, action: Action, now: datetime) -> bool:
        """Add an action if the ledger would accept it, and apply it to `state`, which is in a speculation."""
        accepted = attempt(state, action, now)
        if accepted:
            self.actions.append(action)
        return accepted
