"""`replay`: a fleet's log, checked, exported, read up to a moment, or run under another policy."""

import sys
from collections.abc import Awaitable, Callable
from datetime import datetime, timedelta
from functools import partial
from pathlib import Path
from typing import Annotated, Literal, TypeVar

from msgspec.structs import replace
from typer import Option

from dunnage.cli.commands.simulate import (
    check_passes,
    named_policies,
    print_comparison,
    seconds_of,
    with_progress,
)
from dunnage.cli.errors import BadInput, Failure
from dunnage.cli.options import Config, FleetName, LogFile
from dunnage.cli.past import Past, live_past, with_file, with_log
from dunnage.cli.terminal import counted, ending_with_its_reader, print_json, say
from dunnage.engine.steps.catalog import PIPELINES
from dunnage.files.archive import create_archive
from dunnage.files.errors import STANDARD_INPUT
from dunnage.files.writing import write_fleet
from dunnage.runtime import verifying, views
from dunnage.runtime.fleet import Fleet
from dunnage.runtime.moments import Moment, check_order, moment_of, spelled
from dunnage.runtime.tasks import REDIS_OUTAGES, describe, now
from dunnage.simulation.recording import Recording
from dunnage.simulation.results import Comparison, Difference, Point, WhatIf
from dunnage.simulation.summary import what_if_rows
from dunnage_schemas.fleetfile import FleetFile
from dunnage_schemas.policy import Policy

T = TypeVar("T")

# As a policy, the one that the log ends with. As a column, what really happened.
_LOGGED, _ACTUAL = "logged", "actual"
_DIFFERENCES_SHOWN = 20
_MOMENT = "TIME|REVISION"


def replay(
    file: LogFile = None,
    verify: Annotated[
        bool, Option("--verify", help="Compare the checkpoints and Redis with the log.")
    ] = False,
    export: Annotated[
        Path | None,
        Option(help="Write the log as JSON Lines; .gz compresses, - is standard output.", metavar="FILE"),
    ] = None,
    policy: Annotated[
        list[str] | None,
        Option(
            help=f"Try a policy file, {', '.join(PIPELINES)} or {_LOGGED} on the past. Repeatable.",
            metavar="FILE",
        ),
    ] = None,
    since: Annotated[
        str | None,
        Option(help="Start an export or a what-if from the fleet as it was then.", metavar=_MOMENT),
    ] = None,
    until: Annotated[
        str | None, Option(help="Stop here. By itself, write the fleet as it was then.", metavar=_MOMENT)
    ] = None,
    boot_time: Annotated[
        str | None, Option(help="For a what-if; by default, as logged.", metavar="TIME")
    ] = None,
    move_time: Annotated[
        str | None, Option(help="For a what-if; by default, as logged.", metavar="TIME")
    ] = None,
    interval: Annotated[
        str | None, Option(help="For a what-if: between the planners' passes.", metavar="TIME")
    ] = None,
    output: Annotated[
        Literal["table", "json", "yaml"] | None, Option("--output", "-o", help="yaml is for a fleet file.")
    ] = None,
    config: Config = None,
    fleet: FleetName = None,
) -> None:
    """Verify or export the log, write the fleet as it was, or try another policy on its past. Only reads."""
    timed = {"boot_time": boot_time, "move_time": move_time, "interval": interval}
    times = {
        name: seconds_of(f"--{name.replace('_', '-')}", written, positive=name == "interval")
        for name, written in timed.items()
        if written is not None
    }
    start, end = moment_of("--since", since), moment_of("--until", until)
    modes = [
        flag for flag, given in {"--verify": verify, "--export": export, "--policy": policy}.items() if given
    ]
    _check_options(modes, file, start, end, output)
    if times and not policy:
        raise BadInput("--boot-time, --move-time and --interval are for --policy")

    def read(first: Moment | None, work: Callable[[Past], Awaitable[T]]) -> T:
        if file:
            return with_file(file, fleet, work)
        return with_log(config, fleet, lambda fleet: live_past(fleet, first, work))

    if verify:
        _report(with_log(config, fleet, _verified), as_json=output == "json")
    elif export:
        if file and export.exists() and file.exists() and export.samefile(file):
            raise BadInput(f"--export {export}: this would overwrite the log that is being read")
        told = read(start, partial(_export, export, start, end))
        print(told, file=sys.stderr if export == STANDARD_INPUT else sys.stdout)
    elif policy:
        policies = _policies(policy)
        _what_if(*read(start, partial(_record, start, end)), policies, times, as_json=output == "json")
    else:
        as_it_was = read(now() if end is None else end, partial(_fleet_at, end))
        sys.stdout.buffer.write(write_fleet(as_it_was, "json" if output == "json" else "yaml").encode())


def _check_options(
    modes: list[str], file: Path | None, start: Moment | None, end: Moment | None, output: str | None
) -> None:
    if len(modes) > 1:
        raise BadInput(f"give only one of {' and '.join(modes)}")
    if not (modes or file or end is not None):
        raise BadInput("give --verify, --until, --policy or --export, or an exported log")
    if modes == ["--verify"] and (file or start is not None or end is not None):
        raise BadInput("--verify compares a fleet's whole log with its Redis, so it takes no file or moment")
    if start is not None and not modes:
        raise BadInput("--since is for --export and --policy")
    formats = ("yaml", "json") if not modes else () if modes == ["--export"] else ("table", "json")
    if output and output not in formats:
        raise BadInput(
            f"-o {output}: " + (f"write {' or '.join(formats)}" if formats else "an export is JSON Lines")
        )
    check_order(start, end)


async def _verified(fleet: Fleet) -> verifying.Verification:
    try:
        return await verifying.verify(fleet)
    except REDIS_OUTAGES as error:
        raise Failure(f"Redis cannot be read: {describe(error)}") from None


def _report(found: verifying.Verification, *, as_json: bool) -> None:
    if as_json:
        print_json(found)
    if found.differences:
        lines = [
            ": ".join(filter(None, (one.where, one.table and f"{one.table} {one.key}", one.cause)))
            for one in found.differences[:_DIFFERENCES_SHOWN]
        ]
        if more := found.differences[_DIFFERENCES_SHOWN:]:
            lines.append(f"and {len(more):,} more, which -o json lists")
        if any(one.where == verifying.REDIS for one in found.differences):
            lines.append(
                f"A running ledger rebuilds Redis from the log once the key {found.head} is deleted."
                if found.revision >= found.log_revision
                else "A running ledger rebuilds Redis from the log by itself."
            )
        raise Failure(f"{counted(len(found.differences), 'difference')} from the log:", *lines)
    if not as_json:
        agreed = f", and so {'does' if len(found.checkpoints) == 1 else 'do'} " + counted(
            len(found.checkpoints), "checkpoint"
        )
        say(
            f"Redis equals the log at revision {found.revision} ({counted(found.records, 'record')})"
            f"{agreed if found.checkpoints else ''}. The fold began at revision {found.since}."
        )


async def _fleet_at(end: Moment | None, past: Past) -> FleetFile:
    image = await past.image("--until", end)
    async for fact in past.through("--until", end):
        image.fold(fact.event)
    if image.revision == 0 and past.upcoming:
        raise BadInput(f"--until: the log starts later, at {spelled(past.upcoming.at)}")
    return views.exported(image.state())


async def _export(path: Path, start: Moment | None, end: Moment | None, past: Past) -> str:
    base = await past.image("--since", start)
    with ending_with_its_reader(), create_archive(path, past.fleet, base) as archive:
        async for fact in past.through("--until", end):
            archive.fact(fact.event)
    return f"Exported {counted(past.revision - base.revision, 'fact')}, through revision {past.revision}."


def _policies(given: list[str]) -> dict[str, Policy | None]:
    """None stands for the log's own."""
    named = named_policies([word for word in given if word != _LOGGED])
    if taken := named.keys() & {_ACTUAL, *({_LOGGED} & set(given))}:
        raise BadInput(f"a policy is named after its file, and {min(taken)!r} names another column")
    return {**({_LOGGED: None} if _LOGGED in given else {}), **named}


async def _record(start: Moment | None, end: Moment | None, past: Past) -> tuple[str, Recording]:
    image = await past.image("--since", start)
    began = (start if isinstance(start, datetime) else image.at) if image.revision else None
    recording = Recording(image.state(), began)
    async for fact in past.through("--until", end):
        recording.read(fact.event)
    if past.upcoming and isinstance(end, datetime):
        recording.reach(end)
    return past.fleet, recording


def _what_if(
    fleet: str,
    recording: Recording,
    policies: dict[str, Policy | None],
    times: dict[str, float],
    *,
    as_json: bool,
) -> None:
    if not (recording.start and recording.seconds and recording.workloads):
        raise Failure("there is nothing to compare: in this part of the log no workload spends any time")
    timing = replace(recording.timing(), **times)
    check_passes(timing)
    actual = recording.finish(_ACTUAL)
    results = [
        with_progress(name, timing, partial(recording.simulate, name, policy or recording.policy, timing))
        for name, policy in policies.items()
    ]
    since = Point(recording.first_revision, recording.start)
    until = Point(recording.state.revision, recording.start + timedelta(seconds=timing.until))
    differences = [Difference.between(actual, result) for result in results]
    what_if = WhatIf(fleet, since, until, recording.workloads, timing, actual, results, differences)
    if as_json:
        print_json(what_if)
    else:
        say(f"Revisions {since.revision} to {until.revision} of {fleet}, from {spelled(since.time)}.")
        print_comparison(Comparison(fleet, recording.workloads, timing, results), what_if_rows(what_if))
