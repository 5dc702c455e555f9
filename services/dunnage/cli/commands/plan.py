"""`plan`: shows what every worker would do to a fleet, with no servers."""

import shlex
from collections import Counter, defaultdict
from collections.abc import Iterable, Sequence
from datetime import UTC, datetime
from typing import Annotated

from typer import Option

from dunnage.cli.base import options
from dunnage.cli.base.errors import BadInput
from dunnage.cli.base.terminal import counted, print_json, print_table, progress, say
from dunnage.cli.config.inputs import fleet_to_plan
from dunnage.cli.output.tables import devices_text, ratios_text, slots_text
from dunnage.cli.support.maintenance import maintenance_request
from dunnage.engine.planners.dry_run import Outcome, plan_fleet
from dunnage.platforms.kubernetes.base.settings import Access
from dunnage_schemas.inbound import MaintenanceRequest


def plan(
    file: options.FleetPath = None,
    nodes: options.NodeTables = None,
    workloads: options.WorkloadTables = None,
    policy: options.PolicyPath = None,
    kubeconfig: options.Kubeconfig = None,
    context: options.KubeContext = None,
    cloud: options.Cloud = None,
    maintain: Annotated[
        str | None, Option(help="Plan the maintenance of the nodes with this label.", metavar="KEY=VALUE")
    ] = None,
    at_once: options.AtOnce = None,
    cold: options.Cold = False,
    output: options.Output = options.Format.table,
) -> None:
    """Show what every worker would do to a fleet file, a kubectl dump, a cluster or a cloud. Only reads."""
    if maintain is None and (at_once or cold):
        raise BadInput("--at-once and --cold go with --maintain")
    request = None if maintain is None else maintenance_request(maintain, at_once, cold)
    cluster = Access(kubeconfig=kubeconfig, context=context) if kubeconfig or context else None
    fleet = fleet_to_plan(file, nodes, workloads, policy, cluster, cloud)
    with progress("Placing", sum(workload.node is None for workload in fleet.workloads)) as done:
        outcome = plan_fleet(fleet, datetime.now(UTC), done, request)
    if output == options.Format.json:
        print_json(outcome)
    else:
        _print(outcome)
        if request and outcome.waves:
            _print_how_to_run(request, outcome.waves)


def _print_how_to_run(request: MaintenanceRequest, waves: list[list[str]]) -> None:
    most = max(map(len, waves))
    flags = ["--at-once", str(most)] * (most > 1) + ["--cold"] * bool(request.cold)
    command = shlex.join(["dunnage", "maintain", request.selection, *flags])
    say(f"`{command}` maintains {counted(sum(map(len, waves)), 'node')} in {counted(len(waves), 'wave')}.")


def _print(outcome: Outcome) -> None:
    def section(title: str, header: Sequence[str], rows: Iterable[Sequence[object]]) -> None:
        if listed := list(rows):
            say(title)
            print_table(header, listed)
            say()

    ratios = ((setting.node, ratios_text(setting.ratios)) for setting in outcome.overcommit)
    section("Overcommit", ["node", "ratios"], ratios)
    grants = ((grant.workload, grant.reserved) for grant in outcome.grants)
    section("Grants", ["workload", "reserved"], grants)
    slots = defaultdict[str, Counter[str]](Counter)
    for slot in outcome.reservations:
        slots[slot.name][slot.node] += 1
    held = ((name, nodes.total(), slots_text(nodes)) for name, nodes in slots.items())
    section("Reservations", ["reservation", "slots", "nodes"], held)
    places = ((placed.workload, placed.node, devices_text(placed.devices)) for placed in outcome.placements)
    section("Placements", ["workload", "node", "devices"], places)
    reasons = ((waiting.workload, waiting.reason) for waiting in outcome.unschedulable)
    section("Unschedulable", ["workload", "reason"], reasons)
    waves = ((number, " ".join(nodes)) for number, nodes in enumerate(outcome.waves, 1))
    section("Maintenance", ["wave", "nodes"], waves)
    moves = ((move.wave or None, move.workload, move.source, move.to, move.reason) for move in outcome.moves)
    section("Moves", ["wave", "workload", "from", "to", "reason"], moves)
    victims = ((victim.workload, victim.node, victim.taker, victim.reason) for victim in outcome.evictions)
    section("Evictions", ["workload", "node", "for", "reason"], victims)
    resizes = ((resize.pool, resize.add, " ".join(resize.remove)) for resize in outcome.scale)
    section("Pools", ["pool", "add", "remove"], resizes)
    section("Pack-left", ["node", "state"], ((mark.node, mark.state) for mark in outcome.pack_left))
    section("Obstacles", ["note"], ([note] for note in outcome.notes))
    added = sum(resize.add for resize in outcome.scale)
    removed = sum(len(resize.remove) for resize in outcome.scale)
    say(
        f"{len(outcome.placements):,} placed, {len(outcome.unschedulable):,} unschedulable, "
        f"{counted(len(outcome.grants), 'grant')}, {counted(len(outcome.moves), 'move')}, "
        f"{counted(len(outcome.evictions), 'eviction')}, "
        f"{counted(added, 'node')} added and {removed:,} removed."
    )
