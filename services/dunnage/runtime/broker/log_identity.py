"""What a log's stream says of itself in its description: which log it is, and whether it is damaged.

Every fact's message id starts with its log's identity, so Redis, the checkpoints and each follower know
which log their copy came from. A log of format 1 may have the empty identity.
"""

from collections.abc import Iterable
from time import time_ns
from uuid import uuid4

from msgspec import DecodeError, Struct
from nats.js import api

from dunnage.runtime.base.tasks import Interrupted
from dunnage.runtime.broker.tail import Tip
from dunnage_schemas.codec import decode, encode

_TIME_DIGITS = 12


class Damaged(Interrupted):
    """What NATS stores of the fleet is not all that it acknowledged."""

    def __init__(self, cause: str) -> None:
        super().__init__(f"the fleet is stopped, because {cause}; `dunnage recover` mends that")
        self.cause = cause


class Label(Struct, frozen=True, omit_defaults=True):
    identity: str = ""
    # An operator made it with `restore` or `recover`, so copies of any earlier log are merely out of date.
    restored: bool = False
    # While this is set, the stream takes no facts.
    damage: str | None = None

    def __str__(self) -> str:
        return encode(self).decode()


def label_of(config: api.StreamConfig) -> Label:
    """The description may also be an operator's own words."""
    try:
        return decode((config.description or "{}").encode(), Label)
    except DecodeError:
        return Label()


def new_identity(earlier: Iterable[str] = ()) -> str:
    """Identities sort by age. This one sorts after the given ones, whatever the clock says."""
    made = max([time_ns() // 10**6, *(int(identity[:_TIME_DIGITS] or "0", 16) + 1 for identity in earlier)])
    return f"{made:0{_TIME_DIGITS}x}{uuid4().hex[:8]}"


def message_id(identity: str, attempt: str, place: int) -> str:
    return f"{identity}.{attempt}-{place}"


def identity_in(tip: Tip) -> str:
    return tip.id.rpartition(".")[0]


def has_identity(tip: Tip) -> bool:
    """Whether the build that logged a fact knew of identities, if only of the empty one."""
    return "." in tip.id


def is_superseded(tip: Tip, label: Label) -> bool:
    return label.restored and identity_in(tip) < label.identity


def lost_end(end: int, witness: str, revision: int) -> str:
    return f"the log has lost its end: it stops at revision {end}, and {witness} has {revision}"


def contradiction(info: api.StreamInfo, tip: Tip, witness: str) -> str | None:
    """Say what is lost, given that the log lacks the last fact of a copy. None means that the copy is old."""
    label, stored, theirs = label_of(info.config), info.state, identity_in(tip)
    if is_superseded(tip, label):
        return None
    if not stored.last_seq or (theirs and label.identity and theirs != label.identity):
        return f"the log was deleted or replaced: {witness} has revision {tip.revision} of another"
    if tip.revision > stored.last_seq:
        return lost_end(stored.last_seq, witness, tip.revision)
    if not stored.messages:
        return "the log was purged"
    if tip.revision >= stored.first_seq:
        place = f"at revision {tip.revision}"
        return f"the log has lost facts: {place} it no longer has the one that {witness} has"
    return None
