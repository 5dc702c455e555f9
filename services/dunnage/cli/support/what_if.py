"""`replay --policy`: compares a stretch of the log with what other policies would have done."""

from datetime import datetime, timedelta
from functools import partial

from msgspec.structs import replace

from dunnage.cli.base.errors import BadInput, Failure
from dunnage.cli.base.terminal import print_json, say
from dunnage.cli.output.comparison import check_passes, named_policies, print_comparison, with_progress
from dunnage.cli.support.history import LogCursor
from dunnage.runtime.admin.log_range import Moment, format_time
from dunnage.simulation.recording import Recording
from dunnage.simulation.results import Comparison, Point, WhatIf, difference
from dunnage.simulation.summary import what_if_rows
from dunnage_schemas.policy import Policy

# The policy `logged` follows the log's policies and modes. The column `actual` is what really happened.
LOGGED, _ACTUAL = "logged", "actual"


def policies_to_try(given: list[str]) -> dict[str, Policy | None]:
    """Returns the policies by name. None stands for the log's own."""
    named = named_policies([word for word in given if word != LOGGED])
    if taken := named.keys() & {_ACTUAL, *({LOGGED} & set(given))}:
        raise BadInput(f"a policy is named after its file, and {min(taken)!r} names another column")
    return {**({LOGGED: None} if LOGGED in given else {}), **named}


async def record(start: Moment | None, end: Moment | None, cursor: LogCursor) -> tuple[str, Recording]:
    stored = await cursor.state_at("--since", start)
    began = (start if isinstance(start, datetime) else stored.at) if stored.revision else None
    recording = Recording(stored.state(), began)
    async for fact in cursor.through("--until", end):
        recording.read(fact.event)
    if cursor.upcoming and isinstance(end, datetime):
        recording.reach(end)
    return cursor.fleet, recording


def print_what_if(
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
        with_progress(name, timing, partial(recording.simulate, name, policy, timing))
        for name, policy in policies.items()
    ]
    since = Point(recording.first_revision, recording.start)
    until = Point(recording.state.revision, recording.start + timedelta(seconds=timing.until))
    differences = [difference(actual, result) for result in results]
    what_if = WhatIf(fleet, since, until, recording.workloads, timing, actual, results, differences)
    if as_json:
        print_json(what_if)
    else:
        say(f"Revisions {since.revision} to {until.revision} of {fleet}, from {format_time(since.time)}.")
        print_comparison(Comparison(fleet, recording.workloads, timing, results), what_if_rows(what_if))
