"""The commands `backup`, `restore` and `recover`, which save a fleet and bring it back."""

import sys
from pathlib import Path
from typing import Annotated

from typer import Argument, Option

from dunnage.cli.base.errors import BadInput, Failure
from dunnage.cli.base.options import Config, FleetName
from dunnage.cli.config.client import with_fleet
from dunnage.files.errors import STANDARD_INPUT
from dunnage.files.storage.archive import open_archive
from dunnage.runtime.admin import backup as storage
from dunnage.runtime.admin import recovery
from dunnage.runtime.broker.streams import LEASE_SECONDS
from dunnage.runtime.fleet.handles import Fleet
from dunnage.runtime.fleet.lease import is_held


def backup(
    file: Annotated[
        Path, Argument(help="Compressed if it ends in .gz; - for standard output.", metavar="FILE")
    ],
    config: Config = None,
    fleet: FleetName = None,
) -> None:
    """Write a fleet's log, unjudged events and dead letters to one file. The fleet may be running."""
    revision = with_fleet(config, fleet, lambda fleet: storage.back_up(fleet, file))
    print(
        f"Backed up through revision {revision}.", file=sys.stderr if file == STANDARD_INPUT else sys.stdout
    )


def restore(
    file: Annotated[Path, Argument(help="A backup, or an exported log.", metavar="FILE")],
    replace: Annotated[bool, Option("--replace", help="Delete what is stored of the fleet now.")] = False,
    config: Config = None,
    fleet: FleetName = None,
) -> None:
    """Make a fleet of a backup again. Stop its workers first."""
    if file == STANDARD_INPUT or file.is_fifo():
        raise BadInput("a backup is checked whole before it is restored, so give it as a file")
    largest = _checked(file)

    async def work(fleet: Fleet) -> int:
        if largest > fleet.log.max_entry:
            raise Failure(f"a fact has {largest} bytes, which is more than NATS takes; raise its max_payload")
        for worker in ("ledger", "watcher"):
            if await is_held(fleet, worker):
                raise Failure(
                    f"the {worker} of the fleet {fleet.name!r} is running, or was {LEASE_SECONDS:g} s ago; "
                    "stop its workers first"
                )
        if not replace and await storage.has_data(fleet):
            raise Failure(f"NATS has data of the fleet {fleet.name!r}; --replace deletes that first")
        with open_archive(file) as archive:
            return await storage.restore(fleet, archive)

    print(f"Restored through revision {with_fleet(config, fleet, work)}. Start the workers.")


def recover(
    dry_run: Annotated[
        bool, Option("--dry-run", help="Only say what is damaged, and which copy is best.")
    ] = False,
    empty: Annotated[bool, Option("--empty", help="Start the fleet anew, whatever copies are left.")] = False,
    config: Config = None,
    fleet: FleetName = None,
) -> None:
    """Start a fleet again after NATS has lost some of its data, from the best copy that is left."""

    async def work(fleet: Fleet) -> None:
        if (damage := await recovery.find_damage(fleet)) is None:
            print("Nothing is damaged, so nothing was changed.")
            return
        print(f"The fleet is stopped, because {damage}.")
        found = await recovery.assess(fleet, damage)
        if empty:
            found = found._replace(best=recovery.no_copy(), log_is_whole=False)
        elif revision := found.best.tip.revision:
            print(f"The best copy is from {found.best.source}, at revision {revision} of {found.reached}.")
        else:
            raise Failure("no copy of the fleet is left; use `dunnage restore`, or --empty to start anew")
        if dry_run and not found.log_is_whole:
            print("Recovering drops the log's history. `dunnage replay --export` keeps what is left of it.")
        if not dry_run:
            print(f"Recovered at revision {await recovery.recover(fleet, found)}.")
            print("A watched fleet is listed again. If you publish the events yourself, publish a sync now.")

    with_fleet(config, fleet, work)


def _checked(file: Path) -> int:
    """Fold the whole file, before anything is deleted. Returns the size of its largest fact."""
    with open_archive(file) as archive, archive.locating_errors():
        encoded, largest = archive.base, 0
        for event in archive.facts():
            encoded.fold(event)
            largest = max(largest, len(event))
        encoded.state()
    return largest
