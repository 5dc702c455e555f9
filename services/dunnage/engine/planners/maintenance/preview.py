"""Says what a drain would do if every move succeeded, and which workloads would stay."""

from datetime import datetime
from typing import NamedTuple

from dunnage.engine.planners.maintenance.emptying import SimulatedDrains
from dunnage.engine.rules import judge, node_controls
from dunnage.engine.state import State
from dunnage_schemas.inbound import DrainRequest
from dunnage_schemas.records import Move


class Preview(NamedTuple):
    moves: list[Move]
    # Why each workload that would stay cannot leave.
    staying: dict[str, str]


def preview_drain(state: State, request: DrainRequest, now: datetime) -> Preview:
    """Raises `Refused` if the ledger would refuse the request. The state is left as it was."""
    with state.speculation():
        judge.settle(state, node_controls.drain(state, request, now))
        return Preview(*SimulatedDrains(state, now).as_far_as_possible((request.node, *request.also)))
