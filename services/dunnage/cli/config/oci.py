"""Puts OCI's instance pools together for the workers, from the settings and Cluster Autoscaler's flags."""

import os
from collections.abc import Mapping, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Annotated

from msgspec import structs
from typer import Option

from dunnage.cli.base.errors import BadInput, Failure
from dunnage.cli.base.terminal import warn
from dunnage.cli.config.settings import FleetEntry
from dunnage.platforms.oci.client import Account
from dunnage.platforms.oci.cluster_autoscaler_config import merged_settings
from dunnage.platforms.oci.resizer import OciResizer
from dunnage.platforms.oci.settings import OciSettings
from dunnage.platforms.oci.surveyor import OciSurveyor
from dunnage.runtime.base.extras import missing_extra
from dunnage.runtime.fleet.ports import Platform

Nodes = Annotated[
    list[str] | None, Option("--nodes", help="An OCI instance pool to scale.", metavar="MIN:MAX:OCID")
]
Discoveries = Annotated[
    list[str] | None,
    Option(
        "--node-group-auto-discovery",
        help="OCI instance pools to scale, by compartmentId, instancepoolTags, min and max.",
        metavar="RULE",
    ),
]
CloudConfig = Annotated[
    Path | None, Option("--cloud-config", help="Cluster Autoscaler's INI file for OCI.", metavar="FILE")
]


def with_flags(
    fleets: Mapping[str, FleetEntry],
    nodes: Sequence[str] | None,
    discoveries: Sequence[str] | None,
    cloud_config: Path | None,
) -> dict[str, FleetEntry]:
    """Returns the fleets with their `oci` settings completed. The flags also choose OCI for a lone fleet."""
    chosen = [name for name, entry in fleets.items() if "oci" in entry.pool_providers]
    if nodes or discoveries or cloud_config:
        chosen = chosen or [name for name, entry in fleets.items() if not entry.pool_providers]
        if len(chosen) != 1:
            fix = f"choose one with --fleet: {', '.join(chosen)}" if chosen else "set poolProviders: [oci]"
            raise BadInput(
                f"--nodes, --node-group-auto-discovery and --cloud-config are for one fleet; {fix}"
            )
    for name in sorted(fleets.keys() - chosen):
        if fleets[name].oci:
            warn(f"the fleet {name} has oci settings, which are unused without poolProviders: [oci]")
    whole, owners = dict(fleets), dict[str, str]()
    for name in chosen:
        try:
            settings = merged_settings(
                fleets[name].oci or OciSettings(),
                os.environ,
                warn,
                nodes=nodes or (),
                discoveries=discoveries or (),
                cloud_config=cloud_config,
            )
            whole[name] = structs.replace(fleets[name], pool_providers=("oci",), oci=settings)
        except ValueError as error:
            raise BadInput(f"the fleet {name}: {error}") from None
        for pool in settings.pools:
            if owners.setdefault(pool.id, name) != name:
                raise BadInput(f"the fleets {owners[pool.id]} and {name} both scale the pool {pool.id}")
    if chosen and (advice := missing_extra("oci", "OCI")):
        raise Failure(advice)
    return whole


def with_pools(platform: Platform, settings: OciSettings) -> Platform:
    account = Account(settings)
    return replace(platform, pools=OciResizer(account), surveyor=OciSurveyor(account))
