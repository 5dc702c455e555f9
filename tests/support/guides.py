"""Follows a guide of the manual word for word.

A `text` block lists what the commands before it print, with `...` for what is left out. A block whose
language is followed by a file's name is saved as that file. A command's comment says how it is run.
"""

import re
import shutil
import sys
import time
from contextlib import ExitStack
from pathlib import Path

from tests.operator.installing import ROOT, Shell
from tests.operator.markdown import tokens

GUIDES = ROOT / "docs" / "guides"
_PATIENCE_SECONDS = 60


def follow(guide, folder, *tools, **variables):
    """`tools` are further folders of programs."""
    for part in "examples", "infra":
        shutil.copytree(ROOT / part, folder / part)
    shell = Shell(folder)
    path = ":".join(map(str, (*tools, Path(sys.prefix, "bin"), shell.variables["PATH"])))
    shell.variables |= {"PATH": path, **variables}
    with ExitStack() as terminals:
        reader = _Reader(shell, terminals)
        for block in (token for token in tokens(GUIDES / guide) if token.type == "fence"):
            language, _, name = block.info.partition(" ")
            if name:
                (folder / name).write_text(block.content)
            elif language == "sh":
                reader.type(block.content.splitlines())
            elif language == "text":
                reader.sees([line for line in block.content.splitlines() if line != "..."])


class _Reader:
    def __init__(self, shell, terminals):
        self._shell, self._terminals = shell, terminals
        self._exports, self._lines, self._printed, self._logs = "", [], "", []

    def type(self, lines):
        self._lines, self._printed = lines, ""
        for line in lines:
            if line.endswith("# after Ctrl-C"):
                self._terminals.close()
            if line.startswith("export "):
                self._exports += f"{line}\n"
            elif line.endswith("# leave it running"):
                route = "/healthz" if line.startswith("dunnage up") else None
                self._logs.append(
                    self._terminals.enter_context(self._shell.running(self._exports + line, route))
                )
            else:
                self._printed += self._shell.run(self._exports + line, int(line.endswith("# exits with 1")))

    def sees(self, lines):
        """Like a person, it waits for the other terminals, and repeats the commands that only look."""
        deadline = time.monotonic() + _PATIENCE_SECONDS
        looks = [line for line in self._lines if re.match(r"dunnage (get|explain|status)\b", line)]
        while missing := [line for line in lines if _squeezed(line) not in _squeezed(self._on_screen())]:
            assert time.monotonic() < deadline, (missing, self._on_screen())
            time.sleep(0.2)
            earlier = self._printed
            self.type(looks)
            self._printed = earlier + self._printed

    def _on_screen(self):
        return self._printed + "".join((log.seek(0), log.read())[1] for log in self._logs if not log.closed)


def _squeezed(text):
    return " ".join(text.split())
