"""Grants: brings what a workload has reserved toward what it requests, as far as its node and quota allow."""

from datetime import datetime

import numpy as np

from dunnage.engine.model.amounts import charge, exact, occupied
from dunnage.engine.planners import ALONE, Plan, Share
from dunnage.engine.rules import cover, quotas
from dunnage.engine.rules.admission import room_to_grow
from dunnage.engine.state import State
from dunnage.engine.usage.backlog import queue_key
from dunnage_schemas.proposals import Grant
from dunnage_schemas.quantities import Resources
from dunnage_schemas.records import NodeRecord, Standby, WorkloadRecord


def grant(state: State, plan: Plan, now: datetime, share: Share = ALONE) -> None:
    """Add grants to a plan, by priority and then age. Replicas share by node, so this order holds on each."""
    for workload in sorted((state.workloads[name] for name in state.flagged.of("resizing")), key=queue_key):
        node = state.nodes.get(workload.node or "")
        if node and share.owns(node.name):
            # If no other standby node has the room, it grows as far as its present ones allow.
            for standbys in dict.fromkeys(((), workload.standby)):
                reserved = _grantable(state, workload, node, standbys)
                proposal = Grant(workload=workload.name, reserved=reserved)
                if reserved == workload.reserved or plan.attempt(state, proposal, now):
                    break


def _room_on(state: State, standby: Standby, resource: str) -> int:
    nodes = state.columns
    rows = np.flatnonzero(nodes.named([standby.node]))
    return int(cover.room_for(nodes, (standby.key, standby.domain), resource, rows).max(initial=0))


def _grantable(
    state: State, workload: WorkloadRecord, node: NodeRecord, standbys: tuple[Standby, ...]
) -> Resources:
    assert workload.reserved is not None
    granted, left = dict(workload.reserved), quotas.room_left(state, workload)
    for name, wish in workload.requests.items():
        if wish != granted[name] and name not in node.devices:
            # What it is already charged for, such as a decrease that is unconfirmed, needs no room.
            more = min(
                [
                    room_to_grow(state, workload, node, name),
                    *(_room_on(state, each, name) for each in standbys),
                ]
            )
            charged = charge(workload)[name] + (max(0, min(more, left[name][0])) if name in left else more)
            most = max(int(charged * exact(workload.overcommit.get(name, 1))), occupied(workload)[name])
            room = most - granted[name]
            granted[name] = min(wish, granted[name] + room // workload.step[name] * workload.step[name])
    return Resources(granted)
