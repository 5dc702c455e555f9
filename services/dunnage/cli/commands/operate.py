"""An operator's controls: `drain`, `undrain`, `move`, `cancel`, `pause`, `resume` and `confirm`."""

from typing import Annotated

from typer import Option

from dunnage.cli.base.errors import Failure
from dunnage.cli.base.options import Config, FleetName, Timeout
from dunnage.cli.base.terminal import counted, say
from dunnage.cli.config.client import LEDGER_SECONDS, logged, reach_ledger, request, with_fleet, within
from dunnage.engine.planners.descheduler import plan_drains
from dunnage.engine.rules.mobility import in_order
from dunnage.engine.state import State
from dunnage.runtime.base.tasks import now, task_group
from dunnage.runtime.fleet.handles import Fleet
from dunnage_schemas import inbound

_WAIT_SECONDS = 3600.0


def drain(
    node: str,
    cold: Annotated[bool, Option("--cold", help="Move its stopped workloads too.")] = False,
    wait: Annotated[
        bool, Option("--wait", help="Wait until it is empty; exit 1 if something cannot move.")
    ] = False,
    timeout: Timeout = _WAIT_SECONDS,
    config: Config = None,
    fleet: FleetName = None,
) -> None:
    """Close a node until `undrain`, and move its workloads away. Works in any mode."""

    async def work(fleet: Fleet) -> None:
        state = await request(fleet, inbound.DrainRequest(node=node, cold=cold), f"cannot drain {node}")
        say(f"{node} is closed, with {counted(len(state.accounts.of(node).residents), 'workload')} on it.")
        if wait:
            late = f"{node} is not empty after {timeout:g} s"
            async with within(timeout, late), task_group(fleet.mirror.follow()):
                await _until_empty(fleet, node, state.revision)

    with_fleet(config, fleet, work)


async def _until_empty(fleet: Fleet, node: str, revision: int) -> None:
    reported = {move.id: move.state for move in fleet.mirror.state.moves.values() if move.finished_at}

    def advanced(state: State) -> bool:
        return state.revision >= revision and not state.undecidable

    while True:
        state = await fleet.mirror.until(advanced)
        revision, account = state.revision + 1, state.accounts.of(node)
        for move in state.moves.values():
            if move.source == node and reported.get(move.id) != move.state:
                reported[move.id] = move.state
                say(f"{move.workload} to {move.to}: {move.state} ({len(account.residents)} left)")
        if account.empty:
            say(f"{node} is empty.")
            return
        if node not in state.nodes or state.nodes[node].drain is None:
            raise Failure(f"{node} is no longer being drained")
        if stuck := _why_stuck(state, node):
            left = counted(len(stuck), "workload")
            raise Failure(f"{left} cannot leave {node}, which stays closed:", *stuck)


def _why_stuck(state: State, node: str) -> list[str]:
    """Returns why each workload that is left cannot move, once that holds for all of them."""
    account = state.accounts.of(node)
    if account.reservations or any(move.makes_room_for in account.residents for move in state.active_moves()):
        return []
    # Planning takes workloads off the node for a moment, and an account that becomes empty is not used again.
    residents = sorted(account.residents)
    plan = plan_drains(state, now())
    reasons = [plan.obstacles.get(("workload", name)) for name in residents]
    return [reason for reason in reasons if reason] if all(reasons) else []


def undrain(node: str, config: Config = None, fleet: FleetName = None) -> None:
    """Open a drained node again. Its moves that have not started are cancelled."""
    event = inbound.UndrainRequest(node=node)
    with_fleet(config, fleet, lambda fleet: request(fleet, event, f"cannot undrain {node}"))
    say(f"{node} is no longer drained.")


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
