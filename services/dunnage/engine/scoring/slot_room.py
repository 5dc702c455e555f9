"""The unused slots of capacity reservations that a workload may take. It takes those of one reservation."""

from typing import NamedTuple

import numpy as np

from dunnage.engine.model.shape import Shape
from dunnage.engine.scoring.columns import Columns
from dunnage.engine.scoring.node_rows import Ints, Rows, Scores
from dunnage.engine.usage.slots import fits_slot


class Choice(NamedTuple):
    """For each row, the reservation whose unused slots hold the most of a workload."""

    # The place of the reservation in `usable`, and how much of the workload it holds, from 0 to 1.
    places: Ints
    shares: Scores
    room: dict[str, Ints]


def usable(nodes: Columns, shape: Shape) -> tuple[str, ...]:
    """The reservations in whose slots a shape fits, with the smallest slots first."""
    sizes = nodes.accounts.slots.sizes.get(shape.tags.project or "")
    if not sizes:
        return ()
    names = (name for name in sizes if shape.slot in (None, name) and fits_slot(shape.charge, sizes[name]))
    return tuple(sorted(names, key=lambda name: (list(sizes[name].values()), name)))


def choose(nodes: Columns, shape: Shape, rows: Rows) -> Choice | None:
    slots, best = nodes.accounts.slots, None
    for place, name in enumerate(usable(nodes, shape)):
        if not (unused := slots.unused.get(name)):
            continue
        size = slots.sizes[shape.tags.project or ""][name]
        room = {
            resource: nodes.amounts(("unused", name), unused, resource, rows)
            for resource, amount in shape.charge.items()
            if amount and size.get(resource)
        }
        shares = np.mean([np.minimum(left / shape.charge[each], 1) for each, left in room.items()], axis=0)
        if best is None:
            best = Choice(np.full(len(shares), place), shares, room)
            continue
        better = shares > best.shares
        merged = {
            each: np.where(better, room.get(each, 0), best.room.get(each, 0)) for each in room | best.room
        }
        best = Choice(np.where(better, place, best.places), np.maximum(shares, best.shares), merged)
    return best


def slot_room(nodes: Columns, shape: Shape, rows: Rows) -> dict[str, Ints]:
    """How much of each resource a shape may take of each row's unused slots."""
    choice = choose(nodes, shape, rows)
    return choice.room if choice else {}


def slot_on(nodes: Columns, shape: Shape, node: str) -> str | None:
    """The reservation whose slots a shape would take on a node, if any."""
    choice = choose(nodes, shape, np.array([nodes.row_of[node]])) if node in nodes.row_of else None
    return usable(nodes, shape)[choice.places[0]] if choice and choice.shares[0] else None
