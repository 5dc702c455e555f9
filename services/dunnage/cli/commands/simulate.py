"""`simulate`: runs a trace through the planners on a virtual clock, with no servers."""

from functools import partial
from pathlib import Path
from typing import Annotated

from msgspec.structs import replace
from typer import Argument, Option

from dunnage.cli.base.errors import BadInput, Failure
from dunnage.cli.base.options import Columns, Format, NodeTables, Output
from dunnage.cli.base.terminal import plain, print_json, warn
from dunnage.cli.config.inputs import given_fleet
from dunnage.cli.output.comparison import (
    check_passes,
    named_policies,
    print_comparison,
    seconds_of,
    with_progress,
)
from dunnage.engine.model.wording import counted
from dunnage.engine.scoring.steps.catalog import PIPELINES
from dunnage.files.errors import BadFile
from dunnage.files.tables.header import Renames
from dunnage.files.tables.records import Stay, read_trace
from dunnage.simulation.report import html_report
from dunnage.simulation.results import Comparison, Result
from dunnage.simulation.run import Run
from dunnage.simulation.scenario import Scenario, Timing, last_moment, scenario_of
from dunnage.simulation.summary import rows
from dunnage_schemas.fleetfile import FleetFile
from dunnage_schemas.policy import Policy

_MAX_SECONDS = 3650 * 86400


def simulate(
    trace: Annotated[
        Path, Argument(help="A CSV file of workloads with start, and end or duration.", metavar="TRACE")
    ],
    fleet_file: Annotated[
        Path | None, Option(help="The nodes, pools and default policy.", metavar="FILE")
    ] = None,
    nodes: NodeTables = None,
    columns: Columns = None,
    policy: Annotated[
        list[str] | None,
        Option(help=f"A policy file, or one of {', '.join(PIPELINES)}. Repeat to compare.", metavar="FILE"),
    ] = None,
    boot_time: Annotated[str, Option(help="How long a new node takes.", metavar="TIME")] = "2m",
    move_time: Annotated[str, Option(help="How long a move takes.", metavar="TIME")] = "1m",
    interval: Annotated[
        str, Option(help="Between passes of every planner but the scheduler.", metavar="TIME")
    ] = "1m",
    until: Annotated[
        str | None,
        Option(help="When to stop. By default, when the trace and its jobs are over.", metavar="TIME"),
    ] = None,
    html: Annotated[Path | None, Option(help="Also write a report with charts.", metavar="FILE")] = None,
    output: Output = Format.table,
) -> None:
    """Run a trace through the engine on a virtual clock, and compare policies. Needs no servers."""
    if not (fleet_file or nodes):
        raise BadInput("give the pools or nodes to run on, with --fleet-file or --nodes")
    fleet = given_fleet(fleet_file, nodes, None, renames := Renames(columns or ()))
    if not (fleet.nodes or fleet.pools):
        raise BadInput("the fleet has no nodes and no pools, so nothing could run")
    default = fleet.policy or Policy()
    policies = named_policies(policy or []) or {default.pipeline: default}
    if html:
        _check_report_path(html, [trace, fleet_file, *(nodes or ()), *map(Path, policy or ())])
    stays = _stays(trace, fleet, renames)
    timing = Timing(
        until=last_moment(stays) if until is None else seconds_of("--until", until, positive=True),
        boot_time=seconds_of("--boot-time", boot_time),
        move_time=seconds_of("--move-time", move_time),
        interval=seconds_of("--interval", interval, positive=True),
    )
    _check_length(trace, timing)
    scenario = scenario_of(fleet, stays, timing)
    if until is None and any(stay.duration is not None for stay in stays):
        timing, results = _until_jobs_are_done(scenario, policies)
    else:
        results = [
            with_progress(name, timing, partial(Run(scenario, candidate).result, name, timing.until))
            for name, candidate in policies.items()
        ]
    comparison = Comparison(plain(trace.name), len(scenario.stays), timing, results)
    if output == Format.json:
        print_json(comparison)
    else:
        print_comparison(comparison, rows(comparison))
    if html:
        try:
            html.write_text(html_report(comparison), encoding="utf-8")
        except OSError as error:
            raise Failure(f"the report cannot be written to {html}: {error.strerror}") from None


def _until_jobs_are_done(scenario: Scenario, policies: dict[str, Policy]) -> tuple[Timing, list[Result]]:
    """Every run lasts as long as the one whose jobs take the longest."""
    runs = {name: Run(scenario, policy) for name, policy in policies.items()}
    until = max(with_progress(name, scenario.timing, run.finish_jobs) for name, run in runs.items())
    return replace(scenario.timing, until=until), [run.result(name, until) for name, run in runs.items()]


def _stays(trace: Path, fleet: FleetFile, renames: Renames) -> list[Stay]:
    stays = read_trace(trace, warn=warn, renames=renames)
    renames.check_all_used()
    if not stays:
        raise BadFile(trace, "", "there are no workloads in it")
    if shared := {workload.name for workload in fleet.workloads} & {stay.workload.name for stay in stays}:
        raise BadFile(trace, "", f"the fleet file also has a workload named {min(shared)!r}")
    known = {None, *(node.name for node in fleet.nodes)}
    misplaced = [workload for workload in fleet.workloads if workload.node not in known]
    misplaced += [
        workload for workload, start, *_ in stays if workload.node not in known or (workload.node and start)
    ]
    if misplaced:
        warn(
            f"ignoring the node of {counted(len(misplaced), 'workload')}, such as {misplaced[0].name}: "
            "it counts only at the start, and only if the fleet lists it"
        )
    return stays


def _check_length(trace: Path, timing: Timing) -> None:
    if timing.until < 0.001:
        raise BadFile(trace, "", "it has no start or end after 0; add some, or give --until")
    if timing.until > _MAX_SECONDS:
        raise BadFile(trace, "", "it lasts over ten years; times are seconds from the start of the trace")
    check_passes(timing)


def _check_report_path(html: Path, inputs: list[Path | None]) -> None:
    """Refuses a bad path before the run, which may be long."""
    if html.is_dir() or not html.parent.is_dir():
        raise BadInput(f"--html {html}: give the name of a file in a folder that exists")
    if html.exists() and any(path and path.exists() and html.samefile(path) for path in inputs):
        raise BadInput(f"--html {html}: the report would overwrite an input")
