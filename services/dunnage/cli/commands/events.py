"""The command `events`, which lists the facts of a fleet's log or of an exported one."""

import sys
from collections import deque
from contextlib import aclosing
from typing import Annotated

from typer import Option

from dunnage.cli.base.errors import BadInput
from dunnage.cli.base.options import MOMENT, Config, FleetName, Format, LogFile
from dunnage.cli.base.terminal import ending_with_its_reader, plain, warn
from dunnage.cli.output.narration import event_line
from dunnage.cli.support.history import LogCursor, fleet_moments, with_file, with_log
from dunnage.runtime.admin import log_range
from dunnage.runtime.admin.fact_filter import FactFilter, may_name, named_by, named_types
from dunnage.runtime.admin.log_range import Logged, Moment, check_order, live_facts, moment_of
from dunnage.runtime.fleet.handles import Fleet


def events(
    file: LogFile = None,
    types: Annotated[
        list[str] | None,
        Option(
            "--type", "-t", help="Such as move.planned, or move for all of those. Repeatable.", metavar="TYPE"
        ),
    ] = None,
    workload: Annotated[str | None, Option(help="Only facts about this workload.", metavar="NAME")] = None,
    node: Annotated[str | None, Option(help="Only facts that name this node.", metavar="NAME")] = None,
    pool: Annotated[str | None, Option(help="Only facts that change this pool.", metavar="NAME")] = None,
    since: Annotated[str | None, Option(help="From this moment on.", metavar=MOMENT)] = None,
    until: Annotated[str | None, Option(help="Up to this moment.", metavar=MOMENT)] = None,
    last: Annotated[
        int | None, Option("--last", "-n", min=0, max=10**9, help="Only the last so many.", metavar="N")
    ] = None,
    follow: Annotated[bool, Option("--follow", "-f", help="Go on with new facts until Ctrl-C.")] = False,
    output: Annotated[
        Format, Option("--output", "-o", help="Lines for people, or the CloudEvents as JSON Lines.")
    ] = Format.table,
    config: Config = None,
    fleet: FleetName = None,
) -> None:
    """List, filter or follow the facts of the log."""
    start, end = moment_of("--since", since), moment_of("--until", until)
    check_order(start, end)
    if follow and (file or end is not None):
        raise BadInput("--follow is for a running fleet, and takes neither a file nor --until")
    fact_filter = FactFilter(named_types("--type", types or ()), workload, node, pool)

    unseen: set[tuple[str, str]] = fact_filter.names()

    def wanted(fact: Logged) -> bool:
        if fact.is_before(start) or fact.is_after(end):
            return False
        if any(may_name(fact.event, name) for _, name in unseen):
            unseen.difference_update(named_by(fact.event))
        return fact_filter.matches(fact.event)

    def show(fact: Logged) -> None:
        with ending_with_its_reader():
            text = fact.event if output == Format.json else plain(event_line(fact)).encode(errors="replace")
            sys.stdout.buffer.write(text + b"\n")
            if follow:
                sys.stdout.buffer.flush()

    async def from_file(cursor: LogCursor) -> None:
        _warn_if_dropped(start, cursor.revision + 1)
        kept = deque[Logged](maxlen=last)
        async for fact in cursor.through("", None):
            if wanted(fact):
                (show if last is None else kept.append)(fact)
        for fact in kept:
            show(fact)

    async def from_log(fleet: Fleet) -> None:
        kept = await log_range.kept_revisions(fleet)
        _warn_if_dropped(start, kept.start)
        asked = await log_range.between(fleet, kept, start, end)
        for fact in await log_range.latest(fleet, asked, wanted, last) if last is not None else ():
            show(fact)
        after = (asked.start if last is None else asked.stop) - 1
        async with aclosing(live_facts(fleet, after, None if follow else asked.stop - 1)) as facts:
            async for fact in facts:
                if wanted(fact):
                    show(fact)

    if file:
        with_file(file, fleet, from_file)
    else:
        start, end = fleet_moments(config, fleet, since, until)
        with_log(config, fleet, from_log)
    for kind, name in sorted(unseen) if last != 0 else ():
        warn(f"no fact {'of that period' if since or until else 'that is kept'} names the {kind} {name!r}")


def _warn_if_dropped(start: Moment | None, first: int) -> None:
    if isinstance(start, int) and max(start, 1) < first:
        warn(f"the facts before revision {first} are not kept")
