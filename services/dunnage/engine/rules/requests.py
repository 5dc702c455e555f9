"""Placement requests. A request is a question, so it never says where a workload runs or what it has."""

from datetime import datetime

from msgspec.structs import replace

from dunnage.engine.model.amounts import charge, largest
from dunnage.engine.rules import Facts, Refused, workloads
from dunnage.engine.rules.identity import are_namesakes
from dunnage.engine.state import State
from dunnage_schemas.base import as_reported
from dunnage_schemas.constraints import NAME_KEY, NodeRule, Requirement
from dunnage_schemas.model import Workload
from dunnage_schemas.quantities import Resources
from dunnage_schemas.records import WorkloadRecord


def ask(state: State, request: Workload, now: datetime) -> Facts:
    """A workload that does not run is left to the scheduler, which may only choose a `node` that is named."""
    old = state.workloads.get(request.name)
    if old and old.state == "running":
        yield from _resize(state, old, request, now)
        return
    report = as_reported(request, Workload)
    if request.node:
        named = Requirement(key=NAME_KEY, values=(request.node,))
        rules = (*request.node_affinity, NodeRule(any_of=((named,),), imposed_by="the request"))
        report = replace(report, node=None, devices={}, node_affinity=rules)
    yield from workloads.observe(state, report, now, asking=True)


def _resize(state: State, running: WorkloadRecord, request: Workload, now: datetime) -> Facts:
    """More room is charged at once if its node has it. Only the platform can say that it uses less.

    What it asks of a resource with a `step` is a wish, which grants settle.
    """
    assert running.node is not None
    if are_namesakes(request, running):
        raise Refused(f"another workload of this name runs on {running.node}; report its removal first")
    if request.node not in (None, running.node):
        raise Refused(f"it runs on {running.node}; a move is asked for with move.requested")
    wishes = {name: amount for name, amount in request.requests.items() if name in running.step}
    requests = Resources({**largest(running.requests, request.requests), **wishes})
    if all(amount == running.requests.get(name, 0) for name, amount in requests.items()):
        return
    report = replace(as_reported(running, Workload), requests=requests, reserved=None, version=None)
    if charge(workloads.updated(running, report, now, 0)) != charge(running):
        moving = "it is moving" if running.move or running.migrating else None
        if obstacle := state.undecidable or moving or workloads.why_misfit(state, running, report, now):
            raise Refused(f"it runs on {running.node} and cannot grow there: {obstacle}")
    yield from workloads.observe(state, report, now)
