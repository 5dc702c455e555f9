"""Applies what the options of `plan` assume about a fleet, and reads its prices."""

from collections.abc import Sequence
from pathlib import Path
from typing import Annotated

from msgspec import Meta
from msgspec.structs import replace

from dunnage.cli.base.errors import BadInput
from dunnage.cli.base.terminal import warn
from dunnage.engine.model.wording import counted
from dunnage.engine.planners.prices import PRICE_LABEL, TYPE_LABELS, Prices, instance_type, is_price
from dunnage.files.documents import read_document
from dunnage.files.errors import suggest
from dunnage.files.scalars import NUMBER
from dunnage_schemas.fleetfile import FleetFile
from dunnage_schemas.policy import Policy

_PriceFile = dict[str, Annotated[float, Meta(ge=0, le=1e12)]]


def consolidating(fleet: FleetFile) -> FleetFile:
    return replace(fleet, policy=replace(fleet.policy or Policy(), consolidate=True))


def all_migratable(fleet: FleetFile) -> FleetFile:
    """A workload stays as it is if it is a daemon, or if the input says what pins it."""
    workloads = (
        workload if workload.pinned or workload.daemon else replace(workload, migratable=True)
        for workload in fleet.workloads
    )
    return replace(fleet, workloads=tuple(workloads))


def overcommitted(fleet: FleetFile, given: Sequence[str]) -> FleetFile:
    """Gives every node these ratios, written like `cpu=4`, in place of its own."""
    ratios, offered = {}, {resource for node in fleet.nodes for resource in node.capacity}
    for written in given:
        resource, _, ratio = written.partition("=")
        if not (NUMBER.fullmatch(ratio) and 1 <= float(ratio) <= 1000):
            raise BadInput(f"--overcommit {written}: write a resource and a ratio from 1 to 1000, like cpu=4")
        if resource not in offered:
            cause = f"no node has {resource!r} in its capacity{suggest(resource, offered)}"
            raise BadInput(f"--overcommit {written}: {cause}")
        ratios[resource] = float(ratio)
    nodes = (
        replace(
            node, overcommit=node.overcommit | {key: ratios[key] for key in ratios.keys() & node.capacity}
        )
        for node in fleet.nodes
    )
    return replace(fleet, nodes=tuple(nodes))


def read_prices(path: Path | None, fleet: FleetFile) -> Prices:
    """Reads the prices by instance type, and warns of the nodes whose price cannot be found or read."""
    if bad := [node for node in fleet.nodes if not is_price(node.labels.get(PRICE_LABEL, "0"))]:
        first = f"{bad[0].labels[PRICE_LABEL]!r} on {bad[0].name}"
        warn(f"{PRICE_LABEL} is ignored on {counted(len(bad), 'node')}, since it is no number: {first}")
    if path is None:
        return {}
    prices: Prices = read_document(path, _PriceFile, warn=warn)
    types = {instance_type(node.labels) for node in fleet.nodes} | {pool.shape for pool in fleet.pools}
    if not any(types):
        warn(f"no node has an instance type for the prices of {path}; give them the label {TYPE_LABELS[0]}")
    elif missing := sorted(name for name in types if name and name not in prices):
        warn(f"{path} has no price for {', '.join(missing):.300}")
    return prices
