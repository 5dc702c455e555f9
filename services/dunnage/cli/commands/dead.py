"""`dead` and `resend`: list the events that were rejected, and send them again."""

from pathlib import Path
from typing import Annotated

from msgspec import DecodeError
from typer import Argument, Option

from dunnage.cli.base.errors import BadInput, Failure
from dunnage.cli.base.options import Config, FleetName, Format, Output
from dunnage.cli.base.terminal import print_json, print_table, say
from dunnage.cli.config.client import LEDGER_SECONDS, logged, reach_ledger, with_fleet
from dunnage.engine.model.wording import counted
from dunnage.engine.rules import Invalid
from dunnage.files.errors import BadFile
from dunnage.files.text import read_text
from dunnage.runtime.admin.views import letter_view
from dunnage.runtime.fleet.handles import Fleet
from dunnage.runtime.store.dead_letters import StoredLetter
from dunnage.runtime.store.inbox import parse_event
from dunnage_schemas.codec import decode
from dunnage_schemas.inbound import InboundEvent


def dead(output: Output = Format.table, config: Config = None, fleet: FleetName = None) -> None:
    """List the events that were rejected, and why."""
    listed = with_fleet(config, fleet, lambda fleet: fleet.dead.listed())
    if output == Format.json:
        print_json(list(map(letter_view, listed)))
    elif listed:
        rows = (
            (kept.number, f"{kept.at:%Y-%m-%d %H:%M:%S}", kept.event_type, kept.letter.reason)
            for kept in listed
        )
        print_table(["number", "at (UTC)", "type", "reason"], rows)
    else:
        say("There are no dead letters.")


def resend(
    numbers: Annotated[list[int] | None, Argument(help="As `dead` lists them.", metavar="NUMBER...")] = None,
    every: Annotated[bool, Option("--all", help="Send every dead letter.")] = False,
    corrected: Annotated[
        Path | None,
        Option("--with", help="A corrected event, to send in place of one letter's.", metavar="FILE"),
    ] = None,
    config: Config = None,
    fleet: FleetName = None,
) -> None:
    """Send dead letters to the inbox again. One that is rejected again comes back under a new number."""
    if bool(numbers) == every:
        raise BadInput("give the numbers that `dunnage dead` lists, or --all")
    if corrected and len(numbers or ()) != 1:
        raise BadInput("--with stands for one letter, so give one number")
    event = _read_event(corrected) if corrected else None

    async def work(fleet: Fleet) -> int:
        kept = {letter.number: letter for letter in await fleet.dead.listed()}
        if missing := [str(number) for number in numbers or () if number not in kept]:
            raise BadInput(f"there is no dead letter {', '.join(missing)}")
        await reach_ledger(fleet, LEDGER_SECONDS)
        chosen = [kept[number] for number in sorted(set(numbers or kept))]
        faults = [
            f"{letter.number}: {fault}" for letter in chosen if (fault := await _send(fleet, letter, event))
        ]
        if faults:
            sent = counted(len(chosen), "dead letter")
            raise Failure(f"{len(faults):,} of {sent} could not be applied:", *faults[:10])
        return len(chosen)

    say(f"Sent {counted(with_fleet(config, fleet, work), 'dead letter')} again, and none was rejected.")


def _read_event(path: Path) -> tuple[str, bytes]:
    """Reads and checks a corrected event now, since the letter that it replaces will be dropped."""
    body = read_text(path).encode()
    try:
        event_type = decode(body, InboundEvent).type
        parse_event(event_type, body)
    except (DecodeError, RecursionError, Invalid) as error:
        raise BadFile(path, "", f"is not an event that can be applied: {error}") from None
    return event_type, body


async def _send(fleet: Fleet, kept: StoredLetter, corrected: tuple[str, bytes] | None) -> str | None:
    """Sends a letter again, and drops it once its event is stored. Returns why it was not applied, if so."""
    if kept.letter.truncated and corrected is None:
        return "only part of it was kept, so it was not sent"
    event = corrected or (kept.event_type, kept.body)
    sequences = await fleet.inbox.forward([event], asking=kept.letter.asking)
    await fleet.dead.drop(kept)
    return next(iter((await logged(fleet, sequences, LEDGER_SECONDS)).refused_events.values()), None)
