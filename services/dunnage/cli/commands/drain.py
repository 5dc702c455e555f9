"""The commands that close and open nodes: `cordon`, `drain`, `uncordon` and `undrain`."""

from typing import Annotated

from typer import Argument, Option

from dunnage.cli.base.errors import Failure
from dunnage.cli.base.options import WAIT_SECONDS, Cold, Config, FleetName, Timeout
from dunnage.cli.base.terminal import print_table, say
from dunnage.cli.config.client import current_state, request, with_fleet, within
from dunnage.cli.output.move_reporter import MoveReporter
from dunnage.engine.model.wording import counted
from dunnage.engine.planners.descheduler import plan_drains
from dunnage.engine.planners.maintenance.emptying import why_not_emptied
from dunnage.engine.planners.maintenance.preview import preview_drain
from dunnage.engine.rules import Refused
from dunnage.engine.state import State
from dunnage.runtime.base.tasks import now, task_group
from dunnage.runtime.fleet.handles import Fleet
from dunnage_schemas import inbound

_Nodes = Annotated[list[str], Argument(metavar="NODE...")]
_Reason = Annotated[str | None, Option(help="Why, for whoever looks at the nodes later.", metavar="TEXT")]


def cordon(nodes: _Nodes, reason: _Reason = None, config: Config = None, fleet: FleetName = None) -> None:
    """Close nodes to new workloads until `uncordon`. What runs there stays."""
    first, *others = names = list(dict.fromkeys(nodes))
    event = inbound.CordonRequest(node=first, also=tuple(others), reason=reason or None)
    state = with_fleet(
        config, fleet, lambda fleet: request(fleet, event, f"cannot cordon {', '.join(names)}")
    )
    for name in names:
        is_emptying = name in state.nodes and state.nodes[name].is_emptying
        say(
            f"{name} is closed already, and goes on being emptied." if is_emptying else f"{name} is cordoned."
        )


def drain(
    nodes: _Nodes,
    reason: _Reason = None,
    cold: Cold = False,
    evict: Annotated[
        list[str] | None,
        Option(help="End this workload instead of moving it. Repeatable.", metavar="WORKLOAD"),
    ] = None,
    dry_run: Annotated[
        bool, Option("--dry-run", help="Only say what would move; exit 1 if something would stay.")
    ] = False,
    wait: Annotated[
        bool, Option("--wait", help="Wait until they are empty; exit 1 if something cannot move.")
    ] = False,
    timeout: Timeout = WAIT_SECONDS,
    config: Config = None,
    fleet: FleetName = None,
) -> None:
    """Close nodes until `undrain`, and move their workloads away. Works in any mode."""
    first, *others = names = list(dict.fromkeys(nodes))
    victims = tuple(dict.fromkeys(evict or ()))
    event = inbound.DrainRequest(
        node=first, also=tuple(others), cold=cold, reason=reason or None, evict=victims
    )
    refused = f"cannot drain {', '.join(names)}"

    async def work(fleet: Fleet) -> None:
        state = await request(fleet, event, refused)
        for node in names:
            say(
                f"{node} is closed, with {counted(len(state.accounts.of(node).residents), 'workload')} on it."
            )
        for victim in victims:
            say(f"{victim} is being evicted.")
        if wait:
            _name_blockers(state, names, named := set[str]())
            late = f"{', '.join(names)} {'are not all' if others else 'is not'} empty after {timeout:g} s"
            async with within(timeout, late), task_group(fleet.mirror.follow()):
                await _until_empty(fleet, names, state.revision, named)

    if dry_run:
        _print_preview(current_state(config, fleet), event, refused)
    else:
        with_fleet(config, fleet, work)


def _print_preview(state: State, event: inbound.DrainRequest, refused: str) -> None:
    try:
        preview = preview_drain(state, event, now())
    except Refused as refusal:
        raise Failure(f"{refused}: {refusal}") from None
    if preview.moves:
        rows = ([move.workload, move.source, move.to, move.method] for move in preview.moves)
        print_table(["workload", "from", "to", "method"], rows)
    for victim in event.evict:
        say(f"{victim} would be evicted.")
    say(f"The drain would make {counted(len(preview.moves), 'move')}. Nothing was changed.")
    if preview.staying:
        reasons = (f"{name}: {why}" for name, why in preview.staying.items())
        raise Failure(f"{counted(len(preview.staying), 'workload')} would stay:", *reasons)


def _name_blockers(state: State, nodes: list[str], named: set[str]) -> None:
    """Say which workloads would stay even if every move succeeded, unless they are `named` already."""
    drains = (node.drain for name in nodes if (node := state.nodes.get(name)))
    if all(name in state.nodes for name in nodes):
        cold = any(order and order.cold for order in drains)
        event = inbound.DrainRequest(node=nodes[0], also=tuple(nodes[1:]), cold=cold)
        for name, why in preview_drain(state, event, now()).staying.items():
            if name not in named:
                named.add(name)
                say(f"{name} cannot leave: {why}")


async def _until_empty(fleet: Fleet, nodes: list[str], revision: int, named: set[str]) -> None:
    moves, left = MoveReporter(fleet.mirror.state), list(nodes)

    def advanced(state: State) -> bool:
        return state.revision >= revision and not state.undecidable

    while left:
        state = await fleet.mirror.until(advanced)
        revision = state.revision + 1
        setbacks = {"failed", "cancelled"} & moves.report(state, left)
        for node in list(left):
            if state.accounts.of(node).empty:
                say(f"{node} is empty.")
                left.remove(node)
            elif node not in state.nodes or not state.nodes[node].is_emptying:
                raise Failure(f"{node} is no longer being drained")
        if stuck := _why_stuck(state, left):
            places = f"{', '.join(left)}, which {'stays' if len(left) == 1 else 'stay'} closed"
            raise Failure(f"{counted(len(stuck), 'workload')} cannot leave {places}:", *stuck)
        if setbacks and left:
            _name_blockers(state, left, named)


def _why_stuck(state: State, nodes: list[str]) -> list[str]:
    """Returns why each workload that is left cannot move, once that holds for all of them."""
    residents = [name for node in nodes for name in sorted(state.accounts.of(node).residents)]
    if any(state.accounts.of(node).reservations for node in nodes):
        return []
    if any(move.source in nodes or move.makes_room_for in residents for move in state.active_moves()):
        return []
    if any(state.workloads[name].eviction and not state.workloads[name].overdue for name in residents):
        return []
    plan = plan_drains(state, now())
    reasons = [plan.obstacles.get(("workload", name)) for name in residents]
    if not all(reasons):
        return []
    # Room is made for a workload only once the fleet's other moves have ended.
    if state.active_moves() and not all(why_not_emptied(state, node, now()) for node in nodes):
        return []
    return [reason for reason in reasons if reason]


def undrain(nodes: _Nodes, config: Config = None, fleet: FleetName = None) -> None:
    """Open closed nodes again. Their moves that have not started are cancelled."""
    _open(nodes, "drain", "drained", config, fleet)


def uncordon(nodes: _Nodes, config: Config = None, fleet: FleetName = None) -> None:
    """The same as `undrain`."""
    _open(nodes, "cordon", "cordoned", config, fleet)


def _open(nodes: list[str], verb: str, participle: str, config: Config, fleet: FleetName) -> None:
    async def work(fleet: Fleet) -> None:
        for name in nodes:
            state = await request(fleet, inbound.UndrainRequest(node=name), f"cannot un{verb} {name}")
            if name in state.nodes and state.nodes[name].cordoned:
                say(f"{name} is no longer {participle} by Dunnage, but its platform reports it as cordoned.")
            else:
                say(f"{name} is no longer {participle}.")

    with_fleet(config, fleet, work)
