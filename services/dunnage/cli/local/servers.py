"""Finds and runs private NATS and Redis servers on loopback, for `dunnage up`, `dunnage demo` and the tests.

Every call blocks until it is done. A server may be used from any thread, by one at a time.
Each runs in a session of its own, so that Ctrl-C reaches only our workers and they can finish against
live servers. It still dies with this process, however that ends.
"""

import fcntl
import os
import re
import shutil
import socket
import subprocess
import sys
import time
from collections.abc import Callable, Iterator, Mapping
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import dataclass
from functools import partial
from pathlib import Path

from dunnage.cli.local import logins

HOST = "127.0.0.1"
START_SECONDS = 100.0
STOP_SECONDS = 10.0
POLL_SECONDS = 0.01
PORT_ATTEMPTS = 5
LOG_LINES = 15
# Debian puts nats-server in /usr/sbin, which is not on a user's PATH. The others are Homebrew's.
SYSTEM_FOLDERS = ("/usr/sbin", "/opt/homebrew/bin", "/usr/local/bin", "/home/linuxbrew/.linuxbrew/bin")
# The names of what is kept in a data folder.
_OWN = re.compile(r"lock|(nats|redis)(\.log|\.conf.*|-password.*|-[0-9]+\.url.*)?")
# Without this, NATS acknowledges a message up to two minutes before it is on disk.
SYNC_ALWAYS = "jetstream { sync_interval: always }\n"

# The shell becomes the server, and leaves behind a guard that kills their process group when our end of
# its input closes. Linux's parent-death signal would instead fire when the starting *thread* ends.
_GUARD_SCRIPT = 'exec 3<&0 </dev/null; (read -r _ <&3; kill -s KILL 0) & exec "$@" 3<&-'


class ServerError(Exception):
    """A server cannot be run. The message is for users."""


class _PortBusyError(ServerError):
    def __init__(self, name: str, port: int) -> None:
        super().__init__(
            f"{name} cannot listen on {HOST}:{port}: the port is in use or reserved. "
            "Stop what is using it, or choose another port."
        )


def find_program(*names: str) -> Path | None:
    """Returns the first of `names` that is on PATH, in a system folder, or where `make setup` unpacks it."""
    unpacked = Path(sys.prefix).parent / ".servers" / "bin"
    folders = os.pathsep.join([*os.get_exec_path(), *SYSTEM_FOLDERS, str(unpacked)])
    for name in names:
        if found := shutil.which(name, path=folders):
            # Links stay unresolved: Redis is several programs in one, and goes by the name it is run under.
            return Path(found).absolute()
    return None


def free_port() -> int:
    """Returns a port for a server that sets SO_REUSEADDR, as all usual ones do.

    It is left in TIME_WAIT, so for a minute Linux gives it to nobody who asks for any free port.
    """
    with socket.create_server((HOST, 0)) as probe, socket.create_connection(probe.getsockname()):
        probe.accept()[0].close()
        return int(probe.getsockname()[1])


def port_is_free(port: int) -> bool:
    """Whether a server could listen on this loopback port. Whoever holds it is not contacted."""
    with socket.socket() as probe:
        # As the servers do, so that connections in TIME_WAIT do not count.
        probe.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
        try:
            probe.bind((HOST, port))
        except (OSError, OverflowError):
            return False
        return True


class Server:
    """One server, which can be stopped or killed and started again on the same port and data."""

    def __init__(self, name: str, port: int, *, command: list[str], folder: Path, ready: str) -> None:
        if not 0 < port < 65536:
            raise ServerError(f"The port for {name} must be from 1 to 65535, not {port}.")
        self.name = name
        self.port = port
        self.url = f"{name}://{HOST}:{port}"
        self._command = command
        self._folder = folder  # its working directory, so that no path has to survive its option parser
        self._log = folder.with_suffix(".log")
        self._ready = ready  # what it logs once it has loaded its data and is listening
        self._process: subprocess.Popen[bytes] | None = None  # the latest, running or not

    @property
    def pid(self) -> int:
        """The id of the latest process, which may have ended."""
        if self._process is None:
            raise ServerError(f"{self.name} has not been started.")
        return self._process.pid

    @property
    def running(self) -> bool:
        return self._process is not None and self._process.poll() is None

    def start(self) -> None:
        """Return once the server is ready for work. Does nothing if it is running."""
        if self.running:
            return
        self.kill()  # releases the guard of a process that ended by itself
        if not port_is_free(self.port):
            raise _PortBusyError(self.name, self.port)
        try:
            self._wait_until_ready(log_start=self._spawn())
        except BaseException:
            self.kill()
            raise

    def stop(self) -> None:
        """Ask the server to shut down, and kill it if that takes too long."""
        if self._process is None:
            return
        try:
            self._process.terminate()
            with suppress(subprocess.TimeoutExpired):
                self._process.wait(STOP_SECONDS)
        finally:
            self.kill()

    def kill(self) -> None:
        """End the server as a crash would."""
        if self._process is None:
            return
        self._process.kill()
        self._process.wait()
        if self._process.stdin is not None:
            self._process.stdin.close()

    def _spawn(self) -> int:
        """Launch the process, and return the offset at which its part of the log begins."""
        try:
            self._folder.mkdir(mode=0o700, exist_ok=True)
            self._log.touch(mode=0o600)
            with self._log.open("ab") as log:
                log_start = log.tell()
                self._process = subprocess.Popen(
                    ["/bin/sh", "-c", _GUARD_SCRIPT, self.name, *self._command],
                    cwd=self._folder,
                    env={**os.environ, "LC_ALL": "C"},  # we read its messages
                    stdin=subprocess.PIPE,
                    stdout=log,
                    stderr=log,
                    start_new_session=True,
                )
        except OSError as error:
            raise ServerError(f"Cannot start {self.name}: {error}") from error
        return log_start

    def _wait_until_ready(self, log_start: int) -> None:
        # The log is asked and not the port, where a server that won a race for it would answer too.
        deadline = time.monotonic() + START_SECONDS
        output = ""
        with self._log.open(errors="replace") as log:
            log.seek(log_start)
            while True:
                running = self.running  # before reading, so that its last words are not missed
                output += log.read()
                if not running:
                    if "address already in use" in output.lower():
                        raise _PortBusyError(self.name, self.port)
                    raise self._failure("exited while starting", output)
                if self._ready in output:
                    return
                if time.monotonic() > deadline:
                    raise self._failure(f"was not ready after {START_SECONDS:g} seconds", output)
                time.sleep(POLL_SECONDS)

    def _failure(self, what: str, output: str) -> ServerError:
        tail = "\n".join(output.splitlines()[-LOG_LINES:])
        return ServerError(f"{self.name} {what}. The end of {self._log}:\n{tail}")


@dataclass(frozen=True)
class LocalServers:
    nats: Server
    redis: Server
    # By the server's name, the part of its address before the `@`.
    logins: Mapping[str, str]


@contextmanager
def local_servers(
    data: Path,
    nats_port: int | None = None,
    redis_port: int | None = None,
    demanded: Mapping[str, str | None] | None = None,
    *,
    syncing: bool = True,
) -> Iterator[LocalServers]:
    """Run both servers, with their data and logs under `data`. A port of None means any free one.

    The servers that `demanded` names demand that login, or a generated one in place of None.
    Without `syncing` they are quicker, and a loss of power may lose what they have acknowledged.
    """
    nats_program = _require("nats-server")
    redis_program = _require("redis-server", "valkey-server")
    data = data.absolute()
    with ExitStack() as stack:
        try:
            data.mkdir(mode=0o700, parents=True, exist_ok=True)
            _lock(data, stack)
            _make_private(data)
            given = (demanded or {}).items()
            chosen = {name: login or logins.generated_login(data, name) for name, login in given}
            nats = _start(stack, partial(_nats, nats_program, data, chosen.get("nats"), syncing), nats_port)
            redis = _start(stack, partial(_redis, redis_program, data, chosen.get("redis")), redis_port)
            for server in (nats, redis):
                if login := chosen.get(server.name):
                    stack.enter_context(logins.published(data, logins.with_login(server.url, login)))
        except OSError as error:
            raise ServerError(f"Cannot keep data in {data}: {error.strerror}.") from error
        yield LocalServers(nats, redis, chosen)


def _nats(program: Path, data: Path, login: str | None, syncing: bool, port: int) -> Server:
    command = [str(program), "--addr", HOST, "--port", str(port), "--jetstream", "--store_dir", "."]
    path, access = data / "nats.conf", logins.nats_settings(login) if login else ""
    logins.write_private(path, SYNC_ALWAYS + access)
    # NATS 2.9 refuses the setting.
    if not syncing or subprocess.run([program, "-t", "-c", path], capture_output=True).returncode:
        logins.write_private(path, access)
    command += ["--config", "../nats.conf"]
    return Server("nats", port, command=command, folder=data / "nats", ready="Server is ready")


def _redis(program: Path, data: Path, login: str | None, port: int) -> Server:
    logins.write_private(data / "redis.conf", logins.redis_settings(login) if login else "")
    command = [str(program), "../redis.conf", "--bind", HOST, "--port", str(port)]
    command += ["--appendonly", "yes", "--save", ""]
    return Server("redis", port, command=command, folder=data / "redis", ready="Ready to accept connections")


def _require(*names: str) -> Path:
    program = find_program(*names)
    if program is None:
        raise ServerError(
            f"{names[0]} was not found. Run `make setup` in Dunnage's source folder and put its "
            ".servers/bin on PATH, or install the servers: "
            "`sudo apt-get install nats-server redis-server` on Debian and Ubuntu, "
            "`brew install nats-server redis` on macOS."
        )
    return program


def _start(stack: ExitStack, build: Callable[[int], Server], port: int | None) -> Server:
    def start_on(port: int) -> Server:
        server = build(port)
        stack.callback(server.stop)
        server.start()
        return server

    for _ in range(PORT_ATTEMPTS - 1) if port is None else ():
        with suppress(_PortBusyError):
            return start_on(free_port())
    return start_on(free_port() if port is None else port)


def _lock(data: Path, stack: ExitStack) -> None:
    """Holds the data folder until the stack closes. The kernel releases the lock when this process ends."""
    try:
        fcntl.flock(stack.enter_context((data / "lock").open("a")), fcntl.LOCK_EX | fcntl.LOCK_NB)
    except BlockingIOError:
        cause = f"{data} is in use by another Dunnage. Stop that one, or choose another data folder."
        raise ServerError(cause) from None


def _make_private(data: Path) -> None:
    """Takes away other users' access. In a shared folder, such as /tmp, only our own files are changed."""
    entries = list(data.iterdir())
    own = [entry for entry in entries if _OWN.fullmatch(entry.name)]
    if data.stat().st_mode & 0o002 and any(entry.lstat().st_uid != os.geteuid() for entry in own):
        raise ServerError(f"Anyone may write to {data}, and another user has. Choose another data folder.")
    for path in [*own, data] if own == entries else own:
        path.chmod(path.stat().st_mode & 0o700)
