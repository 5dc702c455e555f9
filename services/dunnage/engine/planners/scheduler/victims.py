"""Chooses, by arithmetic alone, the fewest and least important victims that make up for what is lacking."""

from collections import Counter, deque
from collections.abc import Container, Hashable, Iterable, Mapping, Sequence
from operator import attrgetter
from typing import NamedTuple

import numpy as np

from dunnage.engine.model.amounts import charge, limits, total_charge
from dunnage.engine.model.matching import is_among, tags_of
from dunnage.engine.model.shape import Shape, shape_of
from dunnage.engine.planners.moving_aside import usefulness
from dunnage.engine.rules import evictions, freed_room, gangs, quotas
from dunnage.engine.scoring.node_rows import EVERY_ROW
from dunnage.engine.scoring.steps.filters import Capacity
from dunnage.engine.state import State
from dunnage.engine.usage.gangs import gang_of
from dunnage.engine.usage.tenancy import Class, class_of, may_be_evicted
from dunnage_schemas.records import WorkloadRecord
from dunnage_schemas.reservations import Occupant, Reservation

_NO_PRIORITY = -(2**64)
_arrival = attrgetter("arrival")


class Pick(NamedTuple):
    """What is taken in one piece: a workload, all that is left of a gang, or room that is kept for others."""

    occupants: Sequence[Occupant]
    short_of: tuple[str, ...]
    # It ends a gang, whose spare members were picked before.
    is_rest: bool = False
    # It leaves another tenant with less than its guarantee.
    undercuts: bool = False

    @property
    def victims(self) -> list[WorkloadRecord]:
        return victims_of([self])


class Cost(NamedTuple):
    """The lower, the better, in this order."""

    budgets_broken: int
    overdue: int
    undercut: bool
    highest_priority: int
    victims: int
    displaced: int
    # The victims that fit nowhere else.
    stranded: int = 0
    priorities: int = 0
    # Both are negated, so that the tenant which borrows most loses its newest work.
    share: float = 0
    arrival: int = 0


class Losses:
    """What is known about possible victims for the length of a pass."""

    def __init__(self, state: State) -> None:
        self._state = state
        self._homes: dict[Shape, list[str]] = {}
        self._stranded: dict[tuple[str, str | None], bool] = {}
        self._shares: dict[tuple[str, int], float] = {}
        # A budget may not show these evictions yet.
        evicted = (state.workloads[name] for name in state.flagged.of("evicted")) if state.budgets else ()
        self.spent = Counter(budget for victim in evicted for budget in victim.budgets)

    def broken(self, victims: Iterable[WorkloadRecord]) -> int:
        """How many of some evictions go beyond a budget."""
        if not (budgets := self._state.budgets):
            return 0
        counts = Counter(name for victim in victims for name in victim.budgets if name in budgets)
        return sum(
            max(0, count - max(0, budgets[name].allowed - self.spent[name])) for name, count in counts.items()
        )

    def is_stranded(self, victim: WorkloadRecord) -> bool:
        """Whether no other node would take it. Room is looked at first, since that is quick."""
        if (known := self._stranded.get(key := (victim.name, victim.node))) is None:
            known = self._stranded[key] = self._has_no_other_home(victim)
        return known

    def _has_no_other_home(self, victim: WorkloadRecord) -> bool:
        for shape in Shape(charge(victim), alone=True), None:
            shape = shape or shape_of(victim)
            if (homes := self._homes.get(shape)) is None:
                homes = self._homes[shape] = self._two_homes(shape)
            if not set(homes) - {victim.node}:
                return True
        return False

    def _two_homes(self, shape: Shape) -> list[str]:
        nodes = self._state.columns
        if shape.alone:
            room = Capacity().passes(nodes, Shape(shape.charge), EVERY_ROW)
            rows = nodes.open if room is None else nodes.open & room
        else:
            rows = self._state.pipeline.fitting(shape)
        return [nodes.name(row) for row in np.flatnonzero(rows)[:2].tolist()]

    def share(self, victim: Occupant) -> float:
        state = self._state
        if not state.quotas or (quota := quotas.quota_of(state, victim)) is None:
            return 0
        if (key := (quota.name, state.accounts.tenancy.fingerprint)) not in self._shares:
            self._shares[key] = quotas.share_of(state, quota, quotas.used(state, quota, staying=True))
        return self._shares[key]

    def cost(self, picks: Sequence[Pick], earlier: Sequence[Pick] = ()) -> Cost:
        """What some picks cost, with the `earlier` ones counted against the budgets."""
        victims, before = victims_of(picks), victims_of(earlier)
        return Cost(
            self.broken([*before, *victims]),
            sum(victim.overdue for victim in victims),
            any(pick.undercuts for pick in picks),
            max((victim.priority for victim in victims), default=_NO_PRIORITY),
            len(victims),
            sum(isinstance(pick.occupants[0], Reservation) for pick in picks),
            sum(map(self.is_stranded, victims)),
            sum(victim.priority for victim in victims),
            -min(map(self.share, victims), default=0),
            -min((victim.arrival for victim in victims), default=0),
        )


def victims_of(picks: Iterable[Pick]) -> list[WorkloadRecord]:
    return [each for pick in picks for each in pick.occupants if isinstance(each, WorkloadRecord)]


def may_put_back(pick: Pick, picks: Iterable[Pick]) -> bool:
    """A gang's spare member cannot stay if the rest of the gang goes."""
    key = gang_of(pick.occupants[0])
    return pick.is_rest or not any(other.is_rest and gang_of(other.occupants[0]) == key for other in picks)


class Chooser:
    """Serves one workload or gang. `taken` are the picks that are already out of the state."""

    def __init__(
        self, state: State, losses: Losses, takers: Sequence[WorkloadRecord], *, evicting: bool
    ) -> None:
        self._state, self._losses, self.takers, self.evicting = state, losses, takers, evicting
        self.claimant = evictions.claimant_of(state, takers)
        self.taken: list[Pick] = []
        rules = {rule for taker in takers for rule in taker.peer_affinity}
        self._peers = [rule.peers for rule in rules if not (rule.weight or rule.apart)]

    def lack_on(self, node: str, taker: WorkloadRecord) -> dict[str, int]:
        """What a node is short of, once the workloads that are shutting down are gone."""
        state = self._state
        reserved, offered = state.accounts.of(node).reserved, limits(state.nodes[node])
        leaving = total_charge(freed_room.on_their_way_out(state, node))
        after = (
            (name, reserved.get(name, 0) - leaving[name] + amount)
            for name, amount in charge(taker).items()
            if amount
        )
        return {name: total - offered.get(name, 0) for name, total in after if total > offered.get(name, 0)}

    def candidates(self, node: str, prey: Container[Class] | None = None) -> list[Occupant]:
        """What might be taken on a node. Whether it may be depends on what else is."""
        state, account = self._state, self._state.accounts.of(node)
        rooms = [room for key in sorted(account.reservations) if (room := state.reservations[key]).freeing]
        residents = (state.workloads[name] for name in sorted(account.residents)) if self.evicting else ()
        if prey is not None:
            residents = (each for each in residents if class_of(each) in prey)
        return [*rooms, *filter(self._is_candidate, residents)]

    def _is_candidate(self, victim: WorkloadRecord) -> bool:
        if victim.priority >= self.claimant.priority and not self.claimant.standing.quota:
            return False
        if victim.gang and gang_of(victim) == gang_of(self.takers[0]):
            return False
        return may_be_evicted(victim) and not any(is_among(peers, tags_of(victim)) for peers in self._peers)

    def pick_of(
        self, occupant: Occupant, short_of: tuple[str, ...], chosen: Sequence[Pick] = ()
    ) -> Pick | None:
        """What goes with an occupant, if that may be taken after the picks that are only `chosen` so far."""
        state = self._state
        if isinstance(occupant, Reservation):
            if not freed_room.may_displace(state, self.claimant, self.takers, occupant):
                return None
            return Pick(freed_room.rooms_of(state, state.workloads[occupant.name]), short_of)
        victims, gone, is_rest = [occupant], victims_of(chosen), False
        if occupant.gang:
            lost = {each.name for each in gone if gang_of(each) == gang_of(occupant)}
            if is_rest := gangs.count_started(state, occupant) - len(lost) <= occupant.gang.min:
                victims = [member for member in gangs.started(state, occupant) if member.name not in lost]
                if not all(map(may_be_evicted, victims)):
                    return None
        if not evictions.may_take(state, self.claimant, victims, short_of, gone):
            return None
        return Pick(victims, short_of, is_rest, evictions.undercuts(state, self.claimant, victims, gone))

    def cover(
        self, candidates: Iterable[Occupant], lack: Mapping[str, int], node: str | None
    ) -> list[Pick] | None:
        """The picks that free what is lacking on a node or, with None, anywhere. None says that none do."""
        pool = [each for each in candidates if any(map(charge(each).get, lack))]
        if _left_of(lack, total_charge(pool)):
            return None
        short_of, chosen, left, queues = tuple(sorted(lack)), list[Pick](), lack, self._queues(pool)
        while left:
            queues = [queue for queue in queues if queue and any(map(charge(queue[0]).get, left))]
            picks = [pick for queue in queues if (pick := self.pick_of(queue[0], short_of, chosen))]
            if not picks:
                return None
            chosen.append(best := self._best(picks, chosen, left, node))
            left, gone = _left_of(left, _freed([best], node)), set(map(id, best.occupants))
            for queue in queues:
                if id(queue[0]) in gone:
                    queue.popleft()
        return self._needed(chosen, lack, node)

    def _queues(self, pool: list[Occupant]) -> list[deque[Occupant]]:
        """Queue lone workloads that are alike as victims, newest first. Only the first can be the best."""
        alike: dict[Hashable, list[WorkloadRecord]] = {}
        others = list[deque[Occupant]]()
        for each in pool:
            if isinstance(each, Reservation) or each.gang or len(pool) == 1:
                others.append(deque([each]))
            else:
                kind = class_of(each), each.budgets, each.overdue, self._losses.is_stranded(each)
                alike.setdefault(kind, []).append(each)
        return others + [deque(sorted(queue, key=_arrival, reverse=True)) for queue in alike.values()]

    def level(self, pick: Pick, chosen: Sequence[Pick]) -> tuple[int, bool, bool, int]:
        """Sorts the least important first. Breaking a budget is the last resort."""
        before = victims_of([*self.taken, *chosen]) if self._state.budgets else []
        broken = self._losses.broken([*before, *pick.victims]) - self._losses.broken(before)
        overdue = any(victim.overdue for victim in pick.victims)
        highest = max((victim.priority for victim in pick.victims), default=_NO_PRIORITY)
        return broken, overdue, pick.undercuts, highest

    def _best(self, picks: list[Pick], chosen: list[Pick], lack: Mapping[str, int], node: str | None) -> Pick:
        if len(picks) == 1:
            return picks[0]

        def worth(pick: Pick) -> tuple[tuple[int, ...], float]:
            """The second is how many victims would be needed, if all were like these."""
            covered = len(lack) - usefulness(_freed([pick], node), lack)[0]
            return self.level(pick, chosen), len(pick.occupants) / covered if covered else len(
                self._state.workloads
            )

        def tie(pick: Pick) -> tuple[object, ...]:
            stranded = sum(map(self._losses.is_stranded, pick.victims))
            newest = max((victim.arrival for victim in pick.victims), default=0)
            return (
                stranded,
                -self._losses.share(pick.occupants[0]),
                usefulness(_freed([pick], node), lack),
                -newest,
            )

        worths = list(map(worth, picks))
        best = min(worths)
        equals = [pick for pick, each in zip(picks, worths, strict=True) if each == best]
        return min(equals, key=tie) if len(equals) > 1 else equals[0]

    @staticmethod
    def _needed(chosen: list[Pick], lack: Mapping[str, int], node: str | None) -> list[Pick]:
        """Spare those that later picks have made needless, the most important first."""
        if len(chosen) < 2:
            return chosen
        spare = _freed(chosen, node)
        for pick in chosen[-2::-1]:
            freed = _freed([pick], node)
            needless = all(spare[name] - freed[name] >= amount for name, amount in lack.items())
            if needless and may_put_back(pick, chosen):
                spare.subtract(freed)
                chosen = [other for other in chosen if other is not pick]
        return chosen


def _freed(picks: Iterable[Pick], node: str | None) -> Counter[str]:
    return total_charge(each for pick in picks for each in pick.occupants if node in (None, each.node))


def _left_of(lack: Mapping[str, int], freed: Counter[str]) -> dict[str, int]:
    return {name: amount - freed[name] for name, amount in lack.items() if amount > freed[name]}
