"""Finds the nodes that are not ready and hold workloads, and puts that into words."""

from dunnage.engine.state import State

_MOST_NAMED = 100


def dead_nodes(state: State) -> dict[str, list[str]]:
    """The names of each such node's workloads. Daemons and ballast end with their node, so none counts."""
    found = {}
    for name in sorted(state.flagged.of("unready")):
        seen = (workload for workload in state.residents(name) if workload.state == "running")
        if held := sorted(workload.name for workload in seen if not workload.ballast):
            found[name] = held
    return found


def describe(state: State, name: str, workloads: list[str], most: int = _MOST_NAMED) -> str:
    node, more = state.nodes[name], len(workloads) - most
    names = ", ".join(workloads[:most]) + (f" and {more:,} more" if more > 0 else "")
    if node.fenced:
        return f"{name} is fenced, and holds {names}"
    fault = f" ({node.fault})" if node.fault else ""
    return f"{name} is not ready{fault}, and holds {names}; it is not fenced, so Dunnage restarts nothing"
