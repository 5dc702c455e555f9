"""The commands `get` and `describe`, which show a running fleet's objects."""

import asyncio
import sys
from collections.abc import Callable, Hashable
from time import monotonic
from typing import Annotated, Literal

from typer import Argument, Option

from dunnage.cli.base.errors import BadInput, Failure
from dunnage.cli.base.options import Config, FleetName
from dunnage.cli.base.terminal import GrowingTable, ending_with_its_reader, print_json, say
from dunnage.cli.config.client import current_state, with_fleet
from dunnage.cli.output.description import print_description
from dunnage.cli.output.tables import columns_of, print_views
from dunnage.engine.state import State
from dunnage.files.errors import suggest
from dunnage.files.spreadsheet import write_csv
from dunnage.files.writing import write_yaml
from dunnage.runtime.admin import views
from dunnage.runtime.admin.list_filter import ListFilter, read_filter
from dunnage.runtime.admin.views import View
from dunnage.runtime.base.tasks import task_group
from dunnage.runtime.fleet.handles import Fleet
from dunnage_schemas.codec import encode, to_builtins
from dunnage_schemas.kinds import KINDS

_POLICY = "policy"
# In these lists, several rows may go by one name.
_SHARING_NAMES = ("moves", "notes", "gangs")
# A watch rests for this many times as long as its last look took, so that it is light on a large fleet.
_REST_FACTOR, _LEAST_REST_SECONDS = 4, 0.1
_Output = Literal["table", "wide", "json", "yaml", "csv"]


def _kinds(incomplete: str) -> list[str]:
    return [kind for kind in (*views.LISTS, _POLICY) if kind.startswith(incomplete)]


_Kind = Annotated[
    str,
    Argument(help=f"One of {', '.join(_kinds(''))}; or its singular.", metavar="KIND", autocompletion=_kinds),
]


def get(
    kind: _Kind,
    names: Annotated[list[str] | None, Argument(help="Only these.", metavar="[NAME]...")] = None,
    selector: Annotated[
        list[str] | None,
        Option("--selector", "-l", help="Only those with these labels, as kubectl.", metavar="KEY=VALUE"),
    ] = None,
    node: Annotated[list[str] | None, Option(help="Only those on this node.", metavar="NAME")] = None,
    state: Annotated[list[str] | None, Option(help="Only those in this state.", metavar="STATE")] = None,
    project: Annotated[
        str | None, Option(help="Only the workloads of this project or namespace, in detail.", metavar="ID")
    ] = None,
    watch: Annotated[bool, Option("--watch", "-w", help="Go on with each change until Ctrl-C.")] = False,
    output: Annotated[
        _Output, Option("--output", "-o", help="`wide` is a table with more columns.")
    ] = "table",
    config: Config = None,
    fleet: FleetName = None,
) -> None:
    """List a fleet's objects of one kind, its gangs, moves or notes, or show its policy."""
    plural, names = _plural(kind), names or []
    given = {"name": names, "selector": selector or [], "node": node or [], "state": state or []}
    given["project"] = [] if project is None else [project]
    if plural == _POLICY:
        if any(given.values()) or watch or output == "csv":
            raise BadInput("get policy takes no name, filter or --watch, and is written as YAML or JSON")
        _print_document(current_state(config, fleet).policy, "json" if output == "json" else "yaml")
        return
    wanted = read_filter(plural, given, "--")
    if watch:
        if output in ("csv", "yaml"):
            raise BadInput("--watch writes a table, or JSON Lines with -o json")
        with_fleet(config, fleet, lambda fleet: _watch(fleet, wanted, output))
        return
    listed = _named(current := current_state(config, fleet), wanted)
    for name in node or ():
        if not listed and name not in current.nodes:
            raise Failure(f"there is no node {name!r}{suggest(name, current.nodes)}")
    if output in ("json", "yaml"):
        is_one = len(names) == len(listed) == 1 and plural not in _SHARING_NAMES
        _print_document(listed[0] if is_one else listed, output)
    elif output == "csv":
        sys.stdout.buffer.write(write_csv(to_builtins(listed)))
    elif listed:
        print_views(plural, listed, detailed=project is not None, wide=output == "wide")
    elif project is not None:
        say(
            f"There are no {'such ' * (sum(map(bool, given.values())) > 1)}{plural} in the project {project}."
        )
    else:
        say(f"There are no {'such ' * any(given.values())}{plural}.")


def describe(
    kind: _Kind,
    names: Annotated[list[str], Argument(metavar="NAME...")],
    config: Config = None,
    fleet: FleetName = None,
) -> None:
    """Show an object in full, with what is on it and what is being done to it."""
    if (plural := _plural(kind)) == _POLICY:
        raise BadInput("`dunnage get policy` shows the policy")
    state = current_state(config, fleet)
    for number, view in enumerate(_named(state, read_filter(plural, {"name": names}))):
        if number:
            say()
        print_description(state, plural, view)


def _plural(kind: str) -> str:
    word, known = kind.lower(), _kinds("")
    for plural in word, f"{word}s":
        if plural in known:
            return plural
    hint = suggest(word, known) or f"; there are {', '.join(known)}"
    raise BadInput(f"there is no kind {kind!r:.60}{hint}")


def _views(state: State, wanted: ListFilter) -> list[View]:
    records, view = views.listing(state, wanted.plural)
    return list(map(view, wanted.apply(state, records)))


def _named(state: State, wanted: ListFilter) -> list[View]:
    """Return the wanted views. A name that nothing has is an error."""
    records, view = views.listing(state, wanted.plural)
    if (names := wanted.wanted.get("name")) and wanted.plural not in _SHARING_NAMES:
        records = read_filter(wanted.plural, {"name": [*names]}).apply(state, records)
        for name in sorted({*names} - {view(record)["name"] for record in records}):
            kind = next(kind for kind in KINDS if kind.plural == wanted.plural)
            raise Failure(f"there is no {kind.name} {name!r}{suggest(name, state.tables[kind.table])}")
    return list(map(view, wanted.apply(state, records)))


def _print_document(value: object, output: str) -> None:
    if output == "json":
        print_json(value)
    else:
        sys.stdout.buffer.write(write_yaml(to_builtins(value)).encode())


async def _watch(fleet: Fleet, wanted: ListFilter, output: _Output) -> None:
    """Changes that follow each other quickly are shown as one."""
    shown, show, revision = dict[Hashable, View](), _change_printer(wanted.plural, output), 0
    async with task_group(fleet.mirror.follow()):
        while True:
            state = await fleet.mirror.until(lambda state: state.revision != revision)  # noqa: B023
            began, revision = monotonic(), state.revision
            latest = {_identity(wanted.plural, view): view for view in _views(state, wanted)}
            changes = [
                ("MODIFIED" if key in shown else "ADDED", view)
                for key, view in latest.items()
                if shown.get(key) != view
            ]
            changes += (("DELETED", view) for key, view in shown.items() if key not in latest)
            with ending_with_its_reader():
                show(changes)
                sys.stdout.flush()
            shown = latest
            await asyncio.sleep(max(_LEAST_REST_SECONDS, _REST_FACTOR * (monotonic() - began)))


def _identity(plural: str, view: View) -> Hashable:
    if plural == "notes":
        return tuple(view.values())
    return view["id"] if plural == "moves" else (view["name"], plural == "gangs" and view.get("project"))


def _change_printer(plural: str, output: _Output) -> Callable[[list[tuple[str, View]]], None]:
    table = GrowingTable()

    def show(changes: list[tuple[str, View]]) -> None:
        if output == "json":
            lines = (encode({"type": change, "object": view}) + b"\n" for change, view in changes)
            sys.stdout.buffer.writelines(lines)
        elif changes:
            columns = columns_of(plural, [view for _, view in changes], wide=output == "wide")
            table.add(
                [
                    {"event": change, **{title: cell(view) for title, cell in columns.items()}}
                    for change, view in changes
                ]
            )

    return show
