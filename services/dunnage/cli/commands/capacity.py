"""`capacity`: says how many more workloads fit, and what the loss of some nodes would strand."""

from collections.abc import Mapping, Sequence
from datetime import UTC, datetime
from functools import cache
from typing import Annotated

from typer import Exit, Option

from dunnage.cli.base import options
from dunnage.cli.base.errors import BadInput
from dunnage.cli.base.terminal import print_json, print_table, progress, say, warn
from dunnage.cli.config.client import current_state
from dunnage.cli.config.inputs import read_input
from dunnage.engine.planners.capacity import Answer, answer
from dunnage.engine.planners.capacity.fit import Fit
from dunnage.engine.planners.capacity.loss import EachLoss, Lost
from dunnage.engine.planners.capacity.overview import Overview
from dunnage.engine.planners.capacity.wording import amounts_text, rounded
from dunnage.engine.planners.dry_run import load_settled
from dunnage.files.errors import suggest
from dunnage.platforms.kubernetes.base.settings import Access
from dunnage.runtime.admin.capacity_question import Words, read_question

_MOST_ROWS = 25


def _for_fit(words: str, metavar: str) -> object:
    return Option(help=f"With --fit: {words}", metavar=metavar)


def capacity(
    file: options.FleetPath = None,
    fit: Annotated[
        str | None, Option(help="How many more of a size fit, such as cpu=16,memory=64Gi.", metavar="SIZE")
    ] = None,
    selector: Annotated[list[str] | None, _for_fit("only on nodes with this label.", "KEY=VALUE")] = None,
    trait: Annotated[list[str] | None, _for_fit("only on nodes with this trait.", "NAME")] = None,
    toleration: Annotated[list[str] | None, _for_fit("also on nodes with this taint.", "KEY[=VALUE]")] = None,
    project: Annotated[str | None, _for_fit("for this project, with its quota and its slots.", "ID")] = None,
    protected: Annotated[
        bool, Option("--protected", help="With --fit: protected ones, which need failover room too.")
    ] = False,
    lose: Annotated[
        list[str] | None, Option(help="What losing the nodes with this label strands.", metavar="KEY=VALUE")
    ] = None,
    lose_each: Annotated[
        str | None, Option(help="The same for each value of a label; @name for each node.", metavar="KEY")
    ] = None,
    nodes: options.NodeTables = None,
    workloads: options.WorkloadTables = None,
    columns: options.Columns = None,
    policy: options.PolicyPath = None,
    kubeconfig: options.Kubeconfig = None,
    context: options.KubeContext = None,
    cloud: options.Cloud = None,
    output: options.Output = options.Format.table,
    config: options.Config = None,
    fleet: options.FleetName = None,
) -> None:
    """Say how many more fit, or what a loss would strand, in a running fleet or whatever `plan` reads."""
    words = Words(
        fit, selector or (), trait or (), toleration or (), project, protected, lose or (), lose_each
    )
    question, warnings = read_question(words, lambda name: f"--{name.replace('_', '-')}")
    cluster = Access(kubeconfig=kubeconfig, context=context) if kubeconfig or context else None
    if file or nodes or workloads or cluster or cloud:
        state = load_settled(
            read_input(file, nodes, workloads, policy, cluster, cloud, columns).fleet, datetime.now(UTC)
        )
    elif policy:
        raise BadInput("--policy goes with a file; to try one on a running fleet, give it `dunnage export`")
    else:
        state = current_state(config, fleet)
    for name in question.fit.requests.keys() - state.resource_names.keys() if question.fit else ():
        warnings.append(f"no node has any {name}{suggest(name, state.resource_names)}")
    for warning in sorted(warnings):
        warn(warning)
    with progress("Counting", 100) as show:
        show_once = cache(show)
        found = answer(state, question, lambda done, total: show_once(100 * done // total))
    (print_json if output == options.Format.json else _print)(found)
    losses = found.domains if isinstance(found, EachLoss) else [found] if isinstance(found, Lost) else []
    if any(loss.stranded for loss in losses):
        raise Exit(1)


def _print(found: Answer) -> None:
    for sentence in found.summary:
        say(sentence)
    match found:
        case Fit():
            rows = [(f"{limit.nodes:,}", f"{limit.fit:,}", limit.cause) for limit in found.limits]
            _section(["nodes", "room for", "limit"], rows)
        case Lost():
            _print_stranded(found.stranded, found.reasons)
        case EachLoss():
            _print_domains(found)
        case Overview():
            _print_overview(found)


def _section(header: Sequence[str], rows: Sequence[Sequence[object]], total: int = 0) -> None:
    if rows:
        say()
        print_table(header, rows[:_MOST_ROWS])
        if (more := max(total, len(rows)) - len(rows[:_MOST_ROWS])) > 0:
            say(f"{more:,} more are listed with -o json.")


def _print_stranded(stranded: Sequence[str], reasons: Mapping[str, str]) -> None:
    _section(["stranded", "reason"], list(reasons.items()), len(stranded))


def _print_domains(found: EachLoss) -> None:
    domains = sorted(found.domains, key=lambda each: (-len(each.stranded), -len(each.displaced)))
    rows = [
        (
            each.value,
            each.nodes,
            len(each.displaced),
            len(each.stranded),
            amounts_text(each.stranded_requests),
        )
        for each in domains
    ]
    _section(["domain", "nodes", "displaced", "stranded", "which need"], rows)
    reasons = {name: reason for domain in domains for name, reason in domain.reasons.items()}
    _print_stranded([name for domain in domains for name in domain.stranded], reasons)


def _print_overview(found: Overview) -> None:
    header = ["resource", "total", "used", "set aside", "on closed nodes", "free", "most on one node"]
    rows = []
    for room in found.resources:
        amounts = (
            room.total,
            room.used,
            room.set_aside or None,
            room.closed or None,
            room.free,
            room.most_on_one_node,
        )
        rows.append(
            [room.resource, *(None if each is None else rounded(room.resource, each) for each in amounts)]
        )
    _section(header, rows)
    sizes = [(size.requests, f"{size.workloads:,}", f"{size.fit:,}") for size in found.sizes]
    _section(["common size", "workloads", "more that fit"], sizes)
    say()
    say("Ask for more with --fit cpu=16,memory=64Gi, --lose KEY=VALUE or --lose-each KEY.")
