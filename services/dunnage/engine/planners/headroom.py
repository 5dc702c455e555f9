"""The policy's headroom as reservations to try, so that a slot counts only if it really fits on a node."""

import numpy as np

from dunnage.engine.model.amounts import largest
from dunnage.engine.model.shape import shape_of
from dunnage.engine.planners.feasibility import free
from dunnage.engine.rules.reservations import slot_of
from dunnage.engine.state import State
from dunnage_schemas.reservations import Reservation


def slots(state: State) -> list[Reservation]:
    """The headroom's slots, each named for its entry in the policy. The largest come first."""
    entries = sorted(
        enumerate(state.policy.headroom), key=lambda entry: list(entry[1].requests.items()), reverse=True
    )
    return [
        slot_of(headroom, f"{entry}/{number}")
        for entry, headroom in entries
        for number in range(headroom.count)
    ]


def slots_without_room(state: State) -> int | None:
    """How many slots would find no node, where a count shows that without placing them."""
    entries = [entry for entry in state.policy.headroom if entry.count]
    if not entries:
        return 0
    if state.pipeline.has_plugins:
        return None
    nodes, total = state.columns, sum(entry.count for entry in entries)
    # Whichever slot is placed on a node, that node loses at most one place of this size.
    most = largest(*(entry.requests for entry in entries))
    size = {name: amount for name, amount in most.items() if amount}
    divisible = nodes.device_resources.isdisjoint(size)
    places = np.full(len(nodes), total if divisible else 1)
    for name, amount in size.items():
        places = np.minimum(places, np.maximum(free(nodes, name) // amount, 1))
    room = min(int(places[state.pipeline.fitting(shape_of(slot_of(entry, "")))].sum()) for entry in entries)
    if room >= total or (divisible and len(entries) == 1):
        return max(total - room, 0)
    return None
