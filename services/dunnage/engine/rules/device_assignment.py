"""Keeps a workload's device numbers in step with what it is charged, and with what its nodes have."""

from msgspec.structs import replace

from dunnage.engine.model.amounts import charge
from dunnage.engine.state import State
from dunnage.engine.usage.devices import assign, is_assigned
from dunnage_schemas.base import Devices
from dunnage_schemas.model import Node
from dunnage_schemas.records import WorkloadRecord


def with_devices(state: State, workload: WorkloadRecord, changing: Node | None = None) -> WorkloadRecord:
    """The record with the devices that it needs. `changing` stands in for the stored node of its name."""
    if workload.node is None and workload.target is None:
        return workload

    def seats(name: str, held: Devices) -> Devices:
        node = changing if changing and changing.name == name else state.nodes.get(name)
        if is_assigned(node, charge(workload), held):
            return held
        with state.speculation():
            state.put("workloads", workload.name, None)
            return assign(node, state.accounts.of(name), charge(workload), held)

    devices = seats(workload.node, workload.devices) if workload.node else {}
    target_devices = seats(workload.target, workload.target_devices) if workload.target else {}
    return replace(workload, devices=devices, target_devices=target_devices)
