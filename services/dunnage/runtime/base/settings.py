"""The settings that every fleet has, whatever its platform."""

import re
from typing import Annotated, Literal

from msgspec import Meta

from dunnage_schemas.base import Name, Schema
from dunnage_schemas.model import Pool
from dunnage_schemas.policy import Policy
from dunnage_schemas.quantities import Duration

Mode = Literal["off", "observe", "act"]
_GAUGE_LABELS = ("fleet", "node", "resource", "field", "group", "assignment", "state")


class Modes(Schema, frozen=True, kw_only=True):
    """Each worker's mode. Whatever disturbs workloads, changes nodes or spends money starts in `observe`."""

    scheduler: Mode = "act"
    descheduler: Mode = "observe"
    overcommit: Mode = "observe"
    packleft: Mode = "observe"
    autoscaler: Mode = "observe"
    # This is no worker. It says whether the descheduler restarts the workloads of fenced nodes.
    evacuation: Mode = "observe"

    def of(self, worker: str) -> Mode:
        """Return a worker's mode. A worker that has no such setting always acts."""
        return getattr(self, worker, "act")


class NodeMetrics(Schema, frozen=True, kw_only=True):
    # This maps each extra label of the gauges to the node label that gives its value.
    labels: dict[str, Name] = {}

    def __post_init__(self) -> None:
        for label in self.labels:
            if label in _GAUGE_LABELS or not re.fullmatch(r"(?!__)[A-Za-z_][A-Za-z0-9_]*", label):
                raise ValueError(
                    f"{label!r} cannot name a metric's label; use letters, digits and _, "
                    f"and none of {', '.join(_GAUGE_LABELS)}"
                )


class Retention(Schema, frozen=True, kw_only=True):
    """A fact may go once it is behind a checkpoint, and is older than `age` or not among the last `facts`."""

    age: Duration = Duration(days=7)
    facts: Annotated[int, Meta(ge=10)] = 2_000_000
    checkpoint_every: Annotated[int, Meta(ge=10)] = 50_000

    def __post_init__(self) -> None:
        if not self.age:
            raise ValueError("the age must be more than 0")


class FleetSettings(Schema, frozen=True, kw_only=True):
    # The policy and the pools are logged when they differ from what the settings last gave.
    policy: Policy | None = None
    pools: tuple[Pool, ...] = ()
    modes: Modes = Modes()
    stale_after: Duration | None = None
    # How long a placement request waits for its decision.
    request_timeout: Duration = Duration(seconds=10)
    retention: Retention = Retention()
    # This turns on gauges for each node, which a large fleet may not want.
    node_metrics: NodeMetrics | None = None
