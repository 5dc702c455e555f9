"""Reads a trace, which is a CSV file of workloads with the times at which they come and go."""

from pathlib import Path
from typing import NamedTuple

from dunnage.files.documents import collector_paused
from dunnage.files.errors import BadFile, Place, Warn
from dunnage.files.tables.records import read_workloads
from dunnage_schemas.model import Workload


class Stay(NamedTuple):
    """A workload and its time in the fleet, in seconds. With no end it outlasts the trace."""

    workload: Workload
    start: float
    end: float | None


def read_trace(path: Path, *, warn: Warn) -> list[Stay]:
    """Returns the stays of a workloads CSV, by start and then in file order."""
    with collector_paused():
        records = read_workloads(path, warn, as_trace=True)
    lines: dict[str, int] = {}
    for record in records:
        name = record.value.name
        if (first := lines.setdefault(name, record.line)) != record.line:
            raise BadFile(
                path, Place(record.line), f"there is already a workload named {name!r}, on line {first}"
            )
    stays = (Stay(record.value, record.start or 0.0, record.end) for record in records)
    return sorted(stays, key=lambda stay: stay.start)
