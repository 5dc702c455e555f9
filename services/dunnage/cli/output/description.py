"""The text of `dunnage describe`."""

from collections.abc import Iterable, Iterator, Sequence

from dunnage.cli.base.terminal import say
from dunnage.cli.output.tables import (
    amount_text,
    node_status,
    pairs_text,
    print_views,
    ratios_text,
    taint_text,
)
from dunnage.engine.model.shape import taints_of
from dunnage.engine.rules.mobility import why_pinned
from dunnage.engine.state import State
from dunnage.files.writing import write_yaml
from dunnage.runtime.admin import views
from dunnage.runtime.admin.list_filter import read_filter
from dunnage.runtime.admin.views import View
from dunnage_schemas.codec import to_builtins

_Field = tuple[str, Sequence[object]]


def print_description(state: State, plural: str, view: View) -> None:
    """A node has a layout of its own. Anything else is shown as YAML."""
    name = view.get("name", "")
    if plural == "nodes":
        _print_fields(_node_fields(state, view))
        for listed in "workloads", "moves", "reservations", "notes":
            _print_list(state, listed, node=name)
        return
    for line in write_yaml(to_builtins(view)).splitlines():
        say(line)
    if plural == "workloads":
        for listed in "moves", "notes":
            _print_list(state, listed, name=name)


def _node_fields(state: State, view: View) -> Iterator[_Field]:
    node = state.nodes[view["name"]]
    yield "Name", [node.name]
    yield "Status", [node_status(view)]
    closed = [f"by the {node.drain.by}, because {node.drain.reason}"] if node.drain else []
    yield "Closed", closed + ["by its platform, which reports it as cordoned"] * node.cordoned
    yield "Fault", [node.fault]
    yield "Unusable", [node.unusable]
    yield "Kept", [node.kept_because or "it is never emptied to save cost"] * node.keep
    yield "Pool", [node.pool]
    yield "Machine", [node.machine]
    yield "Labels", [pairs_text({key: value}) for key, value in sorted(node.labels.items())]
    yield "Traits", node.traits
    yield "Taints", list(map(taint_text, taints_of(node)))
    marks = ((group, (mark.assignment, mark.pack_left)) for group, mark in node.marks.items())
    yield "Marks", [f"{group}: {', '.join(filter(None, words))}" for group, words in marks]
    yield "Overcommit", [ratios_text(node.overcommit)]
    yield (
        "Reserved",
        [
            f"{amount_text(name, view['reserved'][name])} of {amount_text(name, limit)} {name}"
            for name, limit in view["limit"].items()
        ],
    )
    yield "Rejected", [f"{each.workload}: {each.reason}" for each in node.rejections.values()]
    pinned = ((workload.name, why_pinned(workload)) for workload in state.residents(node.name))
    yield "Cannot move", sorted(f"{name}: {why}" for name, why in pinned if why)


def _print_fields(fields: Iterable[_Field]) -> None:
    for title, values in fields:
        for number, value in enumerate(filter(None, values)):
            say(f"{'' if number else f'{title}:':<14}{value}")


def _print_list(state: State, plural: str, **wanted: str) -> None:
    records, view = views.listing(state, plural)
    if chosen := read_filter(plural, {key: [value] for key, value in wanted.items()}).apply(state, records):
        say()
        say(f"{plural.title()}:")
        print_views(plural, list(map(view, chosen)))
