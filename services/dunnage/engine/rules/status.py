"""Changes to the one record about a fleet as a whole, such as an operator's pause."""

from msgspec.structs import replace

from dunnage.engine.rules import Facts
from dunnage.engine.state import State
from dunnage_schemas.facts import (
    CURRENT,
    Changes,
    StatusChanged,
)
from dunnage_schemas.records import Status


def restate(state: State, status: Status, reason: str) -> Facts:
    if status != state.tables["status"].get(CURRENT):
        yield StatusChanged(reason=reason, changes=Changes(status={CURRENT: status}))


def pause(state: State, paused: bool) -> Facts:
    if state.status.paused != paused:
        reason = "an operator paused the fleet" if paused else "an operator resumed the fleet"
        yield from restate(state, replace(state.status, paused=paused), reason)
