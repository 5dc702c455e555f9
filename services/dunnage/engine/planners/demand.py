"""What needs room and has none yet: waiting workloads, and headroom."""

from collections.abc import Iterable

from dunnage.engine.model.shape import Shape, shape_of
from dunnage.engine.planners.feasibility import Room, need_of
from dunnage.engine.planners.headroom import slots, slots_without_room
from dunnage.engine.planners.memory.results import Results
from dunnage.engine.rules.placements import placed_on
from dunnage.engine.state import State
from dunnage_schemas.records import WorkloadRecord


def seat(state: State, workloads: Iterable[WorkloadRecord]) -> list[WorkloadRecord]:
    """Place what fits, in a speculation that the caller holds, and return the rest."""
    misfits: set[Shape] = set()
    left = []
    for workload in workloads:
        shape = shape_of(workload)
        if shape not in misfits and (node := state.pipeline.choose(shape)):
            state.put("workloads", workload.name, placed_on(state, workload, node))
        else:
            misfits.add(shape)
            left.append(workload)
    return left


def waiting(state: State) -> list[WorkloadRecord]:
    """The workloads that need room. A successor has its own."""
    return _needy(state, state.backlog.names())


def _needy(state: State, names: Iterable[str]) -> list[WorkloadRecord]:
    return [one for name in names if (one := state.workloads[name]).target is None]


class Demand:
    """It remembers the parked shapes for which no node has the room."""

    def __init__(self) -> None:
        self._hopeless = Results[Shape, None]()

    def hopeful(self, state: State) -> list[WorkloadRecord]:
        """The waiting workloads, less some that would find no node whichever others were seated first."""
        backlog, hopeless = state.backlog, self._hopeless
        hopeless.catch_up(state)
        turns, room, still_parked = [*backlog.pending, *backlog.foreign], Room(state), 0
        for shape, unschedulable in backlog.unschedulable.items():
            if shape not in hopeless.known:
                if room.meets(need := need_of(state, state.workloads[unschedulable[0][-1]])):
                    turns += unschedulable
                    continue
                hopeless.add(shape, None, [need])
            still_parked += 1
        if len(hopeless.known) > still_parked:
            for shape in hopeless.known.keys() - backlog.unschedulable.keys():
                hopeless.drop(shape)
        return _needy(state, (turn[-1] for turn in sorted(turns)))

    def met(self, state: State) -> int:
        """How many waiting workloads have room on the open nodes, less the headroom slots that have none."""
        hopeful = self.hopeful(state) if state.backlog else []
        with state.speculation():
            seated = len(hopeful) - len(seat(state, hopeful))
            short = slots_without_room(state)
            return seated - (len(seat(state, slots(state))) if short is None else short)
