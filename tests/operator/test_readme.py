"""The README's own commands, in a fresh clone, in their order."""

import json
import re
import sys
from contextlib import ExitStack

import pytest

from tests.operator.installing import ROOT, Shell, fresh_clone
from tests.operator.markdown import README, fences
from tests.support.kubernetes.objects import node, pod

LINES = [re.sub(r"\s+#.*", "", line) for block in fences(README, "sh") for line in block.splitlines()]
# What some of them must print.
EXPECTED = {
    "dunnage plan examples/fleet.yaml": "2 placed, 1 unschedulable",
    "dunnage get nodes": "gpu1",
    "dunnage explain db-3": "anti-affinity group db",
    "python examples/place.py": "batch is placed",
    "kubectl get nodes,pods -A -o json | dunnage plan -": "1 placed",
}


@pytest.mark.timeout(600)
def test_every_command_of_the_readme_works(tmp_path):
    shell, printed, activation = Shell(fresh_clone(tmp_path / "dunnage")), {}, ""
    # The machine's own kubectl would ask somebody's cluster. tests/kubernetes pipes a real one.
    cluster = {"kind": "List", "items": [node("n1"), pod("web", 1)]}
    (kubectl := tmp_path / "kubectl").write_text(f"#!/bin/sh\necho '{json.dumps(cluster)}'\n")
    kubectl.chmod(0o755)
    shell.variables["PATH"] = f"{tmp_path}:{shell.variables['PATH']}"
    shell.variables["PYTHON"] = sys.executable
    with ExitStack() as terminals:
        for line in LINES:
            if line == "make test":
                assert line in (ROOT / ".ci/run").read_text().splitlines()
            elif line == "make demo":
                with shell.serving(line):
                    printed[line] = shell.get("/")[1]
            elif line == "dunnage up":
                terminals.enter_context(shell.serving(activation + line))
            elif line.startswith(". "):
                activation = f"{line}\n"
            else:
                printed[line] = shell.run(activation + line)
    assert "<html" in printed["make demo"]
    assert {line: printed[line] for line, text in EXPECTED.items() if text not in printed[line]} == {}
    assert shell.run("git status --porcelain") == ""

    missing = shell.run(f"{activation}dunnage plan --cloud absent", 1)
    assert missing.endswith(f"-m pip install --editable '{shell.folder}[openstack]'\n")
