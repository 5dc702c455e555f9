"""Gives restarts their nodes in one pass over a given order. Those that are bound go together."""

from collections.abc import Collection, Sequence

import numpy as np

from dunnage.engine.planners.restarts.displaced import Bond, Restart
from dunnage.engine.planners.restarts.trial import Layout, Trial
from dunnage.engine.scoring.node_rows import Mask

# Workloads that belong in one domain try at most this many.
_MOST_DOMAINS = 16


def is_broken(bond: Bond, layout: Layout) -> bool:
    """Whether too few members have nodes. A protected one restarts even so, as it was promised."""
    placed = [member for member in bond.members if member in layout]
    return len(placed) < bond.need and not all(member.rank[0] for member in placed)


def fill(trial: Trial, order: Sequence[Restart], bonds: Sequence[Bond], *, kept_first: bool) -> None:
    """Start again, and place all that fit. With `kept_first`, the protected first take their kept room."""
    bond_of = {member: bond for bond in reversed(bonds) for member in bond.members}
    left_out = set[Restart]()
    while True:
        trial.take_back()
        queue = [restart for restart in order if restart not in left_out]
        if kept_first:
            _take_kept_room(trial, [restart for restart in queue if restart.kept and restart.rank[0]])
        _in_turns(trial, queue, bond_of)
        if not (broken := [bond for bond in bonds if is_broken(bond, trial.layout)]):
            return
        left_out.update(member for member in broken[-1].members if not member.rank[0])


def _take_kept_room(trial: Trial, queue: list[Restart]) -> None:
    while queue:
        before = len(trial.layout)
        for restart in queue:
            if (position := _kept_for(trial, restart)) is not None:
                trial.place(restart, position)
        queue = _to_try_again(trial, queue, before)


def _kept_for(trial: Trial, restart: Restart) -> int | None:
    return next((each for each in trial.positions_of(restart.kept) if trial.fits(restart, each)), None)


def _to_try_again(trial: Trial, queue: Sequence[Restart], before: int) -> list[Restart]:
    """One restart may be what allows another, so those with rules about peers get further turns."""
    if len(trial.layout) == before:
        return []
    return [restart for restart in queue if restart.is_ordered and restart not in trial.layout]


def _in_turns(trial: Trial, queue: Sequence[Restart], bond_of: dict[Restart, Bond]) -> None:
    while queue:
        before, untried = len(trial.layout), set(queue).difference(trial.layout)
        for restart in queue:
            if restart not in untried:
                continue
            if bond := bond_of.get(restart):
                members = [each for each in bond.members if each in untried and bond_of[each] is bond]
                untried.difference_update(members)
                _together(trial, bond, members)
                continue
            position = _kept_for(trial, restart) if restart.kept else None
            if (position := trial.choose(restart) if position is None else position) is not None:
                trial.place(restart, position)
        queue = _to_try_again(trial, queue, before)


def _together(trial: Trial, bond: Bond, members: Sequence[Restart]) -> None:
    """The first member decides the domain. If none is found that takes all, the best is kept."""
    start, best = len(trial.layout), Layout()
    if bond.key is not None:
        domains = trial.survey.nodes.domains(bond.key).of_row[trial.survey.rows]
        untried, ample = np.ones(len(domains), np.bool_), _ample(trial, members, domains)
        for _ in range(_MOST_DOMAINS):
            position = trial.choose(members[0], untried & ample)
            if (position := trial.choose(members[0], untried) if position is None else position) is None:
                break
            untried &= domains != domains[position]
            trial.place(members[0], position)
            _in_turns(trial, members, {})
            if len(trial.layout) == start + len(members):
                return
            if len(trial.layout) - start > len(best) and not is_broken(bond, trial.layout):
                best = dict(list(trial.layout.items())[start:])
            trial.take_back(start)
    for member, position in best.items():
        trial.place(member, position)
    if not best:
        _in_turns(trial, members, {})
    if is_broken(bond, trial.layout):
        trial.take_back(start)
        _in_turns(trial, [member for member in members if member.rank[0]], {})


def _ample(trial: Trial, members: Collection[Restart], domains: np.ndarray) -> Mask:
    """The positions whose domain has the sum of what the members need."""
    usable, ample = np.logical_or.reduce([trial.roomy(member) for member in members]), domains >= 0
    for name, free in trial.free.items():
        if total := sum(amount for member in members for each, amount in member.need if each == name):
            ample &= np.bincount(domains, free.clip(0) * usable)[domains] >= total
    return ample
