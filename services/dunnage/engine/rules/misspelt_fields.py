"""Keeps a note on each field that publishers misspell, until the object that showed it is reported again."""

from collections.abc import Mapping

from dunnage.engine.rules import Facts
from dunnage.engine.rules.status import put_note
from dunnage.engine.state import State
from dunnage_schemas.proposals import Note

WORKER = "inbox"
_MOST_NOTES = 20


def review(state: State, event_type: str, name: str, meant: Mapping[str, str]) -> Facts:
    """`meant` has the field that was probably meant, for each misspelt one in an event about `name`."""
    about = event_type.partition(".")[0]
    found = {f"{WORKER}/obstacle/{event_type}/{path}": path for path in meant}
    for key in sorted(state.notes_by_worker.of(WORKER) - found.keys()):
        if (state.notes[key].about, state.notes[key].name) == (about, name):
            yield from put_note(state, key, None)
    for key, path in found.items():
        if key not in state.notes and len(state.notes_by_worker.of(WORKER)) < _MOST_NOTES:
            event = f"{event_type} for {name}" if name else event_type
            text = f"the field {path!r} of {event} is ignored; did you mean {meant[path]!r}?"
            yield from put_note(state, key, Note(worker=WORKER, about=about, name=name, text=text))
