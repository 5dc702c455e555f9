"""`maintain`: begins, follows and steers a rolling maintenance."""

from contextlib import nullcontext
from typing import Annotated

from typer import Argument, Option

from dunnage.cli.base.errors import BadInput, Failure
from dunnage.cli.base.options import AtOnce, Config, FleetName, Format, Output
from dunnage.cli.base.terminal import print_json, print_table, say, warn
from dunnage.cli.config.client import current_state, request, with_fleet
from dunnage.cli.support.hooks import Hooks
from dunnage.cli.support.maintenance import maintenance_request
from dunnage.cli.support.maintenance_run import MaintenanceRun
from dunnage.engine.model.wording import counted
from dunnage.engine.rules.maintenance import at_stage, progress_of, waiting_for
from dunnage.engine.state import State
from dunnage.runtime.admin.log_range import format_time
from dunnage.runtime.fleet.handles import Fleet
from dunnage.runtime.fleet.lease import alone, is_held
from dunnage_schemas.inbound import MaintenanceEnd, MaintenanceReport, MaintenanceRequest


def maintain(
    selection: Annotated[str | None, Argument(help="The nodes' label.", metavar="[KEY=VALUE]")] = None,
    run: Annotated[
        str | None,
        Option(
            help="Run this for each empty node, with its name added; exit 0 gives it back.", metavar="CMD"
        ),
    ] = None,
    at_once: AtOnce = None,
    cold: Annotated[bool | None, Option("--cold/--no-cold", help="Move stopped workloads too.")] = None,
    detach: Annotated[bool, Option("--detach", help="Begin it, and return at once.")] = False,
    done: Annotated[list[str] | None, Option(help="Give this node back.", metavar="NODE")] = None,
    skip: Annotated[list[str] | None, Option(help="Go on without this node.", metavar="NODE")] = None,
    status: Annotated[bool, Option("--status", help="Show how far each node has come.")] = False,
    cancel: Annotated[bool, Option("--cancel", help="End it. Nodes that are out stay drained.")] = False,
    output: Output = Format.table,
    config: Config = None,
    fleet: FleetName = None,
) -> None:
    """Empty the nodes with a label, by default one at a time, and hand each over for maintenance."""
    if [selection is not None, bool(done or skip), status, cancel].count(True) != 1:
        raise BadInput("give one of KEY=VALUE, --done or --skip, --status and --cancel")
    if selection is None and (run is not None or at_once or cold is not None or detach):
        raise BadInput("--run, --at-once, --cold and --detach go with KEY=VALUE")
    if detach and run is not None:
        raise BadInput("--run needs this command to keep running, so it does not go with --detach")
    if output == Format.json and not status:
        raise BadInput("-o json goes with --status")
    if selection is not None:
        asked, hooks = maintenance_request(selection, at_once, cold), None if run is None else Hooks(run)
        with_fleet(config, fleet, lambda fleet: _run(fleet, asked, hooks, detach=detach))
    elif status:
        _print_status(current_state(config, fleet), output)
    elif cancel:
        with_fleet(config, fleet, _cancel)
    else:
        reports = [MaintenanceReport(node=node, outcome="done") for node in done or ()]
        reports += [MaintenanceReport(node=node, outcome="skipped") for node in skip or ()]
        with_fleet(config, fleet, lambda fleet: _report(fleet, reports))


async def _run(fleet: Fleet, asked: MaintenanceRequest, hooks: Hooks | None, *, detach: bool) -> None:
    async with alone(fleet, "maintain") if hooks else nullcontext(True) as is_alone:
        if not is_alone:
            raise Failure("another `dunnage maintain --run` is at work on this fleet")
        state = await request(fleet, asked, f"cannot maintain {asked.selection}")
        if roll := state.status.maintenance:
            say(f"The maintenance of {roll.selection} has {progress_of(state)}.")
            say(f"It takes {counted(roll.at_once, 'node')} at a time, and keeps its progress if you leave.")
        if not await is_held(fleet, "descheduler"):
            warn("no descheduler is running, so nothing happens until one does")
        if not detach:
            await _conclude(fleet, asked, await MaintenanceRun(fleet, asked.selection, hooks).follow())


async def _conclude(fleet: Fleet, asked: MaintenanceRequest, state: State) -> None:
    if stuck := at_stage(state, "stuck"):
        raise Failure(
            f"{counted(len(stuck), 'node')} of {asked.selection} cannot be emptied:",
            *(f"{name}: {state.turns[name].reason}" for name in stuck),
            "Repeat the command to try only those again, or use `dunnage maintain --skip NODE`.",
        )
    progress = progress_of(state)
    await request(fleet, MaintenanceEnd(), "cannot end the maintenance")
    say(f"The maintenance of {asked.selection} is finished, with {progress}.")


async def _report(fleet: Fleet, reports: list[MaintenanceReport]) -> None:
    for report in reports:
        state = await request(fleet, report, f"cannot report {report.node} as {report.outcome}")
        closed = ", and stays drained" * (report.node in state.nodes_by_drainer.of("operator"))
        say(f"{report.node} is {'given back' if report.outcome == 'done' else 'skipped'}{closed}.")


async def _cancel(fleet: Fleet) -> None:
    before = await fleet.mirror.catch_up()
    if (roll := before.status.maintenance) is None:
        say("There is no maintenance.")
        return
    progress, names = progress_of(before), sorted(before.turns)
    state = await request(fleet, MaintenanceEnd(), "cannot end the maintenance")
    say(f"The maintenance of {roll.selection} is ended, with {progress}.")
    for name in names:
        if name in state.nodes_by_drainer.of("operator"):
            say(f"{name} stays drained until you undrain it.")


def _print_status(state: State, output: Format) -> None:
    roll, waits = state.status.maintenance, waiting_for(state)
    nodes = [
        {"node": name, "stage": turn.stage, "since": turn.since, "reason": waits.get(name, turn.reason)}
        for name, turn in sorted(state.turns.items())
    ]
    if output == Format.json:
        options = {"selection": roll.selection, "atOnce": roll.at_once, "cold": roll.cold} if roll else {}
        print_json({"selection": None, "atOnce": None, "cold": None} | options | {"nodes": nodes})
    elif roll is None:
        say("There is no maintenance.")
    else:
        say(f"The maintenance of {roll.selection} has {progress_of(state)}.")
        rows = (node | {"since": format_time(state.turns[str(node["node"])].since)} for node in nodes)
        print_table(["node", "stage", "since", "reason"], [list(row.values()) for row in rows])
