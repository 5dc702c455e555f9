"""Runs the operator's command for each node that a maintenance hands over. No shell is involved."""

import os
import shlex
import shutil
from collections.abc import Iterator
from subprocess import DEVNULL, Popen

from dunnage.cli.base.errors import BadInput


class Hooks:
    """A command is never killed, since a node that is half patched is worse than one that is late."""

    def __init__(self, command: str) -> None:
        try:
            self._words = shlex.split(command)
        except ValueError as error:
            raise BadInput(f"--run cannot be split into words: {error}") from None
        if not self._words or shutil.which(self._words[0]) is None:
            raise BadInput(f"--run names no program that can be run: {command!r}")
        self.running: dict[str, Popen[bytes]] = {}
        # Says of each command that has failed how it did.
        self.failures: list[str] = []

    def start(self, node: str, fleet: str) -> None:
        if node.startswith("-"):
            self.failures.append(
                f"the command was not run for {node}, since it would take that for an option"
            )
            return
        variables = os.environ | {"DUNNAGE_NODE": node, "DUNNAGE_FLEET": fleet}
        try:
            self.running[node] = Popen([*self._words, node], stdin=DEVNULL, env=variables)
        except (OSError, ValueError) as error:
            self.failures.append(f"the command could not be started for {node}: {error}")

    def succeeded(self) -> Iterator[str]:
        """The nodes whose command has ended well since the last call."""
        for node, process in list(self.running.items()):
            if (status := process.poll()) is not None:
                del self.running[node]
                if status == 0:
                    yield node
                else:
                    how = f"exited with {status}" if status > 0 else f"was ended by signal {-status}"
                    self.failures.append(f"the command {how} for {node}")
