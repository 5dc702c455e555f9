"""Describes what is simulated: a fleet, the workloads that come and go, and how long things take."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

from msgspec import Struct
from msgspec.structs import replace

from dunnage.files.tables.records import Stay
from dunnage.simulation.conduct import Conduct
from dunnage_schemas.base import Schema
from dunnage_schemas.fleetfile import FleetFile
from dunnage_schemas.model import Workload


class Timing(Struct, frozen=True, kw_only=True, rename="camel"):
    """The times of a run, in seconds."""

    # When the run ends.
    until: float
    boot_time: float = 120
    move_time: float = 60
    # From a placement until the workload is seen to run, before which it cannot be moved or resized.
    start_time: float = 0
    # Between passes of every planner but the scheduler.
    interval: float = 60


class Sighting(Schema, frozen=True, kw_only=True):
    """A workload that was already on its node when it was first seen."""

    workload: Workload
    # All that was then reserved on that node, unless the node was unknown.
    crowd: dict[str, int] | None


class Expendable(Schema, frozen=True, kw_only=True):
    """A workload that does not come back after an eviction."""

    name: str


class Cue(NamedTuple):
    """An inbound event or one of the two above, and its time."""

    seconds: float
    report: Schema


@dataclass(frozen=True, slots=True)
class Scenario:
    # Its workloads and policy are not read.
    fleet: FleetFile
    # These are sorted by start, and none starts after the end of the run.
    stays: Sequence[Stay]
    timing: Timing
    # These come from a log, in order. A log starts from a real state, so they need no warm-up.
    cues: Sequence[Cue] = ()
    # Without this, every worker acts throughout at its interval, and no move fails.
    conduct: Conduct | None = None


def last_moment(trace: Sequence[Stay]) -> float:
    """The trace's last time, if no job had to wait."""
    return max((stay.end or stay.start + (stay.duration or 0) for stay in trace), default=0.0)


def scenario_of(fleet: FleetFile, trace: Sequence[Stay], timing: Timing) -> Scenario:
    """The fleet's own workloads stay throughout. Only what is there at the start can be on a given node."""
    nodes = {node.name for node in fleet.nodes}
    stays = []
    for stay in (*(Stay(workload, 0.0, None) for workload in fleet.workloads), *trace):
        if stay.start <= timing.until:
            node = stay.workload.node if stay.start == 0 and stay.workload.node in nodes else None
            stays.append(stay._replace(workload=replace(stay.workload, node=node, migrating=False)))
    return Scenario(fleet, sorted(stays, key=lambda stay: stay.start), timing)
