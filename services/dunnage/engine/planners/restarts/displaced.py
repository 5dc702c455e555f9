"""Who must restart when some nodes are lost, what each needs, and what the loss takes out of the state."""

from collections import defaultdict
from collections.abc import Collection, Hashable, Iterator, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

import numpy as np
from msgspec.structs import replace

from dunnage.engine.model.amounts import least_charge
from dunnage.engine.model.claims import claims_of, is_met, unassigned, with_claims
from dunnage.engine.model.matching import PeersIndex, is_among, tags_of
from dunnage.engine.model.shape import Shape, shape_of
from dunnage.engine.planners.restarts.survey import Survey
from dunnage.engine.rules import failover, gangs, slots
from dunnage.engine.rules.reservations import destination_of, ended
from dunnage.engine.scoring.node_rows import Mask
from dunnage.engine.scoring.slot_room import usable
from dunnage.engine.state import State
from dunnage.engine.usage.gangs import gang_of
from dunnage_schemas.claims import DeviceClaim
from dunnage_schemas.constraints import NAME_KEY, Peers
from dunnage_schemas.quantities import NOTHING, WHOLE
from dunnage_schemas.records import Drain, WorkloadRecord
from dunnage_schemas.reservations import Occupant, Reservation

_LOST = Drain(by="operator", reason="it is lost")


@dataclass(slots=True, eq=False)
class Restart:
    """One displaced workload."""

    workload: WorkloadRecord
    shape: Shape
    # The least that it takes of each resource's free room, and its shares of the largest node's, summed.
    need: list[tuple[str, int]]
    size: float
    # The positions that it could take if they were empty.
    allowed: Mask
    # The nodes on which room is kept for it. It tries those first.
    kept: list[str]
    # Whether it is protected, whether its node is fenced, whether it ran, and its priority. No number of a
    # lower rank is worth one of a higher.
    rank: tuple[bool, bool, bool, int]
    # `need` is exactly what it takes, on any node.
    is_counted: bool
    # It is counted, and no rule ties it to another workload, so the arrays alone say where it fits.
    is_plain: bool
    # Whether it fits may depend on the order of the restarts, and not only on where they go.
    is_ordered: bool
    # What it costs to strand it. The search sets this.
    weight: int = field(default=0, init=False)


class Bond(NamedTuple):
    """Workloads that belong in one domain of `key`, if given. At least `need` of them restart, or none."""

    members: list[Restart]
    need: int
    key: str | None
    name: str


def displaced_from(state: State, lost: Collection[str]) -> list[WorkloadRecord]:
    """Daemons and ending workloads end with their node, and so does one whose successor runs elsewhere."""

    def has_successor(workload: WorkloadRecord) -> bool:
        name = state.moves[workload.move].successor if workload.move else None
        successor = state.workloads.get(name or "")
        return successor is not None and successor is not workload and successor.node is not None

    residents = (workload for node in lost for workload in state.residents(node))
    return [workload for workload in residents if not (workload.ending or has_successor(workload))]


def _as_restarted(state: State, workload: WorkloadRecord) -> WorkloadRecord:
    """The record without its move and its devices. A claim that outlasts it must still reach what it has."""
    if workload.move or workload.migrating or workload.standby:
        workload = replace(workload, move=None, migrating=False, standby=())
    claims, rules, blocked = [], list(workload.node_affinity), workload.blocked
    for claim in claims_of(workload):
        if not claim.own and is_met(claim) and claim.requests:
            if isinstance(claim, DeviceClaim):
                blocked = blocked or f"the devices of its claim {claim.name} are on {workload.node}"
            elif volume := state.volumes.get(claim.volume or ""):
                rules += [
                    replace(rule, imposed_by=f"its claim {claim.name}") for rule in volume.node_affinity
                ]
                claim = replace(claim, given=True)
            elif not claim.given:
                blocked = blocked or f"the volume of its claim {claim.name} is known only on {workload.node}"
        claims.append(claim)
    if claims:
        workload = replace(with_claims(workload, claims), node_affinity=tuple(rules), blocked=blocked)
    return unassigned(workload)


def _kept_room(state: State, lost: Collection[str], names: Sequence[str]) -> dict[str, list[str]]:
    """Each protected workload's standby nodes, with the failover keys in one order for all.

    Only the standbys of a single domain are sure to fit together. So a key comes first if few of its domains
    hold the lost nodes, then if it covers many of the workloads, and then if those domains are small.
    """
    nodes, standbys = state.columns, {name: failover.standby_nodes(state, name) for name in names}

    def misfit(key: str) -> tuple[int, int, int]:
        of_row = nodes.domains(key).of_row
        failing = np.unique(of_row[nodes.named(lost)])
        lacking = sum(key not in each for each in standbys.values())
        return len(failing), lacking, int(np.isin(of_row[nodes.present], failing).sum())

    keys = [entry.topology_key for entry in state.policy.failover]
    if standbys and len(keys) > 1:
        keys.sort(key=misfit)
    return {name: [each[key] for key in keys if key in each] for name, each in standbys.items()}


class Loss:
    """The restarts that the loss of some nodes calls for, in the order of their rank and then their size."""

    def __init__(self, survey: Survey, lost: Collection[str], *, by_hand: bool) -> None:
        """A workload with `no_restart` needs room only if an operator starts it `by_hand`."""
        self._survey, self._state, self.lost = survey, survey.state, frozenset(lost)
        workloads = [_as_restarted(self._state, each) for each in displaced_from(self._state, self.lost)]
        if not by_hand:
            workloads = [replace(each, blocked=each.no_restart or each.blocked) for each in workloads]
        # The peers that some restart must be near, or be spread with.
        self._counted = PeersIndex[Peers]()
        for peers in {peers for workload in workloads for peers in _counted_by(workload)}:
            self._counted.set_member(peers, peers, True)
        self._standbys = _kept_room(self._state, lost, [each.name for each in workloads if each.protected])
        self.restarts = sorted(map(self._restart, workloads), key=_turn)

    def _restart(self, workload: WorkloadRecord) -> Restart:
        state, survey, shape = self._state, self._survey, shape_of(workload)._replace(urgent=True)
        need = [(name, amount) for name, amount in least_charge(workload).items() if amount]
        devices = [amount for name, amount in need if name in survey.nodes.device_resources]
        unknown = state.pipeline.has_plugins
        has_slots = bool(usable(survey.nodes, shape))
        is_counted = not (unknown or shape.shared or shape.claims or has_slots)
        is_ordered = (
            unknown
            or any(amount < WHOLE for amount in devices)
            or bool(shape.claims)
            or any(_counted_by(workload))
            or any(self._counted.concerning(shape.tags))
        )
        moving_to, source = destination_of(state, workload.name), state.nodes.get(workload.node or "")
        return Restart(
            workload,
            shape,
            [] if has_slots else need,
            sum(amount / survey.largest.get(name, 1) for name, amount in need),
            survey.allowed(shape),
            [*filter(None, [moving_to]), *self._standbys.get(workload.name, ())],
            (workload.protected, bool(source and source.fenced), not workload.stopped, workload.priority),
            is_counted,
            is_counted and not (devices or is_ordered or self._is_seen(workload)),
            is_ordered,
        )

    def _is_seen(self, occupant: Occupant) -> bool:
        """Whether a filter may look at more of it than the room that it takes."""
        if occupant.group or occupant.gang or occupant.ports or occupant.peer_affinity or claims_of(occupant):
            return True
        tags = tags_of(occupant)
        rules = self._state.accounts.neighbours.rules_about(tags)
        return any(not rule.weight for rule, _ in rules) or any(self._counted.concerning(tags))

    def carry_out(self, *, wholly: bool) -> set[str]:
        """Take out of the state, in a speculation, what the lost nodes had. Returns the nodes affected.

        Unless it is done `wholly`, what no filter looks at is left there, which saves time.
        """
        state = self._state
        slotted = set[str]().union(*map(state.accounts.slots.on_node.of, self.lost))
        # A platform taints a node that has died. One that is only supposed lost has to be marked here.
        if slotted or any(rule.tolerated_only for restart in self.restarts for rule in restart.shape.spread):
            for node in (state.nodes[name] for name in self.lost if name in state.nodes):
                if node.ready and not node.drain:
                    state.put("nodes", node.name, replace(node, drain=_LOST))
        relieved = slots.simulate_moving(state, slotted)
        wholly = wholly or state.pipeline.has_plugins
        plain = {restart.workload.name for restart in self.restarts if restart.is_plain and not wholly}
        accounts = [state.accounts.of(name) for name in self.lost]
        rooms = [state.reservations[key] for account in accounts for key in account.reservations]
        workloads = [state.workloads[name] for account in accounts for name in account.names - plain]
        occupants: list[Occupant] = [*rooms, *workloads]
        for occupant in [each for each in occupants if wholly or self._is_seen(each)]:
            if isinstance(occupant, Reservation):
                state.put("reservations", occupant.key, None)
            else:
                state.put("workloads", occupant.name, None)
                self._keep_volumes(occupant)
        for mover in (state.workloads.get(room.name) for room in rooms if room.purpose == "move"):
            if mover and mover.node and mover.node not in self.lost:
                state.put("workloads", mover.name, replace(mover, move=None))
        for key in (key for restart in self.restarts for key in ended(state, restart.workload.name)):
            relieved.add(state.reservations[key].node or "")
            state.put("reservations", key, None)
        return relieved

    def _keep_volumes(self, workload: WorkloadRecord) -> None:
        """A lost workload's volumes hold its data, so they are not there for others to take."""
        if held := tuple(replace(claim, own=True) for claim in workload.volume_claims if claim.volume):
            keeper = Reservation(
                name=f"{workload.name}/volumes",
                purpose="hold",
                node=workload.node,
                requests=NOTHING,
                volume_claims=held,
            )
            self._state.put("reservations", keeper.key, keeper)


def _turn(restart: Restart) -> tuple[list[int], float, str]:
    return [-part for part in restart.rank], -restart.size, restart.workload.name


def _counted_by(workload: WorkloadRecord) -> Iterator[Peers]:
    yield from (rule.peers for rule in workload.spread if not rule.soft)
    yield from (rule.peers for rule in workload.peer_affinity if not (rule.weight or rule.apart))


def bonds_of(state: State, restarts: Sequence[Restart]) -> list[Bond]:
    """The affinity groups, gangs and rules that bind the restarts, once the loss is carried out."""
    found = defaultdict[tuple[Hashable, int, str | None, str], list[Restart]](list)
    for restart in (restart for restart in restarts if not restart.is_plain):
        workload = restart.workload
        if (group := workload.group) and group.policy == "affinity":
            together = group.name not in state.accounts.group_nodes
            need = len(restarts) if together else 0
            found[group.name, need, NAME_KEY, f"affinity group {group.name}"].append(restart)
        if gang := workload.gang:
            need = gangs.lacking(state, workload)
            found[gang_of(workload), need, gang.topology_key, f"gang {gang.name}"].append(restart)
        for rule in workload.peer_affinity:
            if not (rule.weight or rule.apart) and is_among(rule.peers, restart.shape.tags):
                found[rule, 0, rule.topology_key, "peers"].append(restart)
    bonds = (Bond(each, min(need, len(each)), key, name) for (_, need, key, name), each in found.items())
    return sorted((bond for bond in bonds if len(bond.members) > 1), key=lambda bond: bond.key != NAME_KEY)
