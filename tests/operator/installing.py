"""A copy of the checkout, and a shell that has nothing of the tests' own environment."""

import os
import signal
import subprocess
import sys
import time
from contextlib import contextmanager, suppress
from pathlib import Path
from tempfile import TemporaryFile

from dunnage.cli.local.servers import find_program, free_port, port_is_free
from tests.support.live import http_get

ROOT = Path(__file__).parents[2]
_INHERITED = ("DUNNAGE_", "PYTHON", "VIRTUAL_ENV", "MAKE", "MFLAGS", "GIT_", "KUBE", "OS_", "OCI_")


class Shell:
    """Runs command lines in a folder, with Dunnage's three addresses on free ports."""

    def __init__(self, folder):
        self.folder, self.ports = folder, [free_port() for _ in range(3)]
        nats, redis, http = (f"127.0.0.1:{port}" for port in self.ports)
        servers = [find_program("nats-server"), find_program("redis-server", "valkey-server")]
        others = [one for one in os.get_exec_path() if Path(one) != Path(sys.prefix, "bin")]
        self.variables = {name: one for name, one in os.environ.items() if not name.startswith(_INHERITED)}
        self.variables |= {
            "PATH": os.pathsep.join([*(str(one.parent) for one in servers), *others]),
            "DUNNAGE_NATS_URL": f"nats://{nats}",
            "DUNNAGE_REDIS_URL": f"redis://{redis}",
            "DUNNAGE_HTTP": http,
            "PIP_CONSTRAINT": str(ROOT / "constraints.txt"),
            # Compiling the modules that are never imported takes most of an install's time.
            "PIP_COMPILE": "0",
        }
        # Where the machine has no certificates, this names some.
        if (config := Path(sys.prefix, "pip.conf")).exists():
            self.variables["PIP_CONFIG_FILE"] = str(config)

    def run(self, line, status=0):
        """What it printed, on both streams."""
        with self._started(line, subprocess.PIPE) as process:
            output = process.communicate()[0]
        assert (process.returncode, "Traceback" in output) == (status, False), f"{line}\n{output}"
        return output

    @contextmanager
    def serving(self, line):
        """Runs until it is ready, and ends it with Ctrl-C after the block."""
        with self.running(line, "/readyz"):
            yield

    @contextmanager
    def running(self, line, route):
        """Yields its output's file, once Dunnage answers the `route` if one is given."""
        with TemporaryFile("a+") as log, self._started(line, log) as process:
            while route and http_get(self.ports[2], route)[0] != 200:
                assert process.poll() is None, (log.seek(0), log.read())[1]
                time.sleep(0.2)
            yield log
            os.killpg(process.pid, signal.SIGINT)
            process.wait(30)
            assert not route or "Traceback" not in (log.seek(0), log.read())[1]
        assert not route or all(map(port_is_free, self.ports))

    def get(self, path):
        return http_get(self.ports[2], path)

    @contextmanager
    def _started(self, line, output):
        with subprocess.Popen(
            ["bash", "-eo", "pipefail", "-c", line],
            cwd=self.folder,
            env=self.variables,
            stdin=subprocess.DEVNULL,
            stdout=output,
            stderr=subprocess.STDOUT,
            text=True,
            start_new_session=True,
        ) as process:
            try:
                yield process
            except BaseException:
                with suppress(ProcessLookupError):
                    os.killpg(process.pid, signal.SIGKILL)
                raise


def fresh_clone(folder):
    """A repository of its own with the files that Git would not ignore, committed here or not."""
    folder.mkdir()
    shell = Shell(folder)
    shell.variables |= {"SOURCE": str(ROOT), "GIT_CONFIG_GLOBAL": os.devnull}
    shell.run("""
        git init -q
        git --git-dir=.git --work-tree="$SOURCE" add -A
        git -c user.name=test -c user.email=test@localhost commit -qm Copy
        git checkout -q .
    """)
    return folder
