"""`apply`: publishes a fleet file inside a sync, so that nothing is decided on half of it."""

from collections import Counter
from collections.abc import Sequence
from datetime import timedelta
from typing import Annotated
from uuid import uuid4

from typer import Option

from dunnage.cli.base import options
from dunnage.cli.base.errors import Failure
from dunnage.cli.base.terminal import print_json, progress, say, warn
from dunnage.cli.config.client import LEDGER_SECONDS, logged, reach_ledger, with_fleet, within
from dunnage.cli.config.inputs import given_fleet
from dunnage.engine.model.wording import counted
from dunnage.engine.rules.freed_room import all_rooms
from dunnage.engine.rules.identity import STALE
from dunnage.engine.state import State
from dunnage.files.tables.header import Renames
from dunnage.runtime.base.tasks import now, task_group
from dunnage.runtime.fleet.handles import Fleet
from dunnage_schemas.base import Schema
from dunnage_schemas.inbound import SyncFinish, SyncStart
from dunnage_schemas.kinds import KINDS
from dunnage_schemas.model import Workload
from dunnage_schemas.quantities import Duration

# The sync is renewed with each chunk, and lapses this long after the last if the command dies.
_SYNC_LIFE = Duration(seconds=8)
_CHUNK = 1000


def apply(
    file: options.FleetPath = None,
    nodes: options.NodeTables = None,
    workloads: options.WorkloadTables = None,
    columns: options.Columns = None,
    wait: Annotated[
        bool, Option("--wait", help="Also wait until each workload is placed or unschedulable.")
    ] = False,
    timeout: options.Timeout = LEDGER_SECONDS,
    output: options.Output = options.Format.table,
    config: options.Config = None,
    fleet: options.FleetName = None,
) -> None:
    """Publish nodes, workloads, pools, quotas and a policy to a running fleet. Removes nothing."""
    given = given_fleet(file, nodes, workloads, renames := Renames(columns or ()))
    renames.check_all_used()
    counts = {kind.plural: len(getattr(given, kind.plural)) for kind in KINDS}

    async def work(fleet: Fleet) -> dict[str, int]:
        await reach_ledger(fleet, timeout)
        revision = await _publish(fleet, given.reports(), timeout)
        decided = await _wait_until_decided(fleet, given.workloads, revision, timeout) if wait else {}
        return {"revision": revision, **counts, **decided}

    result = with_fleet(config, fleet, work)
    if output == options.Format.json:
        print_json(result)
        return
    parts = [counted(count, kind[:-1]) for kind, count in counts.items() if count]
    parts += ["a policy"] if given.policy else []
    say(f"Applied {', '.join(parts) or 'an empty file'}; the log is at revision {result['revision']}.")
    if wait:
        coming = f", of which room is being freed for {result['freeing']:,}" if "freeing" in result else ""
        say(f"{result['placed']:,} on a node, {result['unschedulable']:,} unschedulable{coming}.")


async def _publish(fleet: Fleet, events: Sequence[Schema], timeout: float) -> int:
    """Publishes the events and returns the revision. A chunk is sent while the ledger judges the last."""
    sync = f"apply-{uuid4().hex}"
    chunks: list[list[Schema]] = [
        [SyncStart(id=sync, timeout=_SYNC_LIFE), *events[at : at + _CHUNK]]
        for at in range(0, len(events), _CHUNK)
    ]
    chunks += [[SyncFinish(id=sync)], []]
    refusals: list[str] = []
    sent: list[int] = []
    with progress("Applying", len(events)) as done:
        for number, chunk in enumerate(chunks):
            earlier, sent = sent, await fleet.inbox.publish(chunk, asking=True)
            verdict = await logged(fleet, earlier, timeout)
            refusals += verdict.refused_events.values()
            done(min(number * _CHUNK, len(events)))
    if stale := [reason for reason in refusals if reason.startswith(STALE)]:
        warn(f"left out {counted(len(stale), 'object')}; for the first, {stale[0]}")
    if refusals := [reason for reason in refusals if not reason.startswith(STALE)]:
        rejected = counted(len(refusals), "event")
        raise Failure(f"the ledger rejected {rejected} and applied the rest:", *refusals[:10])
    return verdict.revision


async def _wait_until_decided(
    fleet: Fleet, workloads: Sequence[Workload], revision: int, timeout: float
) -> dict[str, int]:
    def pending(state: State) -> int:
        """One that rests for longer than the timeout, as after its gang has failed, is not waited for."""
        ours = (state.workloads[name] for *_, name in state.backlog.pending if name in names)
        soon = now() + timedelta(seconds=timeout)
        return sum((workload.not_before or soon) <= soon for workload in ours)

    def advanced(state: State) -> bool:
        return state.revision >= revision and pending(state) < left

    names, left = {workload.name for workload in workloads}, len(workloads) + 1
    stalled = f"no workload was decided for {timeout:g} s; is a scheduler acting?"
    with progress("Placing", len(names)) as done:
        async with task_group(fleet.mirror.follow()):
            while left:
                async with within(timeout, stalled):
                    state = await fleet.mirror.until(advanced)
                left = pending(state)
                done(len(names) - left)
    placed = Counter(state.workloads[name].node is not None for name in names if name in state.workloads)
    freeing = sum(room.name in names for room in all_rooms(state))
    return {"placed": placed[True], "unschedulable": placed[False]} | (
        {"freeing": freeing} if freeing else {}
    )
