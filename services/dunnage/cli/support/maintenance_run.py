"""Follows a maintenance: tells how it goes, and runs the operator's command for each node that is out.

The descheduler drives the maintenance, so nothing is lost when this ends halfway.
"""

import asyncio
import shlex

from dunnage.cli.base.errors import Failure
from dunnage.cli.base.terminal import say
from dunnage.cli.output.move_reporter import MoveReporter
from dunnage.cli.support.hooks import Hooks
from dunnage.engine.model.wording import counted
from dunnage.engine.rules.maintenance import IN_WAVE, at_stage, is_under_way, waiting_for
from dunnage.engine.state import State
from dunnage.runtime.base.tasks import task_group
from dunnage.runtime.fleet.handles import Fleet
from dunnage_schemas.inbound import MaintenanceReport
from dunnage_schemas.maintenance import Turn

_POLL_SECONDS = 0.1


class MaintenanceRun:
    def __init__(self, fleet: Fleet, selection: str, hooks: Hooks | None) -> None:
        self._fleet, self._selection, self._hooks = fleet, selection, hooks
        state = fleet.mirror.state
        self._moves, self._generation = MoveReporter(state), -1
        # The nodes in a wave are told of again, since they may be waiting for the operator.
        self._told = {name: turn for name, turn in state.turns.items() if turn.stage not in IN_WAVE}
        self._waits: set[str] = set()
        # The nodes that are out and that the command has been started for.
        self._started: set[str] = set()

    async def follow(self) -> State:
        """Returns the state once no node is due or in a wave. Raises `Failure` if it stops before that."""
        try:
            return await self._follow()
        except asyncio.CancelledError:
            await self._leave()
            raise

    async def _leave(self) -> None:
        """Wait for the operator's commands, so that a repeat starts no second one for the same node."""
        given_back = list[str]()
        if self._hooks and self._hooks.running:
            nodes = ", ".join(self._hooks.running)
            say(f"Waiting for the command to end for {nodes}. Press Ctrl-C again to leave it running.")
            while self._hooks.running:
                await asyncio.sleep(_POLL_SECONDS)
                given_back += await self._give_back()
        say(f"The maintenance of {self._selection} goes on without this command.")
        for name in at_stage(self._fleet.mirror.state, "emptying", "out"):
            if name not in given_back:
                say(f"{name} stays closed until you say `dunnage maintain --done {shlex.quote(name)}`.")
        say("Repeat the command to go on, or end the maintenance with `dunnage maintain --cancel`.")

    async def _follow(self) -> State:
        hooks = self._hooks
        async with task_group(self._fleet.mirror.follow()):
            while True:
                await self._give_back()
                state = await self._fleet.mirror.until(lambda _: True)
                roll = state.status.maintenance
                is_on = roll is not None and roll.selection == self._selection
                if is_on:
                    self._tell(state)
                    self._start_hooks(state)
                if not (hooks and hooks.running):
                    if hooks and hooks.failures:
                        raise Failure(
                            "the maintenance has stopped, and each of these nodes stays closed:",
                            *hooks.failures,
                            *(f"the command was not run for {name}" for name in self._unserved(state)),
                            "Repeat the command to try again, or use `dunnage maintain --done NODE`.",
                        )
                    if not is_on:
                        raise Failure(f"the maintenance of {self._selection} was ended by someone else")
                    if not is_under_way(state):
                        return state
                await asyncio.sleep(_POLL_SECONDS)

    async def _give_back(self) -> list[str]:
        """The inbox keeps the report, so the work is not lost if no ledger runs just now."""
        if nodes := list(self._hooks.succeeded() if self._hooks else ()):
            await self._fleet.inbox.publish([MaintenanceReport(node=node, outcome="done") for node in nodes])
        return nodes

    def _unserved(self, state: State) -> list[str]:
        return [name for name in at_stage(state, "emptying", "out") if name not in self._started]

    def _start_hooks(self, state: State) -> None:
        if (hooks := self._hooks) is None or state.status.paused or state.undecidable:
            return
        self._started &= state.turns_by_stage.of("out") | hooks.running.keys()
        for node in at_stage(state, "out"):
            if node not in self._started and state.accounts.of(node).empty and not hooks.failures:
                self._started.add(node)
                hooks.start(node, self._fleet.name)

    def _tell(self, state: State) -> None:
        if self._generation != state.generation("turns"):
            self._generation = state.generation("turns")
            changed = [turn for name, turn in state.turns.items() if self._told.get(name) != turn]
            for turn in sorted(changed, key=lambda turn: (turn.since, turn.node)):
                if turn.stage != "emptying":
                    self._moves.report(state, [turn.node])
                self._told[turn.node] = turn
                say(self._words(state, turn))
        self._moves.report(state, at_stage(state, "emptying"))
        waits = {f"Waiting for {name}: {why}." for name, why in waiting_for(state).items()}
        for name in self._unserved(state):
            if state.turns[name].stage == "out" and not state.accounts.of(name).empty:
                waits.add(f"Waiting for {name}: a workload has come to it since it was emptied.")
        if state.status.paused:
            waits.add("Waiting for `dunnage resume`: the fleet is paused.")
        for words in sorted(waits - self._waits):
            say(words)
        self._waits = waits

    def _words(self, state: State, turn: Turn) -> str:
        name = turn.node
        match turn.stage:
            case "emptying":
                workloads = counted(len(state.accounts.of(name).residents), "workload")
                price = f" It has a wave to itself, since {turn.reason}." if turn.reason else ""
                return f"{name} is closed, with {workloads} on it.{price}"
            case "out" if self._hooks:
                return f"{name} is empty, and the command is run for it."
            case "out":
                return f"{name} is empty and yours. Then run `dunnage maintain --done {shlex.quote(name)}`."
            case "returning":
                return f"{name} was given back."
            case "done":
                return f"{name} is done ({len(state.turns_by_stage.of('done')):,} of {len(state.turns):,})."
        stage = "passed over for now" if turn.stage == "due" and turn.reason else turn.stage
        return f"{name} is {stage}: {turn.reason}" if turn.reason else f"{name} is {stage}."
