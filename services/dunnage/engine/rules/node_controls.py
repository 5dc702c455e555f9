"""What Dunnage itself sets on a node: cordons, drains and pack-left marks."""

from datetime import datetime

from msgspec.structs import replace

from dunnage.engine.model.amounts import planned_in
from dunnage.engine.rules import Facts, Refused, evictions, failover
from dunnage.engine.state import State
from dunnage_schemas.facts import Changes, NodeClosed, NodeMarked, NodeReopened
from dunnage_schemas.inbound import CordonRequest, DrainRequest, UndrainRequest
from dunnage_schemas.proposals import Close, Reopen, SetMarks
from dunnage_schemas.records import Drain, NodeRecord

_CORDONED = "an operator cordoned it"


def _known(state: State, name: str) -> NodeRecord:
    if name not in state.nodes:
        raise Refused("there is no such node")
    return state.nodes[name]


def refuse_if_paused_or_braked(state: State) -> None:
    if state.status.paused:
        raise Refused("the fleet is paused")
    if state.braked:
        raise Refused(f"removals are held: {state.braked}")


def closed(node: NodeRecord, drain: Drain) -> NodeClosed:
    changes = Changes(nodes={node.name: replace(node, drain=drain)})
    return NodeClosed(node=node.name, by=drain.by, reason=drain.reason, changes=changes)


def reopened(node: NodeRecord, reason: str, spared_at: datetime | None) -> NodeReopened:
    record = replace(node, drain=None, removing=False, spared_at=spared_at)
    return NodeReopened(node=node.name, reason=reason, changes=Changes(nodes={node.name: record}))


def _all_known(state: State, request: CordonRequest | DrainRequest) -> list[NodeRecord]:
    names = dict.fromkeys((request.node, *request.also))
    if unknown := [name for name in names if name not in state.nodes]:
        raise Refused(f"there is no node {unknown[0]}" if request.also else "there is no such node")
    return [state.nodes[name] for name in names]


def cordon(state: State, request: CordonRequest, _now: datetime) -> Facts:
    """An operator's drain goes on. A worker that was emptying the node gives it up."""
    order = Drain(by="operator", reason=request.reason or _CORDONED, stays=True)
    for node in _all_known(state, request):
        if not (node.removing or node.drain == order or node.name in state.nodes_by_drainer.of("operator")):
            yield closed(node, order)


def drain(state: State, request: DrainRequest, now: datetime) -> Facts:
    """Draining a node again ends the waits of the workloads whose moves have failed."""
    nodes = _all_known(state, request)
    victims = evictions.chosen_by_operator(state, request.evict, {node.name for node in nodes})
    for node in nodes:
        moves = (state.moves[move_id] for move_id in state.moves_by_node.of(node.name))
        failed = (planned_in(move.id) for move in moves if (move.source, move.state) == (node.name, "failed"))
        earlier = node.drain.reason if node.drain and node.drain.by == "operator" else None
        reason = request.reason or (None if earlier == _CORDONED else earlier) or "an operator drains it"
        order = Drain(by="operator", reason=reason, retries_after=max(failed, default=0), cold=request.cold)
        if not node.removing and node.drain != order:
            yield closed(node, order)
    for name in victims:
        victim = state.workloads[name]
        yield evictions.evicted(state, victim, None, f"{evictions.OPERATOR_DRAINS} {victim.node}", now)


def undrain(state: State, request: UndrainRequest, now: datetime) -> Facts:
    node = _known(state, request.node)
    if node.drain:
        yield reopened(node, "an operator undrained it", None if node.drain.by == "operator" else now)


def close(state: State, proposal: Close, _now: datetime) -> Facts:
    node = _known(state, proposal.node)
    refuse_if_paused_or_braked(state)
    account = state.accounts.of(node.name)
    if node.drain or node.keep or account.reservations or account.slots:
        raise Refused("the node is already closed, is to be kept, or has room reserved")
    yield from failover.vacate(state, [node.name])
    yield closed(node, proposal.drain)


def reopen(state: State, proposal: Reopen, _now: datetime) -> Facts:
    node = _known(state, proposal.node)
    if node.drain is None or node.drain.by != proposal.by or node.removing:
        raise Refused(f"the node is not held closed by the {proposal.by}")
    yield reopened(node, proposal.reason, None)


def set_marks(state: State, proposal: SetMarks, _now: datetime) -> Facts:
    node = _known(state, proposal.node)
    if node.marks != proposal.marks:
        changes = Changes(nodes={node.name: replace(node, marks=proposal.marks)})
        yield NodeMarked(node=node.name, marks=proposal.marks, changes=changes)
