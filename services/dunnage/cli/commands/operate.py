"""An operator's controls: `drain`, `undrain`, `move`, `cancel`, `pause`, `resume` and `confirm`."""

from typing import Annotated

from typer import Argument, Option

from dunnage.cli.base.errors import Failure
from dunnage.cli.base.options import Cold, Config, FleetName, Timeout
from dunnage.cli.base.terminal import counted, say
from dunnage.cli.config.client import LEDGER_SECONDS, logged, reach_ledger, request, with_fleet, within
from dunnage.cli.output.move_reporter import MoveReporter
from dunnage.engine.planners.descheduler import plan_drains
from dunnage.engine.planners.maintenance.emptying import why_not_emptied
from dunnage.engine.rules.mobility import in_order
from dunnage.engine.state import State
from dunnage.runtime.base.tasks import now, task_group
from dunnage.runtime.fleet.handles import Fleet
from dunnage_schemas import inbound

_WAIT_SECONDS = 3600.0
_Nodes = Annotated[list[str], Argument(metavar="NODE...")]


def drain(
    nodes: _Nodes,
    cold: Cold = False,
    wait: Annotated[
        bool, Option("--wait", help="Wait until they are empty; exit 1 if something cannot move.")
    ] = False,
    timeout: Timeout = _WAIT_SECONDS,
    config: Config = None,
    fleet: FleetName = None,
) -> None:
    """Close nodes until `undrain`, and move their workloads away. Works in any mode."""
    first, *others = names = list(dict.fromkeys(nodes))

    async def work(fleet: Fleet) -> None:
        event = inbound.DrainRequest(node=first, also=tuple(others), cold=cold)
        state = await request(fleet, event, f"cannot drain {', '.join(names)}")
        for node in names:
            say(
                f"{node} is closed, with {counted(len(state.accounts.of(node).residents), 'workload')} on it."
            )
        if wait:
            late = f"{', '.join(names)} {'are not all' if others else 'is not'} empty after {timeout:g} s"
            async with within(timeout, late), task_group(fleet.mirror.follow()):
                await _until_empty(fleet, names, state.revision)

    with_fleet(config, fleet, work)


async def _until_empty(fleet: Fleet, nodes: list[str], revision: int) -> None:
    moves, left = MoveReporter(fleet.mirror.state), list(nodes)

    def advanced(state: State) -> bool:
        return state.revision >= revision and not state.undecidable

    while left:
        state = await fleet.mirror.until(advanced)
        revision = state.revision + 1
        moves.report(state, left)
        for node in list(left):
            if state.accounts.of(node).empty:
                say(f"{node} is empty.")
                left.remove(node)
            elif node not in state.nodes or state.nodes[node].drain is None:
                raise Failure(f"{node} is no longer being drained")
        if stuck := _why_stuck(state, left):
            places = f"{', '.join(left)}, which {'stays' if len(left) == 1 else 'stay'} closed"
            raise Failure(f"{counted(len(stuck), 'workload')} cannot leave {places}:", *stuck)


def _why_stuck(state: State, nodes: list[str]) -> list[str]:
    """Returns why each workload that is left cannot move, once that holds for all of them."""
    residents = [name for node in nodes for name in sorted(state.accounts.of(node).residents)]
    if any(state.accounts.of(node).reservations for node in nodes):
        return []
    if any(move.source in nodes or move.makes_room_for in residents for move in state.active_moves()):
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
    """Open drained nodes again. Their moves that have not started are cancelled."""

    async def work(fleet: Fleet) -> None:
        for node in nodes:
            await request(fleet, inbound.UndrainRequest(node=node), f"cannot undrain {node}")
            say(f"{node} is no longer drained.")

    with_fleet(config, fleet, work)


def move(
    workload: str,
    to: Annotated[
        str | None, Option(help="The destination; by default the best node.", metavar="NODE")
    ] = None,
    wait: Annotated[bool, Option("--wait", help="Wait for its end; exit 1 unless it succeeds.")] = False,
    timeout: Timeout = _WAIT_SECONDS,
    config: Config = None,
    fleet: FleetName = None,
) -> None:
    """Move one workload. Works in any mode."""

    async def work(fleet: Fleet) -> None:
        state = await request(fleet, inbound.MoveRequest(workload=workload, to=to), f"cannot move {workload}")
        # Its history may have passed to a successor already.
        if not (moves := in_order(move for move in state.moves.values() if move.workload == workload)):
            raise Failure(f"{workload} was removed")
        planned = moves[-1]
        say(f"Move {planned.id} takes {workload} from {planned.source} to {planned.to}.")
        if wait:
            late = f"the move has not ended after {timeout:g} s"
            async with within(timeout, late), task_group(fleet.mirror.follow()):
                state = await fleet.mirror.until(
                    lambda state: state.moves.get(planned.id) not in state.active_moves()
                )
            if (ended := state.moves.get(planned.id)) is None:
                raise Failure(f"{workload} was removed")
            if ended.state != "succeeded":
                raise Failure(f"the move ended as {ended.state}: {ended.detail}")
            say("It succeeded.")

    with_fleet(config, fleet, work)


def cancel(workload: str, config: Config = None, fleet: FleetName = None) -> None:
    """Cancel a workload's move, if it has not started."""
    event = inbound.CancelRequest(workload=workload)
    with_fleet(config, fleet, lambda fleet: request(fleet, event, f"cannot cancel the move of {workload}"))
    say(f"The move of {workload} is cancelled.")


def pause(config: Config = None, fleet: FleetName = None) -> None:
    """Cancel planned moves, and start nothing disruptive until `resume`. Placement goes on."""
    state = with_fleet(config, fleet, lambda fleet: request(fleet, inbound.PauseRequest(), "cannot pause"))
    say(f"The fleet is paused, with {counted(len(state.active_moves()), 'move')} still running.")


def resume(config: Config = None, fleet: FleetName = None) -> None:
    """End a pause."""
    with_fleet(config, fleet, lambda fleet: request(fleet, inbound.ResumeRequest(), "cannot resume"))
    say("The fleet is no longer paused.")


def confirm(timeout: Timeout = _WAIT_SECONDS, config: Config = None, fleet: FleetName = None) -> None:
    """Confirm that the workloads and nodes whose removal is held are gone, so that pools may shrink."""

    async def work(fleet: Fleet) -> None:
        await reach_ledger(fleet, LEDGER_SECONDS)
        state = await fleet.mirror.catch_up()
        if not state.braked:
            say("No removal is held.")
            return
        await logged(fleet, await fleet.inbox.publish([inbound.RemovalConfirmation()]), timeout)
        say(f"Confirmed {counted(len(state.removals), 'held removal')}, and pools may shrink again.")

    with_fleet(config, fleet, work)
