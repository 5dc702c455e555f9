"""`get`, `explain` and `export`: reading a running fleet."""

import sys
from enum import StrEnum
from typing import Annotated, Literal

from typer import Argument, Option

from dunnage.cli import views
from dunnage.cli.client import current_state
from dunnage.cli.errors import BadInput, Failure
from dunnage.cli.options import Config, FleetName, Format, Output
from dunnage.cli.tables import devices_text, print_views
from dunnage.cli.terminal import print_json, print_table, say
from dunnage.engine.explain import decide
from dunnage.engine.mobility import history
from dunnage.engine.rules.holds import second_name
from dunnage.engine.shape import shape_of
from dunnage.engine.state import State
from dunnage.files.errors import suggest
from dunnage.files.fleet import write_fleet
from dunnage.files.spreadsheet import write_csv
from dunnage_schemas.codec import to_builtins
from dunnage_schemas.records import Explanation


class Kind(StrEnum):
    nodes = "nodes"
    workloads = "workloads"
    moves = "moves"
    pools = "pools"
    notes = "notes"


def get(
    kind: Annotated[Kind, Argument(help="Notes are workers' obstacles, and what `observe` mode would do.")],
    project: Annotated[
        str | None, Option(help="Only the workloads of this project or namespace, in detail.", metavar="ID")
    ] = None,
    output: Annotated[
        Literal["table", "json", "csv"],
        Option("--output", "-o", help="A table for people, JSON for programs, or CSV for spreadsheets."),
    ] = "table",
    config: Config = None,
    fleet: FleetName = None,
) -> None:
    """List a fleet's nodes, workloads, moves, pools or notes."""
    if project is not None and kind != Kind.workloads:
        raise BadInput(f"--project is for workloads, not {kind}")
    listed = _views(current_state(config, fleet), kind, project)
    if output == "json":
        print_json(listed)
    elif output == "csv":
        sys.stdout.buffer.write(write_csv(to_builtins(listed)))
    elif listed:
        print_views(kind, listed, detailed=project is not None)
    else:
        say(f"There are no {kind}{'' if project is None else f' in the project {project}'}.")


def _views(state: State, kind: Kind, project: str | None) -> list[views.View]:
    match kind:
        case Kind.nodes:
            return [views.node_view(state, node) for _, node in sorted(state.nodes.items())]
        case Kind.workloads:
            listed = (one for one in views.listed_workloads(state) if project in (None, one.project))
            return [views.workload_view(state, workload) for workload in listed]
        case Kind.pools:
            return [views.pool_view(state, pool) for _, pool in sorted(state.pools.items())]
        case Kind.moves:
            return views.move_views(state)
        case Kind.notes:
            return [views.note_view(note) for _, note in sorted(state.notes.items())]


def export(
    output: Annotated[Literal["yaml", "json"], Option("--output", "-o")] = "yaml",
    config: Config = None,
    fleet: FleetName = None,
) -> None:
    """Write a running fleet to standard output as a fleet file."""
    sys.stdout.buffer.write(write_fleet(views.exported(current_state(config, fleet)), output).encode())


def explain(
    workload: str, output: Output = Format.table, config: Config = None, fleet: FleetName = None
) -> None:
    """Say why a workload is where it is, or why it is nowhere."""
    state = current_state(config, fleet)
    record = state.workloads.get(workload)
    if record is None and workload in state.explanations:
        _explain_answer(state.explanations[workload], output)
        return
    if record is None:
        raise Failure(f"there is no workload {workload!r}{suggest(workload, state.workloads)}")
    view, decision = views.workload_view(state, record), state.explanations.get(workload)
    current = None if record.node else decide(state.pipeline, workload, shape_of(record))
    notes = [
        note for _, note in sorted(state.notes.items()) if (note.about, note.name) == ("workload", workload)
    ]
    if record.node:
        reason = decision.reason if decision else "the platform reported it there; Dunnage did not choose"
    else:
        reason = view.get("reason") or state.undecidable or "no scheduler has placed it yet"
    moves, answer = history(state, workload), state.explanations.get(second_name(workload))
    if output == Format.json:
        head = {"workload": workload, "state": record.state, "node": record.node, "devices": record.devices}
        rest = {
            "decision": decision,
            "now": current,
            "answer": answer,
            "moves": moves,
            "notes": list(map(views.note_view, notes)),
        }
        print_json({**head, "reason": reason, **rest})
        return
    where = f" on {record.node} {devices_text(record.devices)}".rstrip() if record.node else ""
    say(f"{workload} is {record.state}{where}: {reason}")
    if decision and decision.at:
        _print_decision(
            f"Decided at revision {decision.revision}, {decision.at:%Y-%m-%d %H:%M:%S} UTC", decision
        )
    if current and (decision is None or current.reason != decision.reason):
        _print_decision(f"As the fleet is now, {current.reason}", current)
    if answer:
        _print_decision(f"Answered another scheduler at revision {answer.revision}: {answer.reason}", answer)
    if moves or notes:
        say()
    for move in moves:
        end = f"{move.state} ({move.detail})" if move.detail else move.state
        say(f"Move {move.id} from {move.source} to {move.to}, because {move.reason}: {end}")
    for note in notes:
        say(f"The {note.worker}: {note.text}")


def _explain_answer(decision: Explanation, output: Format) -> None:
    """Another scheduler asked about a workload, and that is all that is known of it."""
    if output == Format.json:
        head: views.View = {"workload": decision.workload, "state": "asked", "node": None, "devices": {}}
        rest = {"decision": decision, "now": None, "answer": decision, "moves": (), "notes": ()}
        print_json({**head, "reason": decision.reason, **rest})
    else:
        say(f"{decision.workload} was only asked about: {decision.reason}")
        _print_decision(f"Answered at revision {decision.revision}", decision)


def _print_decision(title: str, decision: Explanation) -> None:
    say()
    say(f"{title} (pipeline {decision.pipeline})")
    left, funnel = decision.nodes, [["all nodes", None, decision.nodes]]
    for filtered in decision.filters:
        left -= filtered.removed
        funnel.append([filtered.filter, filtered.removed, left])
    print_table(["filter", "removed", "left"], funnel)
    if ranked := [one for one in (decision.winner, decision.runner_up) if one]:
        weighers = sorted({name for one in ranked for name in one.scores})
        say()
        rows = (
            [one.node, *(f"{score:.4f}" for score in (one.score, *(one.scores.get(w, 0) for w in weighers)))]
            for one in ranked
        )
        print_table(["best nodes", "score", *weighers], rows)
    if miss := decision.nearest_miss:
        say()
        say(
            f"Nearest miss: {miss.node}, "
            + (f"which lacks {miss.short}" if miss.short else f"removed by {miss.filter}")
        )
