"""Runs `replay --verify`, and prints the differences that it finds."""

from dunnage.cli.base.errors import Failure
from dunnage.cli.base.terminal import counted, print_json, say
from dunnage.runtime.admin import verification
from dunnage.runtime.base.tasks import REDIS_OUTAGES, describe
from dunnage.runtime.fleet.handles import Fleet

_DIFFERENCES_SHOWN = 20


async def verified(fleet: Fleet) -> verification.Verification:
    try:
        return await verification.verify(fleet)
    except REDIS_OUTAGES as error:
        raise Failure(f"Redis cannot be read: {describe(error)}") from None


def print_verification(found: verification.Verification, *, as_json: bool) -> None:
    if as_json:
        print_json(found)
    if found.differences:
        lines = [
            ": ".join(
                filter(
                    None,
                    (
                        difference.where,
                        difference.table and f"{difference.table} {difference.key}",
                        difference.cause,
                    ),
                )
            )
            for difference in found.differences[:_DIFFERENCES_SHOWN]
        ]
        if more := found.differences[_DIFFERENCES_SHOWN:]:
            lines.append(f"and {len(more):,} more, which -o json lists")
        if any(difference.where == verification.REDIS for difference in found.differences):
            lines.append(
                f"A running ledger rebuilds Redis from the log once the key {found.head} is deleted."
                if found.revision >= found.log_revision
                else "A running ledger rebuilds Redis from the log by itself."
            )
        raise Failure(f"{counted(len(found.differences), 'difference')} from the log:", *lines)
    if not as_json:
        count, records = len(found.checkpoints), counted(found.records, "record")
        agreed = f", and so {'does' if count == 1 else 'do'} {counted(count, 'checkpoint')}" if count else ""
        say(
            f"Redis equals the log at revision {found.revision} ({records}){agreed}. "
            f"The fold began at revision {found.since}."
        )
