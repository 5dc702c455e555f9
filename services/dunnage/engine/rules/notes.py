"""Raises and clears the workers' notes."""

from dunnage.engine.rules import Facts
from dunnage.engine.state import State
from dunnage_schemas.facts import (
    Changes,
    NoteCleared,
    NoteRaised,
)
from dunnage_schemas.proposals import SetNote


def set_note(state: State, proposal: SetNote) -> Facts:
    note, changes = proposal.note, Changes(notes={proposal.key: proposal.note})
    if note == state.notes.get(proposal.key):
        return
    if note is None:
        yield NoteCleared(changes=changes)
    else:
        yield NoteRaised(
            worker=note.worker, text=note.text, proposed=note.proposed is not None, changes=changes
        )
