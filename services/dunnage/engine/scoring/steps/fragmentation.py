"""Prefers the node where placing leaves the least room that the fleet's usual workloads cannot use.

A node's usable room is how much of a profile's lead resource such workloads can be expected to take there.
Each row's score is computed apart from the others', so it is the same whichever rows are asked for.
"""

from collections.abc import Hashable

import numpy as np

from dunnage.engine.model.shape import Shape
from dunnage.engine.scoring.columns import Columns
from dunnage.engine.scoring.node_rows import Rows, Scores
from dunnage.engine.scoring.steps import Weigher
from dunnage.engine.scoring.steps.filters import confined
from dunnage.engine.usage.devices import devices_needed
from dunnage.engine.usage.expected_fill import device_fill, filled
from dunnage.engine.usage.workload_profile import PARTS, Profile
from dunnage_schemas.quantities import WHOLE

# Starting on an empty node counts as stranding this much of a device, or of an average workload.
_OPENING = 0.1


class Fragmentation(Weigher, frozen=True):
    """From -0.5, where placing strands much room, to 0.5, where it takes room that was stranded."""

    name = "fragmentation"
    cached_by = "size"

    def context(self, nodes: Columns, shape: Shape) -> Hashable:
        return nodes.accounts.profiles.current()

    def scores(self, nodes: Columns, shape: Shape, rows: Rows) -> Scores | None:
        of_cpu, of_devices = nodes.accounts.profiles.current()
        if not (of_cpu or of_devices):
            return None
        # A node with a free device is judged for the users of that device, and any other for the rest.
        if of_cpu and not any(shape.charge.get(profile.lead) for profile in of_devices):
            stranded = _stranded_cpu(nodes, of_cpu, shape, rows)
        else:
            stranded = np.zeros(len(nodes.present[rows]))
        free = [(profile, nodes.resource(profile.lead).widest[rows].nonzero()[0]) for profile in of_devices]
        for _, places in free:
            stranded[places] = 0
        for profile, places in free:
            if len(places):
                numbers = nodes.numbers(rows)[places]
                stranded[places] += _stranded_devices(nodes, profile, shape, numbers)
        stranded[nodes.population[rows] == 0] += _OPENING
        scores: Scores = stranded / (-2 - 2 * np.abs(stranded))
        return scores


def _stranded_cpu(nodes: Columns, profile: Profile, shape: Shape, rows: Rows) -> Scores:
    room = _free(nodes, profile.lead, shape, rows)
    np.maximum(room, 0, out=room)
    return _stranded(nodes, profile, shape, rows, filled(profile.sizes, room) if profile.sizes else room)


def _stranded_devices(nodes: Columns, profile: Profile, shape: Shape, rows: Rows) -> Scores:
    fill, amount = device_fill(profile.sizes), shape.charge.get(profile.lead, 0)
    gaps = nodes.device_gaps[profile.lead][:, rows]
    room = np.empty((2, gaps.shape[1]))
    room[:] = fill.take(gaps).sum(0) + nodes.resource(profile.lead).unused[rows] * fill[WHOLE]
    if amount >= WHOLE:
        room[1] -= devices_needed(amount) * fill[WHOLE]
    elif amount:
        # The device that `devices.assign` gives it.
        tightest = np.where(gaps >= amount, gaps, WHOLE).min(0, initial=WHOLE)
        room[1] -= fill.take(tightest) - fill.take(tightest - amount)
    return _stranded(nodes, profile, shape, rows, np.maximum(room, 0, out=room) if amount else room)


def _free(nodes: Columns, resource: str, shape: Shape, rows: Rows) -> Scores:
    """What is free before placing and after, as two lines."""
    column = nodes.resource(resource)
    before = column.limit[rows] - column.reserved[rows]
    free = np.empty((2, len(before)))
    free[:] = before
    free[1] -= shape.charge.get(resource, 0)
    return free


def _stranded(nodes: Columns, profile: Profile, shape: Shape, rows: Rows, room: Scores) -> Scores:
    """The usable room that placing takes beyond the workload's own, given the lead's `room` as two lines.

    Filling the room needs an uncertain amount of each other resource. The expected shortfall is taken as
    Scarf's bound, the most that it can be for a mean and a variance, and the worst resource decides.
    """
    # Each is twice its value.
    shortfall: Scores | float = 0.0
    for resource, serves, variance in profile.needs:
        lack = room - _free(nodes, resource, shape, rows) * serves
        lack += np.sqrt(lack * lack + room * variance)
        shortfall = lack if isinstance(shortfall, float) else np.maximum(shortfall, lack)
    usable = np.maximum(room + room - shortfall, 0.0)
    taken = usable[0] - usable[1]
    if profile.constraints:
        taken *= nodes.derived(profile.constraints, lambda: _demand(nodes, profile))[rows]
    stranded: Scores = taken * (0.5 / profile.unit) - shape.charge.get(profile.lead, 0) / profile.unit
    return stranded


def _demand(nodes: Columns, profile: Profile) -> Scores:
    """The share of the demand that may use each row."""
    parts = np.full(len(nodes), PARTS)
    for constraint, under in profile.constraints:
        parts -= under * ~confined(nodes, constraint)
    demand: Scores = np.maximum(parts, 0) / PARTS
    return demand
