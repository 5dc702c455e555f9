"""The settings that every fleet has, whatever its platform."""

from typing import Literal

from dunnage_schemas.base import Schema
from dunnage_schemas.model import Pool
from dunnage_schemas.policy import Policy
from dunnage_schemas.quantities import Duration

Mode = Literal["off", "observe", "act"]


class Modes(Schema, frozen=True, kw_only=True):
    """Whatever disturbs workloads, changes nodes or spends money starts out only observing."""

    scheduler: Mode = "act"
    descheduler: Mode = "observe"
    overcommit: Mode = "observe"
    packleft: Mode = "observe"
    autoscaler: Mode = "observe"


class FleetSettings(Schema, frozen=True, kw_only=True):
    # Both are logged when they differ from what the settings last gave.
    policy: Policy | None = None
    pools: tuple[Pool, ...] = ()
    modes: Modes = Modes()
    stale_after: Duration | None = None
    # How long a placement request waits for its decision.
    request_timeout: Duration = Duration(seconds=10)
