"""What Dunnage stores about a rolling maintenance."""

from datetime import datetime
from typing import Literal

from dunnage_schemas.base import Schema

# A node is `due`, is `emptying`, is `out` with the operator, is `returning` until it is ready, and is `done`.
# One that cannot be emptied ends as `stuck`, and one that is not to be maintained after all as `skipped`.
Stage = Literal["due", "emptying", "out", "returning", "done", "stuck", "skipped"]


class Maintenance(Schema, frozen=True, kw_only=True):
    """The maintenance of the nodes that had a label when it began. A fleet has one at a time."""

    key: str
    value: str
    # The most nodes in one wave.
    at_once: int
    # Stopped workloads leave too.
    cold: bool = False
    # When it was last requested. Moves that failed before that hold no workload back.
    revision: int

    @property
    def selection(self) -> str:
        return f"{self.key}={self.value}"


class Turn(Schema, frozen=True, kw_only=True):
    """How far one node has come. It outlasts the node's record, since a node may leave to be reinstalled."""

    node: str
    stage: Stage
    since: datetime
    # Why it was passed over or skipped or, while it is in a wave, what the fleet does without meanwhile.
    reason: str | None = None
    # Whether it was cordoned, or drained by an operator, before its wave. It then stays so afterwards.
    was_cordoned: bool = False
    was_drained: bool = False
