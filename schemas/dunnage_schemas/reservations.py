"""Reserved room: a part of a node that is charged although no workload is there yet."""

from datetime import datetime
from typing import ClassVar, Literal

from dunnage_schemas.base import Schema
from dunnage_schemas.model import Workload
from dunnage_schemas.proposals import Place, PlanMove
from dunnage_schemas.quantities import Resources
from dunnage_schemas.records import Party, Standby, WorkloadRecord

Purpose = Literal[
    # A move's destination. The workload or its successor takes it, and it ends with the move.
    "move",
    # Room beside the leader of an affinity group, for a member whose own move is yet to be planned.
    "companion",
    # The node that another scheduler was advised to take for a new or waiting workload.
    "hold",
    # The same for a workload that has a node already, and that the other scheduler moves or resizes.
    "second-hold",
    # Room for one action of an atomic plan, from the plan's commit until that action is logged.
    "plan",
    # Room on a node that is being bought. It has no `node`, and is charged nowhere, until one is usable.
    "purchase",
    # Room that is being freed for a waiting workload. Until it is free, its node is charged for both.
    "freed",
    # The rest is room that is wanted. Planners try these in speculations, and none is stored.
    # One slot of the policy's headroom.
    "headroom",
    # One slot that a capacity reservation lacks.
    "slot",
    # Room to restart in that a protected workload lacks.
    "failover",
]


class Origin(Schema, frozen=True, kw_only=True):
    """Where a workload was, and what it requested, when a second hold was taken for it."""

    node: str | None
    requests: Resources


class Freeing(Schema, frozen=True, kw_only=True):
    """How reserved room comes to be free. A `nomination` is another scheduler's."""

    cause: Literal["eviction", "move", "queue", "nomination"]
    reason: str
    # The victims whose eviction is yet to be logged. Only the last reservation of a gang has them.
    victims: tuple[str, ...] = ()
    movers: tuple[str, ...] = ()
    # Work that will have ended by this time may use the room meanwhile.
    expected_at: datetime | None = None


class Reservation(Workload, frozen=True, kw_only=True):
    """Room on `node` for the workload `name`, which is called its taker.

    It has the fields of its taker, so it is charged, and counts for affinity, spread and ports, as the taker
    would. A move's reservation outlives a taker that is removed before its successor has come.
    """

    purpose: Purpose
    # When a hold lapses, or room that is being freed, or room that was bought and has come.
    until: datetime | None = None
    # Only a second hold has this.
    origin: Origin | None = None
    # What a plan's reservation is for, the place of that action in the plan, and how many follow it.
    action: Place | PlanMove | None = None
    order: int = 0
    followers: int = 0
    # Only room that is being freed has this.
    freeing: Freeing | None = None
    # Only a purchase has this.
    party: Party | None = None
    # These are as in a workload's record, and pass to the taker.
    slot: str | None = None
    standby: tuple[Standby, ...] = ()

    # The engine reads these of a workload's record. A reservation is like one that has yet to start.
    state: ClassVar[str] = "pending"
    held: ClassVar[None] = None
    failed_on: ClassVar[tuple[str, ...]] = ()

    @property
    def is_for_queue(self) -> bool:
        """Whether the queue keeps it, so that nothing is done to free it."""
        return self.freeing is not None and self.freeing.cause == "queue"

    @property
    def key(self) -> str:
        return reservation_key(self.purpose, self.name)


def reservation_key(purpose: Purpose, taker: str) -> str:
    """A workload has at most one reservation for each purpose."""
    return f"{purpose}/{taker}"


# Whatever can be charged to a node.
Occupant = WorkloadRecord | Reservation
