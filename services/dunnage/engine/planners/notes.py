"""Turns a plan's obstacles, and the actions of a worker that only observes, into notes."""

from collections.abc import Mapping, Sequence
from typing import assert_never

from dunnage.engine.state import State
from dunnage_schemas import proposals
from dunnage_schemas.proposals import Action, Note, SetNote
from dunnage_schemas.records import DEAD_NODE


def phrase(action: Action) -> tuple[str, str, str]:
    """The kind and name of what an action concerns, and the action in words that can follow "would"."""
    match action:
        case proposals.Place():
            return "workload", action.workload, f"place {action.workload} on {action.node}"
        case proposals.Park():
            return "workload", action.workload, f"find no node for {action.workload}"
        case proposals.Grant():
            return "workload", action.workload, f"grant {action.workload} {action.reserved}"
        case proposals.PlanMove() if action.cause == DEAD_NODE:
            return "workload", action.workload, f"restart {action.workload} on {action.to}: {action.reason}"
        case proposals.PlanMove():
            words = f"move {action.workload} from {action.source} to {action.to}: {action.reason}"
            return "workload", action.workload, words
        case proposals.AtomicPlan():
            words = " and ".join(phrase(part)[2] for part in action.actions)
            return "workload", action.actions[0].workload, f"{words}, all at once: {action.reason}"
        case proposals.FreeRoom():
            first, *others = action.spots
            whom = f"{first.workload} and {len(others)} more of its gang" if others else first.workload
            return "workload", first.workload, f"keep room on {first.node} for {whom}: {action.reason}"
        case proposals.Disband():
            return "workload", action.workload, f"evict the gang of {action.workload}, which cannot start"
        case proposals.StartMove():
            return "move", action.id, f"start the move {action.id}"
        case proposals.SetRatios():
            ratios = ", ".join(f"{name} {ratio:g}" for name, ratio in action.ratios.items())
            return "node", action.node, f"set the overcommit of {action.node} to {ratios or 'what it was'}"
        case proposals.SetMarks():
            marks = ", ".join(
                f"{group}: {' '.join(filter(None, (mark.assignment, mark.pack_left)))}"
                for group, mark in action.marks.items()
            )
            return "node", action.node, f"mark {action.node} ({marks or 'no marks'})"
        case proposals.Close():
            return "node", action.node, f"close {action.node}: {action.drain.reason}"
        case proposals.Reopen():
            return "node", action.node, f"reopen {action.node}: {action.reason}"
        case proposals.AdvanceTurn():
            return "node", action.node, f"take {action.node} to the stage {action.stage} of the maintenance"
        case proposals.Resize():
            change = action.add - len(action.remove) - action.abandon - len(action.machines)
            return "pool", action.pool, f"resize {action.pool} by {change:+}: {action.reason}"
        case proposals.Reserve():
            pool = action.party.pool
            return "pool", pool, f"reserve room on a new node of {pool} for {', '.join(action.workloads)}"
    assert_never(action)


def note_changes(
    state: State, worker: str, obstacles: Mapping[tuple[str, str], str], proposed: Sequence[Action]
) -> list[SetNote]:
    """The proposals that make a worker's notes be exactly these. A note stands while its words do."""
    wanted = {
        f"{worker}/obstacle/{about}/{name}": Note(worker=worker, about=about, name=name, text=text)
        for (about, name), text in obstacles.items()
    }
    # A reservation only follows from the resize before it.
    for action in (action for action in proposed if not isinstance(action, proposals.Reserve)):
        about, name, words = phrase(action)
        key = f"{worker}/{action.__struct_config__.tag}/{about}/{name}"
        while key in wanted:
            key += "+"
        wanted[key] = Note(worker=worker, about=about, name=name, text=f"would {words}", proposed=action)
    stored = state.notes
    changed = [key for key, note in wanted.items() if key not in stored or stored[key].text != note.text]
    cleared = state.notes_by_worker.of(worker) - wanted.keys()
    return [SetNote(key=key, note=wanted.get(key)) for key in sorted((*changed, *cleared))]
