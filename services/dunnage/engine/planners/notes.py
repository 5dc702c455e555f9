"""Turns a plan's obstacles, and the actions of a worker that only observes, into notes."""

from collections.abc import Mapping, Sequence
from typing import assert_never

from dunnage.engine.state import State
from dunnage.engine.state.journal import Reader
from dunnage_schemas import proposals
from dunnage_schemas.proposals import Action, Note, SetNote


def phrase(action: Action) -> tuple[str, str, str]:
    """The kind and name of what an action concerns, and the action in words that can follow "would"."""
    match action:
        case proposals.Place():
            return "workload", action.workload, f"place {action.workload} on {action.node}"
        case proposals.Park():
            return "workload", action.workload, f"find no node for {action.workload}"
        case proposals.Grant():
            return "workload", action.workload, f"grant {action.workload} {action.reserved}"
        case proposals.PlanMove():
            words = f"move {action.workload} from {action.source} to {action.to}: {action.reason}"
            return "workload", action.workload, words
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
        case proposals.Resize():
            change = action.add - len(action.remove) - action.abandon - len(action.machines)
            return "pool", action.pool, f"resize {action.pool} by {change:+}: {action.reason}"
    assert_never(action)


class Notes:
    """One worker's notes. Only what differs from the last call is put into words and compared again."""

    def __init__(self, worker: str) -> None:
        self._worker = worker
        self._reader: Reader | None = None
        self._wanted: dict[str, Note] = {}
        self._obstacles: dict[tuple[str, str], str] = {}
        # The key of each action's note, by the action's identity. The note keeps the action alive.
        self._keys: dict[int, str] = {}
        # The keys under which the state may not have what is wanted.
        self._unsettled: set[str] = set()

    def changes(
        self, state: State, obstacles: Mapping[tuple[str, str], str], proposed: Sequence[Action]
    ) -> list[SetNote]:
        """The proposals that make the notes be exactly these. A note stands while its words do."""
        self._take_obstacles(obstacles)
        self._take_actions(proposed)
        own = state.notes_by_worker.of(self._worker)
        if self._reader is not None and self._reader in state.journal().readers:
            self._unsettled.update(key for table, key in self._reader.read() if table == "notes")
        else:
            self._reader, self._unsettled = Reader(state.journal(), ["notes"]), {*own, *self._wanted}
        changes = []
        for key in sorted(self._unsettled):
            wanted, stored = self._wanted.get(key), state.notes.get(key)
            if (stored is None or stored.text != wanted.text) if wanted else key in own:
                changes.append(SetNote(key=key, note=wanted))
        self._unsettled = {change.key for change in changes}
        return changes

    def _take_obstacles(self, obstacles: Mapping[tuple[str, str], str]) -> None:
        if obstacles == self._obstacles:
            return
        for (about, name), _ in self._obstacles.items() ^ obstacles.items():
            key, text = f"{self._worker}/obstacle/{about}/{name}", obstacles.get((about, name))
            note = None if text is None else Note(worker=self._worker, about=about, name=name, text=text)
            self._want(key, note)
        self._obstacles = dict(obstacles)

    def _take_actions(self, proposed: Sequence[Action]) -> None:
        actions = dict(zip(map(id, proposed), proposed, strict=True))
        for gone in self._keys.keys() - actions.keys():
            self._want(self._keys.pop(gone), None)
        for action in proposed if len(actions) > len(self._keys) else ():
            if id(action) not in self._keys:
                about, name, words = phrase(action)
                key = f"{self._worker}/{action.__struct_config__.tag}/{about}/{name}"
                while key in self._wanted:
                    key += "+"
                self._keys[id(action)] = key
                note = Note(
                    worker=self._worker, about=about, name=name, text=f"would {words}", proposed=action
                )
                self._want(key, note)

    def _want(self, key: str, note: Note | None) -> None:
        self._unsettled.add(key)
        if note is None:
            self._wanted.pop(key, None)
        else:
            self._wanted[key] = note


def note_changes(
    state: State, worker: str, obstacles: Mapping[tuple[str, str], str], proposed: Sequence[Action]
) -> list[SetNote]:
    return Notes(worker).changes(state, obstacles, proposed)
