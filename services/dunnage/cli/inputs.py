"""The fleet that `plan` and `apply` are given."""

from collections.abc import Iterator
from pathlib import Path

from dunnage.cli.errors import BadInput
from dunnage.cli.terminal import warn
from dunnage.engine.steps.catalog import policy_faults
from dunnage.files.fleet import read_fleet
from dunnage_schemas.fleetfile import FleetFile
from dunnage_schemas.inbound import MAX_EVENT, encode_event


def given_fleet(file: Path | None, nodes: list[Path] | None, workloads: list[Path] | None) -> FleetFile:
    if not (file or nodes or workloads):
        raise BadInput("give a fleet file, or CSV files with --nodes and --workloads")
    return read_fleet(file, nodes or (), workloads or (), warn=warn, check=_faults)


def _faults(fleet: FleetFile) -> Iterator[tuple[str, str]]:
    too_large = f"this is too large for one event, whose limit is {MAX_EVENT} bytes"
    if fleet.policy:
        yield from ((f"policy.{path}", cause) for path, cause in policy_faults(fleet.policy))
        if len(encode_event(fleet.policy)) > MAX_EVENT:
            yield "policy", too_large
    for key in ("nodes", "workloads", "pools"):
        for number, report in enumerate(getattr(fleet, key)):
            if len(encode_event(report)) > MAX_EVENT:
                yield f"{key}[{number}]", too_large
