"""The commands `explain` and `export`, which read a running fleet."""

import sys
from typing import Annotated, Literal

from msgspec import Raw
from typer import Option

from dunnage.cli.base.errors import Failure
from dunnage.cli.base.options import Config, FleetName, Format, Output
from dunnage.cli.base.terminal import print_json, print_table, say
from dunnage.cli.config.client import current_state
from dunnage.cli.output.narration import event_line
from dunnage.cli.output.tables import devices_text
from dunnage.cli.support.history import with_log
from dunnage.cli.support.past_workloads import last_facts
from dunnage.files.errors import suggest
from dunnage.files.writing import write_fleet
from dunnage.runtime.admin import fleet_export, views
from dunnage.runtime.admin.log_range import Logged, format_time
from dunnage_schemas.records import Explanation


def export(
    output: Annotated[Literal["yaml", "json"], Option("--output", "-o")] = "yaml",
    config: Config = None,
    fleet: FleetName = None,
) -> None:
    """Write a running fleet to standard output as a fleet file."""
    sys.stdout.buffer.write(write_fleet(fleet_export.exported(current_state(config, fleet)), output).encode())


def explain(
    workload: str, output: Output = Format.table, config: Config = None, fleet: FleetName = None
) -> None:
    """Say why a workload is where it is, or why it is nowhere."""
    state = current_state(config, fleet)
    view = views.explanation_view(state, workload)
    if view is None:
        past = with_log(config, fleet, lambda fleet: last_facts(fleet, workload))
        if not past:
            raise Failure(f"there is no workload {workload!r}{suggest(workload, state.workloads)}")
        _print_history(workload, past, output)
    elif output == Format.json:
        print_json(view)
    elif view["state"] == "asked":
        say(f"{workload} was only asked about: {view['reason']}")
        _print_decision(f"Answered at revision {view['decision'].revision}", view["decision"])
    elif view["state"] == "evicted":
        say(f"{workload} is gone: {view['reason']}")
        _print_facts(with_log(config, fleet, lambda fleet: last_facts(fleet, workload)))
    else:
        _print_explanation(view)


def _print_history(workload: str, past: list[Logged], output: Format) -> None:
    reason = f"it was last heard of at revision {past[-1].revision}, {format_time(past[-1].at)}"
    if output == Format.json:
        history = [Raw(fact.event) for fact in past]
        print_json(
            {"workload": workload, "state": "removed", "node": None, "reason": reason, "history": history}
        )
    else:
        say(f"{workload} is gone: {reason}")
        _print_facts(past)


def _print_facts(past: list[Logged]) -> None:
    if past:
        say()
    for fact in past:
        say(event_line(fact))


def _print_explanation(view: views.View) -> None:
    decision, current, answer = view["decision"], view["now"], view["answer"]
    where = f" on {view['node']} {devices_text(view['devices'])}".rstrip() if view["node"] else ""
    say(f"{view['workload']} is {view['state']}{where}: {views.headline(view)}")
    if (earlier := view["earlierEviction"]) and earlier.reason not in view["reason"]:
        say(f"It was evicted at revision {earlier.revision}, since {earlier.reason}.")
    if view["ladder"]:
        say()
        rungs = ([rung["name"], "yes" if rung["taken"] else "no", rung["reason"]] for rung in view["ladder"])
        print_table(["way to room", "taken", "why"], rungs)
    # A decision that looked at no node, such as a quota's refusal, has no filters or scores to show.
    if decision and decision.at and decision.nodes:
        at = f"{decision.at:%Y-%m-%d %H:%M:%S} UTC"
        _print_decision(f"Decided at revision {decision.revision}, {at}", decision)
    if current and (decision is None or current.reason != decision.reason):
        lead = "By the nodes alone" if current.winner and view["ladder"] else "As the fleet is now"
        _print_decision(f"{lead}, {current.reason}", current)
    if answer:
        _print_decision(f"Answered another scheduler at revision {answer.revision}: {answer.reason}", answer)
    if view["moves"] or view["notes"]:
        say()
    for move in view["moves"]:
        end = f"{move.state} ({move.detail})" if move.detail else move.state
        say(f"Move {move.id} from {move.source} to {move.to}, because {move.reason}: {end}")
    for note in view["notes"]:
        say(f"The {note['worker']}: {note['text']}")


def _print_decision(title: str, decision: Explanation) -> None:
    say()
    say(f"{title} (pipeline {decision.pipeline})")
    left, funnel = decision.nodes, [["all nodes", None, decision.nodes]]
    for filtered in decision.filters:
        left -= filtered.removed
        funnel.append([filtered.filter, filtered.removed, left])
    print_table(["filter", "removed", "left"], funnel)
    if ranked := list(filter(None, (decision.winner, decision.runner_up))):
        weighers = sorted({name for best in ranked for name in best.scores})
        say()
        rows = (
            [best.node, f"{best.score:.4f}", *(f"{best.scores.get(name, 0):.4f}" for name in weighers)]
            for best in ranked
        )
        print_table(["best nodes", "score", *weighers], rows)
    if miss := decision.nearest_miss:
        say()
        cause = f"which lacks {miss.short}" if miss.short else f"removed by {miss.filter}"
        say(f"Nearest miss: {miss.node}, {cause}")
