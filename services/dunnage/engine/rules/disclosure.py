"""The reasons that a workload's owner may read. They name nothing of another project.

A platform shows a waiting workload's `reason`, and why a workload is moved, on the tenant's own objects.
The reasons in explanations, reservations, moves and facts are for operators, and have all the names.
"""

from dunnage.engine.rules.mobility import EMPTYING, URGENT
from dunnage_schemas.records import Move
from dunnage_schemas.reservations import Reservation

_AWAITED = {
    "eviction": "it waits for other workloads there to end",
    "move": "it waits for other workloads to move aside",
    "queue": "it has waited long, and gets that room as it becomes free",
    "nomination": "another scheduler has nominated it there",
}
# The reasons for these causes speak only of the workload and its node. A plug-in's may speak of anything.
_OWN_CAUSES = URGENT | EMPTYING | {"watermark", "steal", "balance", "spread", "preference", "always-migrate"}


def why_waiting(room: Reservation) -> str:
    assert room.freeing is not None
    return f"room on {room.node} is kept for it: {_AWAITED[room.freeing.cause]}"


def why_moved(move: Move) -> str:
    if move.cause == "make-room":
        return "another workload needs its room"
    return move.reason if move.cause in _OWN_CAUSES else f"the detector {move.cause} chose it"
