"""The rules for a fleet's status, such as an operator's pause, and for the workers' notes."""

from datetime import datetime

from msgspec.structs import replace

from dunnage.engine.rules import Facts
from dunnage.engine.state import State
from dunnage_schemas.facts import CURRENT, Changes, NoteCleared, NoteRaised, StatusChanged
from dunnage_schemas.inbound import PauseRequest, ResumeRequest
from dunnage_schemas.proposals import SetNote
from dunnage_schemas.records import Status


def set_status(state: State, status: Status, reason: str) -> Facts:
    if status != state.tables["status"].get(CURRENT):
        yield StatusChanged(reason=reason, changes=Changes(status={CURRENT: status}))


def pause(state: State, request: PauseRequest | ResumeRequest, _now: datetime) -> Facts:
    paused = isinstance(request, PauseRequest)
    if state.status.paused != paused:
        reason = "an operator paused the fleet" if paused else "an operator resumed the fleet"
        yield from set_status(state, replace(state.status, paused=paused), reason)


def set_note(state: State, proposal: SetNote, _now: datetime) -> Facts:
    note, changes = proposal.note, Changes(notes={proposal.key: proposal.note})
    if note == state.notes.get(proposal.key):
        return
    if note is None:
        yield NoteCleared(changes=changes)
    else:
        proposed = note.proposed is not None
        yield NoteRaised(worker=note.worker, text=note.text, proposed=proposed, changes=changes)
