"""Finds the evictions after which a waiting workload or gang fits, and that cost the least.

Nodes are ranked by what arithmetic says that they would cost, and the best is then tried with the real
filters. A gang's members get their nodes one after another, and at the end every victim that is not needed
after all is spared. Room that is on its way, or is kept for a less important workload, is taken first.
"""

import heapq
from collections.abc import Hashable, Iterator, Sequence
from itertools import islice
from typing import NamedTuple

from msgspec.structs import replace

from dunnage.engine.model.matching import Tags
from dunnage.engine.model.shape import shape_of
from dunnage.engine.planners.gang_placement import Unit, core_of, domains_of, place_within
from dunnage.engine.planners.moving_aside import abridged
from dunnage.engine.planners.scheduler.holding import held_rooms
from dunnage.engine.planners.scheduler.reach import Reaches, classes_of, is_plain
from dunnage.engine.planners.scheduler.victims import Chooser, Cost, Losses, Pick, may_put_back, victims_of
from dunnage.engine.rules import freed_room, quotas
from dunnage.engine.rules.admission import Applicant, admit
from dunnage.engine.rules.rejections import rejections_of
from dunnage.engine.rules.reservations import ended
from dunnage.engine.scoring.node_rows import Mask
from dunnage.engine.state import State
from dunnage_schemas.facts import Changes
from dunnage_schemas.proposals import FreeRoom, Spot, Victims
from dunnage_schemas.records import WorkloadRecord
from dunnage_schemas.reservations import Reservation

# So many nodes are ranked that have the room, and so many that have a neighbour in the way too.
_RANKED, _DOUBTFUL = 500, 200
_DOMAINS = 16
NO_VICTIMS = "no workloads that it may evict would leave it room"


class _Option(NamedTuple):
    cost: Cost
    node: str


class Preemptor:
    """Serves one pass. It keeps each kind of workload's ranking, since a pass changes few nodes."""

    def __init__(self, state: State, reaches: Reaches) -> None:
        self._state, self._losses, self._reaches = state, Losses(state), reaches
        self._rankings: dict[Hashable, list[_Option]] = {}

    def has_victims(self, workload: WorkloadRecord) -> bool:
        """Whether anything at all might be evicted for a workload. This is quick."""
        lowest = min(self._state.accounts.tenancy.evictable, default=None)
        return lowest is not None and bool(
            lowest < workload.priority or quotas.quota_of(self._state, workload)
        )

    def count(self, proposal: FreeRoom) -> None:
        """Note a proposal that has been applied."""
        victims = (self._state.workloads[name] for unit in proposal.victims for name in unit.workloads)
        self._losses.spent.update(budget for victim in victims for budget in victim.budgets)

    def plan(self, unit: Unit, *, evicting: bool) -> FreeRoom | str:
        """Returns a proposal, or why there is none. Unless `evicting`, it only takes kept room."""
        state, unit = self._state, core_of(unit)
        if not unit.is_complete:
            return "too few of its gang are there"
        lone, best = len(unit.members) == 1, None
        for rows in [None] if lone else islice(domains_of(state, unit, emptied=True), _DOMAINS):
            with state.speculation():
                for member in unit.members:
                    state.change(Changes(reservations=ended(state, member.name)))
                chooser = Chooser(state, self._losses, unit.members, evicting=evicting)
                shared = (
                    self._rankings if lone and not quotas.excess(state, unit.members, staying=True) else {}
                )
                spots = _Trial(state, self._losses, chooser, self._reaches, shared).run(unit, rows)
            if spots and (best is None or self._losses.cost(chooser.taken) < self._losses.cost(best[1])):
                best = spots, chooser.taken
        return self._proposal(*best) if best else quotas.why_over(state, unit.members) or NO_VICTIMS

    def _proposal(self, spots: list[Spot], picks: list[Pick]) -> FreeRoom | str:
        units = tuple(
            Victims(workloads=tuple(victim.name for victim in pick.victims), short_of=pick.short_of)
            for pick in picks
            if pick.victims
        )
        displaced = tuple(pick.occupants[0].name for pick in picks if not pick.victims)
        leaving = sorted(
            {each.name for spot in spots for each in freed_room.on_their_way_out(self._state, spot.node)}
        )
        for names, verbs in (
            ([victim.name for victim in victims_of(picks)], ("is evicted", "are evicted")),
            (displaced, ("comes after it", "come after it")),
            (leaving, ("is shutting down", "are shutting down")),
        ):
            if names:
                reason = f"{abridged(names)} {verbs[len(names) > 1]}"
                if self._losses.broken(victims_of(picks)):
                    reason += ", which breaks a disruption budget, since there is no other choice"
                return FreeRoom(
                    spots=tuple(spots), cause="eviction", reason=reason, victims=units, displaced=displaced
                )
        return "nothing needs to be evicted for it"


class _Trial:
    """Frees room for one unit in one domain, in a speculation that the caller holds."""

    def __init__(
        self,
        state: State,
        losses: Losses,
        chooser: Chooser,
        reaches: Reaches,
        rankings: dict[Hashable, list[_Option]],
    ) -> None:
        self._state, self._losses, self._chooser = state, losses, chooser
        self._reaches, self._rankings, self._evicting = reaches, rankings, chooser.evicting

    def run(self, unit: Unit, rows: Mask | None) -> list[Spot]:
        if not self._free_quota(unit.members):
            return []
        for_quota = bool(self._chooser.taken)
        spots = place_within(self._state, unit, rows, self._free_node)
        if spots and (for_quota or len(spots) > 1):
            nodes = {spot.workload: spot.node for spot in spots}
            self._chooser.taken = self._spare(self._chooser.taken, unit.members, nodes, rows, regroup=True)
            spots = [replace(spot, node=nodes[spot.workload]) for spot in spots]
        return spots

    def _free_quota(self, takers: Sequence[WorkloadRecord]) -> bool:
        """A tenant at its limit makes room among its own workloads, wherever they are."""
        state, chooser = self._state, self._chooser
        if not (over := quotas.excess(state, takers, staying=True)):
            return True
        limits = quotas.room_left(state, takers[0], staying=True)
        projects = set.intersection(*(set(limits[name][1].projects) for name in over))
        everywhere = (each for node in self._nodes_with_victims() for each in chooser.candidates(node))
        picks = chooser.cover((each for each in everywhere if each.project in projects), over, None)
        for pick in picks or ():
            self._take(pick)
            chooser.taken.append(pick)
        return picks is not None

    def _nodes_with_victims(self) -> Iterator[str]:
        """Yield each node where something might be taken, those with the least important first."""
        state, claimant = self._state, self._chooser.claimant
        seen = {room.node for room in freed_room.all_rooms(state) if room.node in state.nodes}
        yield from sorted(filter(None, seen))
        for priority, classes in sorted(state.accounts.tenancy.evictable.items()) if self._evicting else ():
            if priority < claimant.priority or claimant.standing.quota:
                further = sorted(set[str]().union(*classes.values()) - seen)
                seen.update(further)
                yield from further

    def _free_node(self, taker: WorkloadRecord, rows: Mask | None) -> Spot | None:
        state, chooser = self._state, self._chooser
        shape = shape_of(taker)
        suitable, sure = state.pipeline.suitable(shape)
        suitable = suitable & ~state.columns.named([*rejections_of(state, taker), *taker.failed_on])
        suitable = suitable if rows is None else suitable & rows
        # Replicas often differ by a label, which matters only through others' rules.
        rules = frozenset(rule for rule, _ in state.accounts.neighbours.rules_about(shape.tags))
        kind = shape._replace(tags=Tags(taker.project)), rules, chooser.claimant.priority, self._evicting
        is_inherited = bool(ranking := self._rankings.get(key := (kind, suitable.tobytes())))
        if ranking is None:
            ranking = self._rankings[key] = self._rank(taker, suitable, sure)
        tried: dict[str, list[Pick]] = {}
        while ranking:
            node = heapq.heappop(ranking).node
            with state.speculation():
                picks = tried[node] if node in tried else self._try(taker, node)
            if picks is None or self._serves_the_queue(node, picks):
                continue
            tried[node] = picks
            heapq.heappush(ranking, _Option(self._losses.cost(picks, chooser.taken), node))
            if ranking[0].node == node:
                # Only a gang's other members, and the sparing of earlier victims, need to see the outcome.
                if chooser.taken or len(chooser.takers) > 1:
                    freed_room.take_away(state, freed_room.on_their_way_out(state, node))
                    for pick in picks:
                        self._take(pick)
                    freed_room.simulate_room(state, taker, node)
                chooser.taken += picks
                return Spot(workload=taker.name, arrival=taker.arrival, node=node)
        if is_inherited:
            # Earlier workloads have used up the ranking, which may have left nodes out.
            del self._rankings[key]
            return self._free_node(taker, rows)
        return None

    def _serves_the_queue(self, node: str, picks: Sequence[Pick]) -> bool:
        """Whether victims would go for room that the queue keeps on a node, and that is not taken over."""
        if self._state.policy.queue.hold_after is None or not victims_of(picks):
            return False
        taken = {occupant.name for pick in picks for occupant in pick.occupants}
        return any(room.node == node and room.name not in taken for room in held_rooms(self._state))

    def _rank(self, taker: WorkloadRecord, suitable: Mask, sure: Mask) -> list[_Option]:
        state, chooser, shape = self._state, self._chooser, shape_of(taker)
        nodes, prey = state.columns, None
        if is_plain(shape):
            found = (reach := self._reaches.of(state)).prey(chooser.claimant)
            prey = classes_of(found)
            if not (suitable := suitable & (reach.slots(shape.charge, found) > 0)).any():
                return []
        ending = (state.workloads[name].node for name in state.flagged.of("ending")) if self._evicting else ()
        roomy = nodes.names(suitable & state.pipeline.fitting(shape))[:_RANKED]
        options, doubtful = list[_Option](), 0
        for node in dict.fromkeys([*roomy, *sorted(filter(None, ending)), *self._nodes_with_victims()]):
            row = nodes.row_of.get(node)
            if row is None or not suitable[row] or (doubtful >= _DOUBTFUL and not sure[row]):
                continue
            candidates = chooser.candidates(node, prey)
            if (picks := chooser.cover(candidates, chooser.lack_on(node, taker), node)) is not None:
                options.append(_Option(self._losses.cost(picks, chooser.taken), node))
                doubtful += not sure[row]
                if len(options) - doubtful >= _RANKED:
                    break
        heapq.heapify(options)
        return options

    def _try(self, taker: WorkloadRecord, node: str) -> list[Pick] | None:
        """The picks after which the filters pass a node. Where room is not all, every candidate is tried."""
        state, chooser = self._state, self._chooser
        lack = chooser.lack_on(node, taker)
        if (picks := chooser.cover(chooser.candidates(node), lack, node)) is None:
            return None
        freed_room.take_away(state, freed_room.on_their_way_out(state, node))
        for pick in picks:
            self._take(pick)
        if self._admits(taker, node):
            return picks
        for occupant in sorted(
            chooser.candidates(node), key=lambda each: chooser.level(Pick([each], ()), picks)
        ):
            is_there = (
                occupant.key in state.reservations
                if isinstance(occupant, Reservation)
                else occupant.name in state.workloads
            )
            if is_there and (further := chooser.pick_of(occupant, tuple(sorted(lack)))):
                self._take(further)
                picks.append(further)
        return self._spare(picks, [taker], {taker.name: node}) if self._admits(taker, node) else None

    def _spare(
        self,
        picks: list[Pick],
        takers: Sequence[WorkloadRecord],
        nodes: dict[str, str],
        rows: Mask | None = None,
        *,
        regroup: bool = False,
    ) -> list[Pick]:
        """Put back each pick that leaves the takers their room, the most important first.

        With `regroup`, a taker may change to other room that the picks free, and `nodes` is changed to match.
        """
        for pick in sorted(picks, key=lambda pick: self._chooser.level(pick, ()))[::-1]:
            if not may_put_back(pick, picks):
                continue
            back, changed = {each.node for each in pick.occupants}, {}
            concerned = (
                each for each in takers if nodes[each.name] in back or each.peer_affinity or each.spread
            )
            with self._state.speculation() as trial:
                self._take(pick, back=True)
                if quotas.excess(self._state, takers, staying=True):
                    continue
                for taker in (each for each in concerned if not self._admits(each, nodes[each.name])):
                    if not (node := regroup and self._other_room(taker, rows)):
                        break
                    changed[taker.name] = node
                else:
                    trial.commit()
                    nodes.update(changed)
                    picks = [other for other in picks if other is not pick]
        return picks

    def _other_room(self, taker: WorkloadRecord, rows: Mask | None) -> str | None:
        state = self._state
        if node := admit(
            state, Applicant("freed", taker), lambda shape: state.pipeline.choose(shape, rows)
        ).node:
            freed_room.simulate_room(state, taker, node)
        return node

    def _admits(self, taker: WorkloadRecord, node: str) -> bool:
        return admit(self._state, Applicant("freed", taker), node).node is not None

    def _take(self, pick: Pick, *, back: bool = False) -> None:
        for occupant in pick.occupants:
            if isinstance(occupant, Reservation):
                self._state.put("reservations", occupant.key, occupant if back else None)
            else:
                self._state.put("workloads", occupant.name, occupant if back else None)
