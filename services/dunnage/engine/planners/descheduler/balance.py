"""Cools the nodes whose measured use stays above the policy's mark, with the fewest moves.

A node gets moves only if they are enough to cool it. They are all simulated first, and then planned as far
as the disruption budget allows. A later pass finds the rest again, and serves such a node first.
"""

from collections import Counter
from collections.abc import Iterator, Sequence
from functools import cached_property, partial
from itertools import islice

import numpy as np

from dunnage.engine.model.amounts import total_charge
from dunnage.engine.model.policies import measured_resource
from dunnage.engine.planners.descheduler.cooling import Cooling, HotNode, Load, fewest_moves
from dunnage.engine.planners.descheduler.rationing import Ration
from dunnage.engine.planners.feasibility import free
from dunnage.engine.planners.heat import MARGIN, Heat
from dunnage.engine.planners.mover import Mover, oldest_first
from dunnage.engine.planners.together import destinations_of
from dunnage.engine.rules.companions import company_of
from dunnage.engine.rules.group_moves import leading_move
from dunnage.engine.rules.moves import simulate_move
from dunnage_schemas.proposals import PlanMove
from dunnage_schemas.records import NodeRecord, WorkloadRecord

_CAUSE = "balance"
# Among a load's needs, its measured use has a name that no resource can have.
_HEAT = ""
# So many nodes are searched together, each with at most so many loads.
_BATCH, _LOADS = 8, 500
# The search sees so many of a load's tightest destinations, and as many of its roomiest.
_DESTINATIONS = 16
# The search does not know how loads keep each other off a node, so it may have to be repeated.
_ROUNDS = 4
_NO_ROOM = "the other nodes cannot take enough of its load and stay below the mark"


class Balancer:
    """An instance serves one pass."""

    def __init__(self, mover: Mover, heat: Heat) -> None:
        self._mover, self._state, self._heat, self._ration = mover, mover.state, heat, Ration(mover)
        self._moves: list[PlanMove] = []

    def run(self) -> None:
        state, limits = self._state, self._state.policy.moves
        if state.nodes and self._heat.unmeasured().all():
            balance = self._heat.balance
            self._mover.plan.obstacles["policy", _CAUSE] = (
                f"nothing is balanced, since no node with {measured_resource(balance)} has a sample of "
                f"{balance.metric} from the last {balance.max_age}"
            )
        if not (excesses := dict(self._hot())):
            return
        begun = {move.source for move in state.active_moves()} | self._last_relieved(list(excesses))
        waiting = [name for name in excesses if name not in begun]
        queue = (
            name
            for names in (sorted(begun & excesses.keys()), self._ration.serve(waiting, _BATCH))
            for name in names
        )
        hopeful = filter(None, (self._hot_node(state.nodes[name], excesses[name]) for name in queue))
        budget = limits.per_fleet - len(state.active_moves())
        with state.speculation():
            while budget > 0 and (batch := list(islice(hopeful, _BATCH))):
                for name, chosen in self._cool(batch).items():
                    budget -= 0 if name in begun else min(len(chosen), limits.per_node)
        for move in self._moves:
            self._mover.plan.attempt(state, move, self._mover.now)

    def _hot(self) -> Iterator[tuple[str, int]]:
        """Each node that has to shed some load, with the amount. One that is being emptied has none."""
        for node in self._heat.above_the_mark():
            if node.is_emptying or not node.ready:
                continue
            if doubt := self._heat.why_not_hot(node):
                self._note(node.name, f"but {doubt}")
            elif (excess := self._heat.excess(node)) > 0:
                yield node.name, excess

    def _last_relieved(self, nodes: list[str]) -> set[str]:
        """Those of the nodes that a move for balance has left within a cool-down."""
        state, since = self._state, self._mover.now - self._state.policy.moves.cool_down
        moves = (state.moves[move_id] for name in nodes for move_id in state.moves_by_node.of(name))
        return {move.source for move in moves if move.cause == _CAUSE and (move.finished_at or since) > since}

    def _too_hot(self, node: str) -> str:
        return f"the {self._heat.balance.metric} of {node} is above {self._heat.balance.above:g}"

    def _note(self, node: str, words: str) -> None:
        self._mover.plan.obstacles.setdefault(("node", node), f"{self._too_hot(node)}, {words}")

    def _give_up(self, node: str, reason: str) -> None:
        """While moves off a node are under way, they may be all that holds up the others."""
        moves = map(self._state.moves.__getitem__, self._state.moves_by_node.of(node))
        if all(move.finished_at for move in moves):
            self._note(node, f"and no moves would cool it: {reason}")

    @cached_property
    def _most_room(self) -> float | None:
        """The most that any destination could take at the start, unless just one node has a fresh sample."""
        room = self._heat.room()[self._state.columns.open & ~self._heat.unmeasured()]
        is_alone = len(room) < 2 and room.max(initial=0) <= 0
        return None if is_alone else float(room.max())

    def _hot_node(self, node: NodeRecord, excess: int) -> HotNode | None:
        """A node with the loads that may leave it, unless it is plain that they are not enough."""
        state, heat = self._state, self._heat
        reliefs = {workload.name: heat.relief(workload) for workload in oldest_first(state, node.name)}
        if sum(filter(None, reliefs.values())) < excess:
            unknown = None in reliefs.values()
            self._give_up(
                node.name,
                "not all its workloads have a fresh sample" if unknown else "its workloads use too little",
            )
            return None
        most = self._most_room
        if sum(relief for relief in reliefs.values() if relief and relief <= (most or 0)) < excess:
            self._give_up(node.name, "no other open node has a fresh sample" if most is None else _NO_ROOM)
            return None
        loads, obstacles = list[Load](), list[tuple[int, str]]()
        for company in self._companies(list(reliefs)):
            relief = sum(reliefs.get(member.name) or 0 for member in company)
            if obstacle := self._why_stay(company):
                obstacles.append((-relief, obstacle))
            elif relief:
                needs = {**total_charge(company), _HEAT: sum(map(heat.burden, company))}
                find = partial(self._destinations, company, needs[_HEAT])
                loads.append(Load(company[0].name, len(company), relief, needs, find))
        if sum(load.relief for load in loads) < excess:
            self._give_up(node.name, min(obstacles)[1])
            return None
        loads = sorted(
            (load for load in loads if load.needs[_HEAT] <= (most or 0)), key=lambda load: -load.relief
        )
        return HotNode(node.name, excess, heat.points(node, MARGIN), loads[:_LOADS])

    def _companies(self, names: list[str]) -> Iterator[list[WorkloadRecord]]:
        """Each workload is in one. The largest take their members first."""
        state, taken = self._state, set[str]()
        for company in sorted(
            (company_of(state, state.workloads[name]) for name in names), key=len, reverse=True
        ):
            if taken.isdisjoint(members := {member.name for member in company}):
                yield company
            else:
                members = {company[0].name}
            taken |= members

    def _why_stay(self, company: Sequence[WorkloadRecord]) -> str | None:
        for member in company:
            regrouping = "its affinity group is moving" if leading_move(self._state, member.name) else None
            if obstacle := regrouping or self._mover.why_not_now(member, _CAUSE):
                return f"{member.name} cannot leave: {obstacle}"
        return None

    def _destinations(self, company: Sequence[WorkloadRecord], burden: int) -> list[int]:
        """The tightest come first, which leaves the most room for larger loads."""
        heat = self._heat
        suited = destinations_of(self._mover, company, _CAUSE)
        rows = np.flatnonzero(suited & ~heat.unmeasured() & (heat.room() >= burden))
        ordered: list[int] = rows[
            np.lexsort((self._state.columns.name_order(rows), heat.room()[rows]))
        ].tolist()
        return ordered[:_DESTINATIONS] + ordered[_DESTINATIONS:][-_DESTINATIONS:]

    def _cool(self, batch: list[HotNode]) -> Cooling:
        """Simulate the moves that cool these nodes. The pipeline picks destinations if that works too."""
        state, cooled, left = self._state, Cooling(), batch
        for _ in range(_ROUNDS):
            needed = {name for node in left for load in node.loads for name in load.needs}
            room = {name: free(state.columns, name, soft=True) for name in needed if name != _HEAT}
            cooling = fewest_moves(left, room | {_HEAT: self._heat.room().copy()})
            everything = [choice for chosen in cooling.values() for choice in chosen]
            if self._simulate(everything, exactly=False):
                cooled |= cooling
                break
            cooled |= {
                name: chosen for name, chosen in cooling.items() if self._simulate(chosen, exactly=True)
            }
            if cooling.keys() <= cooled.keys():
                break
            left = [node for node in left if node.name not in cooled]
        for node in batch:
            if node.name not in cooled:
                self._ration.spend(sum("destinations" in vars(load) for load in node.loads))
                self._give_up(node.name, _NO_ROOM)
        return cooled

    def _simulate(self, choices: list[tuple[Load, int]], *, exactly: bool) -> bool:
        """Keep all of these moves or none. A row that does not take its load `exactly` is not tried again."""
        state, moves = self._state, list[PlanMove]()
        with state.speculation() as trial:
            for load, row in choices:
                move = self._proposal(load, row if exactly else None, moves)
                if isinstance(move, str):
                    if exactly:
                        load.destinations.remove(row)
                    return False
                simulate_move(state, move)
                moves.append(move)
            trial.commit()
        self._moves += moves
        return True

    def _proposal(self, load: Load, row: int | None, earlier: list[PlanMove]) -> PlanMove | str:
        state, heat, workload = self._state, self._heat, self._state.workloads[load.name]
        nodes, excluded = state.columns, {"without a fresh sample": heat.unmeasured()}
        if row is not None:
            excluded["whose room is needed for other moves"] = np.arange(len(nodes)) != row
        moving = [move.to for move in state.active_moves()] + [move.to for move in self._moves + earlier]
        preferred = {
            "that are not in use": (nodes.population > 0) | (not state.policy.consolidate),
            "that it would take close to the mark": heat.comfortable_for(load.needs[_HEAT]),
            "that are busy with other moves": nodes.by_row(Counter(moving)) < state.policy.moves.per_node,
        }
        reason = self._too_hot(workload.node or "")
        return self._mover.proposal(workload, _CAUSE, reason, excluded, preferred, counting=False)
