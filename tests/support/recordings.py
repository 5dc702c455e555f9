"""Compares what this build shows with what an earlier build was recorded to show."""

from dunnage.runtime.admin import views
from dunnage_schemas.codec import to_builtins


def covers(found, recorded):
    """Whether all that was recorded is still there. Fields may have been added."""
    if isinstance(recorded, dict):
        return all(key in found and covers(found[key], value) for key, value in recorded.items())
    if isinstance(recorded, list):
        return len(found) == len(recorded) and all(map(covers, found, recorded))
    return found == recorded


def shown(state, kind):
    """What `get KIND -o json` prints."""
    records, view = views.listing(state, kind)
    return to_builtins(list(map(view, records)))
