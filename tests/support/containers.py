"""What a container would run, as a process on this machine: no Docker engine or kubelet runs in the tests."""

import json
import os
import re
import shlex
import subprocess
import sys
from pathlib import Path

ROOT = Path(__file__).parents[2]
DOCKERFILE = ROOT / "infra" / "Dockerfile"


def installed(folder, name, target):
    path = ROOT / ".servers" / folder / "bin" / name
    assert path.exists(), f"{name} is not installed. Run these tests with `make {target}`."
    return str(path)


def instructions():
    """The Dockerfile's, each as its keyword and the rest."""
    lines = DOCKERFILE.read_text().replace("\\\n", " ").splitlines()
    return [tuple(line.split(None, 1)) for line in lines if line and not line.startswith("#")]


def image_entrypoint():
    return json.loads(dict(instructions())["ENTRYPOINT"])


def image_environment():
    """Only what the image sets, with this machine's programs on the PATH."""
    variables = dict(one.split("=", 1) for one in shlex.split(dict(instructions())["ENV"]))
    folders = Path(sys.executable).parent, ROOT / ".servers" / "bin", os.environ["PATH"], "/usr/sbin"
    return variables | {"PATH": os.pathsep.join(map(str, folders))}


def translated(text, places):
    """With this machine's addresses and paths in place of a container's. Nothing is left to listen widely."""
    pattern = "|".join(map(re.escape, sorted(places, key=len, reverse=True)))
    return re.sub(pattern, lambda found: str(places[found[0]]), text).replace("0.0.0.0", "127.0.0.1")


def launch(stack, command, variables, output):
    with output.open("w") as sink:
        popen = subprocess.Popen(
            command, env=image_environment() | variables, cwd=output.parent, stdout=sink, stderr=sink
        )
    stack.callback(popen.wait)
    stack.callback(popen.kill)
    return popen
