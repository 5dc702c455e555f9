"""`check`: reads settings, manifests and fleet files as the workers would, and tries what they name."""

from pathlib import Path
from typing import Annotated

from typer import Argument, Option

from dunnage.cli.base.errors import BadInput
from dunnage.cli.base.options import Config, FleetName
from dunnage.cli.base.terminal import print_error, say, warn
from dunnage.cli.config.inputs import given_fleet
from dunnage.cli.config.settings import Settings, read_settings
from dunnage.engine.model.wording import counted
from dunnage.files.errors import STANDARD_INPUT, BadFile
from dunnage.files.syntax import parse_documents
from dunnage.platforms.openstack.cortex.sources import read_files
from dunnage_schemas.fleetfile import FleetFile


def check(
    files: Annotated[
        list[Path] | None,
        Argument(
            help="Pipeline manifests, folders of them or - for standard input; settings; fleet files.",
            metavar="FILE...",
        ),
    ] = None,
    live: Annotated[
        bool, Option("--live", help="Also try the credentials and servers, and ask the api. Writes nothing.")
    ] = False,
    url: Annotated[
        str | None, Option(help="The api that --live asks, if not the one at the settings' `http`.")
    ] = None,
    config: Config = None,
    fleet: FleetName = None,
) -> None:
    """Check settings, Cortex pipelines and fleet files, and with --live the systems that they name."""
    if url and not live:
        raise BadInput("--url is for --live")
    if not (files or config or live):
        raise BadInput("give files to check, settings with -c, or --live")
    kinds = {path: _kind(path) for path in files or ()}
    settings_files = [*filter(None, [config]), *(path for path, kind in kinds.items() if kind is Settings)]
    if live and len(settings_files) > 1:
        raise BadInput("--live takes one settings file")
    faults, lacks_hypervisors = 0, False
    for path in (path for path, kind in kinds.items() if kind is FleetFile):
        read = given_fleet(path, None, None)
        nodes, workloads = counted(len(read.nodes), "node"), counted(len(read.workloads), "workload")
        say(f"ok: {path} has {nodes} and {workloads}")
    settings = read_settings(None)
    for path in settings_files:
        settings = read_settings(path)
        say(f"ok: {path} has the settings of {', '.join(settings.served(fleet))}")
        for entry in settings.served(fleet).values():
            paths = [Path(name) for name in entry.cortex.pipelines] if entry.cortex else []
            faults += _check_pipelines(paths, entry.lacks_hypervisors)
            lacks_hypervisors |= entry.lacks_hypervisors
    # Manifests that are given beside settings are taken to be for their fleets.
    faults += _check_pipelines([path for path, kind in kinds.items() if kind is None], lacks_hypervisors)
    if faults:
        raise BadInput(f"{counted(faults, 'fault')} in the pipelines")
    if live:
        # Imported here, so that checking files loads no client.
        from dunnage.cli.support.live_checks import run_live_checks

        run_live_checks(settings, fleet, url)


def _kind(path: Path) -> type[Settings] | type[FleetFile] | None:
    """Tells settings from fleet files by their keys. Any other file gives None, and is read as manifests."""
    try:
        trees = [] if path == STANDARD_INPUT else [document.tree for document in parse_documents(path)]
    except BadFile:
        return None
    keys = {key for tree in trees if isinstance(tree, dict) for key in tree}
    for kind in () if "kind" in keys else (Settings, FleetFile):
        if not keys.isdisjoint(kind.__struct_encode_fields__):
            return kind
    return None


def _check_pipelines(paths: list[Path], lacks_hypervisors: bool) -> int:
    """Prints the result for each pipeline, and returns the number of faults."""
    reading = read_files(paths).without_hypervisors() if lacks_hypervisors else read_files(paths)
    for warning in reading.warnings:
        warn(warning)
    for manifest in reading.manifests:
        say(f"ok: the pipeline {manifest.name} loads")
    for fault in reading.faults.values():
        print_error(fault)
    return len(reading.faults)
