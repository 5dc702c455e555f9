"""`status`: says whether a fleet is healthy, and what it is doing."""

from typer import Exit

from dunnage.cli.base.errors import Failure
from dunnage.cli.base.options import Config, FleetName, Format, Output
from dunnage.cli.base.terminal import print_json, print_table, say
from dunnage.cli.config.client import with_fleet
from dunnage.cli.config.settings import read_settings
from dunnage.engine.model.wording import counted
from dunnage.runtime.fleet.damage import check_inbox
from dunnage.runtime.fleet.handles import Fleet
from dunnage.runtime.metrics.health import Health, check_health

_YES_OR_NO = {True: "yes", False: "no"}


def status(output: Output = Format.table, config: Config = None, fleet: FleetName = None) -> None:
    """Say whether a fleet is healthy, and what it is doing. Exits with 1 if it is not."""

    async def read(fleet: Fleet) -> Health:
        await check_inbox(fleet, fleet.mirror)
        return await check_health(fleet, fleet.mirror.state)

    try:
        health = with_fleet(config, fleet, read)
    except Failure as error:
        health = Health(read_settings(config).choose(fleet), healthy=False, problems=[str(error)])
    (print_json if output == Format.json else _print_health)(health)
    if not health.healthy:
        raise Exit(1)


def _print_health(health: Health) -> None:
    say(f"The fleet {health.fleet} is {'healthy' if health.healthy else 'not healthy'}.")
    for problem in health.problems:
        say(f"  problem: {problem}")
    for warning in health.warnings:
        say(f"  warning: {warning}")
    if not (health.activity and health.inbox):
        return
    activity, inbox = health.activity, health.inbox
    oldest = f", the oldest for {inbox.oldest_seconds:g} s" if inbox.waiting else ""
    redis = "not read" if health.redis_behind is None else f"{health.redis_behind:,} behind"
    lines = {
        "Fleet": f"{counted(activity.nodes, 'node')}, {counted(activity.workloads, 'workload')}",
        "Waiting": f"{activity.pending:,} pending, {activity.unschedulable:,} unschedulable",
        "Moves": f"{activity.moving:,} under way",
        "Notes": f"{activity.proposed:,} proposed in observe mode, {counted(activity.obstacles, 'obstacle')}",
        "Log": f"revision {health.revision}, Redis {redis}",
        "Inbox": f"{inbox.waiting:,} waiting{oldest}, {counted(health.dead_letters or 0, 'dead letter')}",
    }
    say()
    for title, text in lines.items():
        say(f"{title:<9}{text}")
    rows: list[tuple[object, ...]] = [
        (worker.worker, worker.mode, worker.role, _YES_OR_NO[worker.ready], worker.behind, worker.process)
        for worker in health.workers
    ]
    rows += [(worker, None, "missing", "no", None, None) for worker in health.missing]
    say()
    print_table(["worker", "mode", "role", "ready", "behind", "process"], rows)
