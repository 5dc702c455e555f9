"""The command `replay`, which verifies or exports a log, reads it up to a moment, or tries a policy on it."""

import sys
from functools import partial
from pathlib import Path
from typing import Annotated, Literal, TypeVar

from typer import Option

from dunnage.cli.base.errors import BadInput, Failure
from dunnage.cli.base.options import MOMENT, Config, FleetName, LogFile
from dunnage.cli.base.terminal import ending_with_its_reader, print_json, say
from dunnage.cli.output.comparison import seconds_of
from dunnage.cli.support.history import LogCursor, Reading, fleet_moments, with_cursor, with_file, with_log
from dunnage.cli.support.what_if import LOGGED, policies_to_try, print_what_if, record
from dunnage.engine.model.wording import counted
from dunnage.engine.scoring.steps.catalog import PIPELINES
from dunnage.files.errors import STANDARD_INPUT
from dunnage.files.storage.archive import create_archive
from dunnage.files.writing import write_fleet
from dunnage.runtime.admin import fleet_export, verification
from dunnage.runtime.admin.log_range import Moment, check_order, format_time, moment_of
from dunnage.runtime.base.tasks import REDIS_OUTAGES, describe, now
from dunnage.runtime.fleet.handles import Fleet
from dunnage_schemas.fleetfile import FleetFile

T = TypeVar("T")
_DIFFERENCES_SHOWN = 20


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
            help=f"Try a policy file, {', '.join(PIPELINES)} or {LOGGED} on the past. Repeatable.",
            metavar="FILE",
        ),
    ] = None,
    since: Annotated[
        str | None,
        Option(help="Start an export or a what-if from the fleet as it was then.", metavar=MOMENT),
    ] = None,
    until: Annotated[
        str | None, Option(help="Stop here. By itself, write the fleet as it was then.", metavar=MOMENT)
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
    flags = {"--verify": verify, "--export": export, "--policy": policy}
    modes = [flag for flag, given in flags.items() if given]
    _check_options(modes, file, start, end, output)
    if times and not policy:
        raise BadInput("--boot-time, --move-time and --interval are for --policy")
    if not file:
        start, end = fleet_moments(config, fleet, since, until)

    def read(first: Moment | None, work: Reading[T]) -> T:
        if file:
            return with_file(file, fleet, work)
        return with_log(config, fleet, lambda fleet: with_cursor(fleet, first, work))

    if verify:
        _print_verification(with_log(config, fleet, _verify), as_json=output == "json")
    elif export:
        if file and export.exists() and file.exists() and export.samefile(file):
            raise BadInput(f"--export {export}: this would overwrite the log that is being read")
        told = read(start, partial(_export, export, start, end))
        print(told, file=sys.stderr if export == STANDARD_INPUT else sys.stdout)
    elif policy:
        policies = policies_to_try(policy)
        print_what_if(*read(start, partial(record, start, end)), policies, times, as_json=output == "json")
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
        remedy = f"write {' or '.join(formats)}" if formats else "an export is JSON Lines"
        raise BadInput(f"-o {output}: {remedy}")
    check_order(start, end)


async def _fleet_at(end: Moment | None, cursor: LogCursor) -> FleetFile:
    encoded = await cursor.state_at("--until", end)
    async for fact in cursor.through("--until", end):
        encoded.fold(fact.event)
    if encoded.revision == 0 and cursor.upcoming:
        raise BadInput(f"--until: the log starts later, at {format_time(cursor.upcoming.at)}")
    return fleet_export.exported(encoded.state())


async def _export(path: Path, start: Moment | None, end: Moment | None, cursor: LogCursor) -> str:
    base = await cursor.state_at("--since", start)
    with ending_with_its_reader(), create_archive(path, cursor.fleet, base) as archive:
        async for fact in cursor.through("--until", end):
            archive.fact(fact.event)
    return f"Exported {counted(cursor.revision - base.revision, 'fact')}, through revision {cursor.revision}."


async def _verify(fleet: Fleet) -> verification.Verification:
    try:
        return await verification.verify(fleet)
    except REDIS_OUTAGES as error:
        raise Failure(f"Redis cannot be read: {describe(error)}") from None


def _print_verification(found: verification.Verification, *, as_json: bool) -> None:
    if as_json:
        print_json(found)
    if found.differences:
        lines = []
        for difference in found.differences[:_DIFFERENCES_SHOWN]:
            entry = difference.table and f"{difference.table} {difference.key}"
            lines.append(": ".join(filter(None, (difference.where, entry, difference.cause))))
        if more := found.differences[_DIFFERENCES_SHOWN:]:
            lines.append(f"and {len(more):,} more, which -o json lists")
        if any(difference.where == verification.REDIS for difference in found.differences):
            behind = found.revision < found.log_revision
            when = "by itself" if behind else f"once the key {found.head} is deleted"
            lines.append(f"A running ledger rebuilds Redis from the log {when}.")
        raise Failure(f"{counted(len(found.differences), 'difference')} from the log:", *lines)
    if not as_json:
        count, records = len(found.checkpoints), counted(found.records, "record")
        agreed = f", and so {'does' if count == 1 else 'do'} {counted(count, 'checkpoint')}" if count else ""
        began = f"The fold began at revision {found.since}."
        say(f"Redis equals the log at revision {found.revision} ({records}){agreed}. {began}")
