"""The rules for a fleet's status, such as an operator's pause, and for the workers' notes."""

from collections.abc import Mapping
from datetime import datetime

from msgspec.structs import replace

from dunnage.engine.rules import Facts
from dunnage.engine.state import State
from dunnage_schemas.facts import CURRENT, Changes, NoteCleared, NoteRaised, StatusChanged
from dunnage_schemas.inbound import PauseRequest, ResumeRequest
from dunnage_schemas.proposals import Note, SetNote
from dunnage_schemas.records import Status

LEDGER = "ledger"


def set_status(state: State, status: Status, reason: str) -> Facts:
    if status != state.tables["status"].get(CURRENT):
        yield StatusChanged(reason=reason, changes=Changes(status={CURRENT: status}))


def pause(state: State, request: PauseRequest | ResumeRequest, _now: datetime) -> Facts:
    paused = isinstance(request, PauseRequest)
    if state.status.paused != paused:
        reason = "an operator paused the fleet" if paused else "an operator resumed the fleet"
        yield from set_status(state, replace(state.status, paused=paused), reason)


def set_note(state: State, proposal: SetNote, _now: datetime) -> Facts:
    return put_note(state, proposal.key, proposal.note)


def put_note(state: State, key: str, note: Note | None) -> Facts:
    changes = Changes(notes={key: note})
    if note == state.notes.get(key):
        return
    if note is None:
        yield NoteCleared(changes=changes)
    else:
        proposed = note.proposed is not None
        yield NoteRaised(worker=note.worker, text=note.text, proposed=proposed, changes=changes)


def set_obstacles(state: State, about: str, texts: Mapping[str, str]) -> Facts:
    """Make the ledger's own notes about one kind of thing be these, by the name of each thing."""
    prefix = f"{LEDGER}/obstacle/{about}/"
    wanted = {
        prefix + name: Note(worker=LEDGER, about=about, name=name, text=text) for name, text in texts.items()
    }
    stored = {key for key in state.notes_by_worker.of(LEDGER) if key.startswith(prefix)}
    for key in sorted(stored | wanted.keys()):
        yield from put_note(state, key, wanted.get(key))
