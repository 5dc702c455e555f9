"""`plan`: shows what every worker would do to a fleet and what that would save, with no servers."""

import sys
from datetime import UTC, datetime
from pathlib import Path
from typing import Annotated, Literal

from typer import Option

from dunnage.cli.base import options
from dunnage.cli.base.errors import BadInput
from dunnage.cli.base.terminal import print_json, stages
from dunnage.cli.config.assumptions import all_migratable, consolidating, overcommitted, read_prices
from dunnage.cli.config.inputs import read_input
from dunnage.cli.output.plan_page import plan_page
from dunnage.cli.output.plan_text import print_plan
from dunnage.cli.support.maintenance import maintenance_request
from dunnage.engine.planners.dry_run import plan_fleet
from dunnage.platforms.kubernetes.base.settings import Access


def plan(
    file: options.FleetPath = None,
    nodes: options.NodeTables = None,
    workloads: options.WorkloadTables = None,
    columns: options.Columns = None,
    policy: options.PolicyPath = None,
    kubeconfig: options.Kubeconfig = None,
    context: options.KubeContext = None,
    cloud: options.Cloud = None,
    consolidate: Annotated[
        bool, Option("--consolidate", help="Switch consolidation on, whatever the policy says.")
    ] = False,
    migratable: Annotated[
        bool, Option("--migratable", help="Assume that workloads may move, unless something pins them.")
    ] = False,
    overcommit: Annotated[
        list[str] | None, Option(help="Give every node this ratio, such as cpu=4.", metavar="RESOURCE=RATIO")
    ] = None,
    prices: Annotated[
        Path | None, Option(help="A YAML or JSON map of instance types to prices.", metavar="FILE")
    ] = None,
    maintain: Annotated[
        str | None, Option(help="Plan the maintenance of the nodes with this label.", metavar="KEY=VALUE")
    ] = None,
    at_once: options.AtOnce = None,
    cold: options.Cold = False,
    whole: Annotated[bool, Option("--all", help="List every row of a long table.")] = False,
    output: Annotated[
        Literal["table", "json", "html"],
        Option("--output", "-o", help="A table for people, JSON for programs, or a page with pictures."),
    ] = "table",
) -> None:
    """Show what every worker would do to a fleet file, a kubectl dump, a cluster or a cloud. Only reads."""
    if maintain is None and (at_once or cold):
        raise BadInput("--at-once and --cold go with --maintain")
    request = None if maintain is None else maintenance_request(maintain, at_once, cold)
    cluster = Access(kubeconfig=kubeconfig, context=context) if kubeconfig or context else None
    with stages("Reading") as show:
        fleet, has_policy = read_input(file, nodes, workloads, policy, cluster, cloud, columns)
        fleet = consolidating(fleet) if consolidate else fleet
        fleet = all_migratable(fleet) if migratable else fleet
        fleet = overcommitted(fleet, overcommit) if overcommit else fleet
        known, now = read_prices(prices, fleet), datetime.now(UTC)
        outcome = plan_fleet(fleet, now, show, request, known, estimate=not (has_policy or request))
    if output == "json":
        print_json(outcome)
    elif output == "html":
        assumed = ["every workload may move unless it is pinned"] * migratable
        assumed += [f"the nodes are overcommitted, with {ratio}" for ratio in overcommit or ()]
        sys.stdout.buffer.write(plan_page(outcome, now, assumed).encode())
    else:
        print_plan(outcome, request, whole=whole)
