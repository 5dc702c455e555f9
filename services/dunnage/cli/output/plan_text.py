"""Prints a plan for people: a table for each kind of action, and then the summary."""

import shlex
from collections import Counter, defaultdict
from collections.abc import Iterable, Iterator, Sequence
from typing import NamedTuple

from dunnage.cli.base.terminal import print_table, say
from dunnage.cli.output import saving
from dunnage.cli.output.tables import devices_text, ratios_text, slots_text, some_of
from dunnage.engine.model.wording import counted
from dunnage.engine.planners.consolidation import cause_in
from dunnage.engine.planners.dry_run import Outcome
from dunnage.engine.planners.summary import Summary
from dunnage_schemas.inbound import MaintenanceRequest

_MOST_ROWS = 25
_MOST_NAMES = 10
_EXAMPLES = 3


class Section(NamedTuple):
    title: str
    header: Sequence[str]
    rows: list[Sequence[object]]


def sections(outcome: Outcome, *, whole: bool) -> Iterator[Section]:
    """Yields the tables that have rows. Unless they are to be `whole`, long lists of names are cut."""

    def section(title: str, header: Sequence[str], rows: Iterable[Sequence[object]]) -> Iterator[Section]:
        if listed := list(rows):
            yield Section(title, header, listed)

    def names(nodes: list[str]) -> str:
        return some_of(nodes, len(nodes) if whole else _MOST_NAMES)

    ratios = ((setting.node, ratios_text(setting.ratios)) for setting in outcome.overcommit)
    yield from section("Overcommit", ["node", "ratios"], ratios)
    grants = ((grant.workload, grant.reserved) for grant in outcome.grants)
    yield from section("Grants", ["workload", "reserved"], grants)
    slots = defaultdict[str, Counter[str]](Counter)
    for slot in outcome.reservations:
        slots[slot.name][slot.node] += 1
    held = ((name, nodes.total(), slots_text(nodes)) for name, nodes in slots.items())
    yield from section("Reservations", ["reservation", "slots", "nodes"], held)
    places = ((placed.workload, placed.node, devices_text(placed.devices)) for placed in outcome.placements)
    yield from section("Placements", ["workload", "node", "devices"], places)
    reasons = ((waiting.workload, waiting.reason) for waiting in outcome.unschedulable)
    yield from section("Unschedulable", ["workload", "reason"], reasons)
    waves = ((number, names(nodes)) for number, nodes in enumerate(outcome.waves, 1))
    yield from section("Maintenance", ["wave", "nodes"], waves)
    moves = ((move.wave or None, move.workload, move.source, move.to, move.reason) for move in outcome.moves)
    yield from section("Moves", ["wave", "workload", "from", "to", "reason"], moves)
    victims = ((victim.workload, victim.node, victim.taker, victim.reason) for victim in outcome.evictions)
    yield from section("Evictions", ["workload", "node", "for", "reason"], victims)
    resizes = ((resize.pool, resize.add, names(resize.remove)) for resize in outcome.scale)
    yield from section("Pools", ["pool", "add", "remove"], resizes)
    marks = ((mark.node, mark.state) for mark in outcome.pack_left)
    yield from section("Pack-left", ["node", "state"], marks)
    # The summary counts the nodes that are not emptied, so their notes are listed only while they are few.
    is_short = whole or len(outcome.notes) <= _MOST_ROWS
    notes = ([note] for note in outcome.notes if is_short or not cause_in(note))
    yield from section("Obstacles", ["note"], notes)


def totals(outcome: Outcome) -> str:
    added = sum(resize.add for resize in outcome.scale)
    removed = sum(len(resize.remove) for resize in outcome.scale)
    return (
        f"{len(outcome.placements):,} placed, {len(outcome.unschedulable):,} unschedulable, "
        f"{counted(len(outcome.grants), 'grant')}, {counted(len(outcome.moves), 'move')}, "
        f"{counted(len(outcome.evictions), 'eviction')}, "
        f"{counted(added, 'node')} added and {removed:,} removed."
    )


def print_plan(outcome: Outcome, maintenance: MaintenanceRequest | None, *, whole: bool) -> None:
    for section in sections(outcome, whole=whole):
        _print_section(section, whole)
    say(totals(outcome))
    if maintenance and outcome.waves:
        _print_how_to_run(maintenance, outcome.waves)
    if outcome.summary and (outcome.summary.before.nodes or outcome.summary.after.nodes):
        say()
        _print_summary(outcome.summary, whole)


def _print_section(section: Section, whole: bool) -> None:
    shown = section.rows if whole else section.rows[:_MOST_ROWS]
    say(section.title)
    print_table(section.header, shown)
    if more := len(section.rows) - len(shown):
        say(f"and {more:,} more, which --all lists")
    say()


def _print_how_to_run(request: MaintenanceRequest, waves: list[list[str]]) -> None:
    most = max(map(len, waves))
    flags = ["--at-once", str(most)] * (most > 1) + ["--cold"] * bool(request.cold)
    command = shlex.join(["dunnage", "maintain", request.selection, *flags])
    say(f"`{command}` maintains {counted(sum(map(len, waves)), 'node')} in {counted(len(waves), 'wave')}.")


def causes_section(summary: Summary) -> Section:
    rows: list[Sequence[object]] = [
        (f"{len(cause.nodes):,}", cause.cause, some_of(cause.nodes, _EXAMPLES))
        for cause in saving.causes(summary)
    ]
    return Section("What stands in the way of more", ["nodes", "each stays because", "such as"], rows)


def _print_summary(summary: Summary, whole: bool) -> None:
    if (causes := causes_section(summary)).rows:
        _print_section(causes, whole)
    print_table(["summary", *saving.moments(summary)], saving.rows(summary))
    say()
    for sentence in (saving.headline(summary), *saving.remarks(summary)):
        say(sentence)
