"""An operator's controls: `move`, `cancel`, `pause`, `resume` and `confirm`."""

from typing import Annotated

from typer import Option

from dunnage.cli.base.errors import Failure
from dunnage.cli.base.options import WAIT_SECONDS, Config, FleetName, Timeout
from dunnage.cli.base.terminal import say
from dunnage.cli.config.client import LEDGER_SECONDS, logged, reach_ledger, request, with_fleet, within
from dunnage.engine.model.wording import counted
from dunnage.engine.rules.mobility import in_order
from dunnage.runtime.base.tasks import task_group
from dunnage.runtime.fleet.handles import Fleet
from dunnage_schemas import inbound


def move(
    workload: str,
    to: Annotated[
        str | None, Option(help="The destination; by default the best node.", metavar="NODE")
    ] = None,
    wait: Annotated[bool, Option("--wait", help="Wait for its end; exit 1 unless it succeeds.")] = False,
    timeout: Timeout = WAIT_SECONDS,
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


def confirm(timeout: Timeout = WAIT_SECONDS, config: Config = None, fleet: FleetName = None) -> None:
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
