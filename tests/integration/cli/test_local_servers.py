"""The launcher, against the real programs."""

import os
import shlex
import signal
import socket
import subprocess
import sys
import time
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import nats
import pytest
from redis import Redis

from dunnage.cli.local import servers
from dunnage.cli.local.servers import (
    LocalServers,
    Server,
    ServerError,
    find_program,
    free_port,
    local_servers,
    port_is_free,
)

LAUNCHER = """
import pathlib, signal, sys
from dunnage.cli.local.servers import local_servers

signal.signal(signal.SIGINT, signal.default_int_handler)  # a background job inherits it as ignored
with local_servers(pathlib.Path(sys.argv[1])) as local:
    try:
        print(local.nats.port, local.redis.port, flush=True)
        sys.stdin.read()
    except KeyboardInterrupt:
        import redis
        print(redis.Redis.from_url(local.redis.url).ping(), local.nats.running)
"""


def wait_until(condition: Callable[[], bool]) -> None:
    deadline = time.monotonic() + 20
    while not condition():
        assert time.monotonic() < deadline, "timed out"
        time.sleep(0.01)


def launch(data: Path) -> subprocess.Popen[str]:
    command = [sys.executable, "-c", LAUNCHER, str(data)]
    return subprocess.Popen(
        command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, text=True, start_new_session=True
    )


def ports_of(launcher: subprocess.Popen[str]) -> list[int]:
    assert launcher.stdout is not None
    nats_port, redis_port = launcher.stdout.readline().split()
    return [int(nats_port), int(redis_port)]


async def write(local: LocalServers) -> None:
    async with await nats.connect(local.nats.url, allow_reconnect=False) as connection:
        await connection.jetstream().add_stream(name="kept", subjects=["kept"])
        await connection.jetstream().publish("kept", b"message")
    with Redis.from_url(local.redis.url) as redis:
        redis.set("kept", b"value")


async def read(local: LocalServers) -> tuple[object, object]:
    async with await nats.connect(local.nats.url, allow_reconnect=False) as connection:
        message = await connection.jetstream().get_msg("kept", 1)
    with Redis.from_url(local.redis.url) as redis:
        return message.data, redis.get("kept")


@pytest.fixture
def local(tmp_path: Path) -> Iterator[LocalServers]:
    with local_servers(tmp_path) as running:
        yield running


@pytest.fixture
def busy_port() -> Iterator[int]:
    with socket.create_server(("127.0.0.1", 0)) as listener:
        yield listener.getsockname()[1]
        listener.setblocking(False)
        with pytest.raises(BlockingIOError):  # nobody has connected to it
            listener.accept()


Install = Callable[[str, str], None]


@pytest.fixture
def install(tmp_path: Path, monkeypatch: pytest.MonkeyPatch) -> Install:
    """Hides every server. `install(name, script)` adds one, whose script may run $NATS or $REDIS."""
    real = {"NATS": find_program("nats-server"), "REDIS": find_program("redis-server", "valkey-server")}
    assert all(real.values()), "a server is missing: run `make setup`"
    variables = " ".join(f"{name}={shlex.quote(str(path))}" for name, path in real.items())
    folder = tmp_path / ".servers" / "bin"
    folder.mkdir(parents=True)
    monkeypatch.setenv("PATH", str(tmp_path / "empty"))
    monkeypatch.setattr(servers, "SYSTEM_FOLDERS", ())
    monkeypatch.setattr(sys, "prefix", str(tmp_path / ".venv"))

    def add(name: str, script: str) -> None:
        (folder / name).write_text(f"#!/bin/sh\n{variables}\n{script}\n")
        (folder / name).chmod(0o755)

    return add


@pytest.mark.parametrize("end", [Server.stop, Server.kill])
async def test_data_survives_a_restart(local: LocalServers, end: Callable[[Server], None]) -> None:
    await write(local)
    for server in (local.nats, local.redis):
        pid = server.pid
        end(server)
        assert not server.running
        server.start()
        assert server.pid != pid
    assert await read(local) == (b"message", b"value")


async def test_data_outlasts_the_launcher_in_a_folder_of_any_name(tmp_path: Path) -> None:
    data = tmp_path / 'it\'s a "data" $folder' / "é"
    with local_servers(data) as local:
        await write(local)
    with local_servers(data) as local:
        assert await read(local) == (b"message", b"value")


def test_start_waits_until_redis_has_loaded_its_data(tmp_path: Path, install: Install) -> None:
    install("nats-server", 'exec "$NATS" "$@"')
    install("redis-server", 'exec "$REDIS" "$@" --key-load-delay 100')
    with local_servers(tmp_path) as local:
        with Redis.from_url(local.redis.url) as redis:
            for key in range(2000):
                redis.set(str(key), key)
        local.redis.stop()
        local.redis.start()
        with socket.create_connection(("127.0.0.1", local.redis.port)) as client:  # redis-py would retry
            client.sendall(b"DBSIZE\r\n")
            assert client.recv(100) == b":2000\r\n"


def test_servers_listen_on_loopback_only(local: LocalServers) -> None:
    with socket.create_connection(("127.0.0.1", local.nats.port)) as client, client.makefile() as lines:
        assert '"host":"127.0.0.1"' in lines.readline()
    with Redis.from_url(local.redis.url, decode_responses=True) as redis:
        assert redis.config_get("bind") == {"bind": "127.0.0.1"}


def test_pid_is_the_server_itself(local: LocalServers) -> None:
    with Redis.from_url(local.redis.url) as redis:
        assert redis.info()["process_id"] == local.redis.pid


def test_servers_stop_when_the_block_fails(tmp_path: Path) -> None:
    with pytest.raises(KeyError), local_servers(tmp_path) as local:
        raise KeyError
    for server in (local.nats, local.redis):
        assert not server.running
        assert port_is_free(server.port)


def test_starting_or_stopping_twice_changes_nothing(local: LocalServers) -> None:
    pid = local.redis.pid
    local.redis.start()
    assert local.redis.pid == pid
    local.redis.stop()
    local.redis.stop()
    local.redis.kill()
    assert not local.redis.running


def test_server_that_will_not_stop_is_killed(local: LocalServers, monkeypatch: pytest.MonkeyPatch) -> None:
    monkeypatch.setattr(servers, "STOP_SECONDS", 0.1)
    os.kill(local.redis.pid, signal.SIGSTOP)
    local.redis.stop()
    assert not local.redis.running


def test_server_outlives_the_thread_that_started_it(local: LocalServers) -> None:
    local.redis.stop()
    with ThreadPoolExecutor() as pool:
        pool.submit(local.redis.start).result()
    with Redis.from_url(local.redis.url) as redis:
        assert redis.ping()


def test_killed_launcher_leaves_no_servers_and_no_lock(tmp_path: Path) -> None:
    with launch(tmp_path) as launcher:
        ports = ports_of(launcher)
        assert not any(map(port_is_free, ports))
        launcher.kill()
    wait_until(lambda: all(map(port_is_free, ports)))
    with local_servers(tmp_path, *ports) as local:
        assert [local.nats.port, local.redis.port] == ports


def test_ctrl_c_reaches_the_launcher_while_the_servers_still_run(tmp_path: Path) -> None:
    with launch(tmp_path) as launcher:
        ports = ports_of(launcher)
        os.killpg(launcher.pid, signal.SIGINT)
        assert launcher.communicate()[0] == "True True\n"
    assert all(map(port_is_free, ports))


def test_busy_port_is_refused_before_the_server_starts(tmp_path: Path, busy_port: int) -> None:
    with pytest.raises(ServerError, match=f"{busy_port}.*in use"), local_servers(tmp_path, busy_port):
        pass
    assert not (tmp_path / "nats.log").exists()


def test_first_server_stops_when_the_second_cannot_start(tmp_path: Path, busy_port: int) -> None:
    port = free_port()
    with pytest.raises(ServerError, match=r"redis.*in use"), local_servers(tmp_path, port, busy_port):
        pass
    assert port_is_free(port)


def test_free_port_is_not_given_out_twice() -> None:
    """Of so many that are picked at random, some would be the same."""
    ports = [free_port() for _ in range(400)]
    assert len(set(ports)) == len(ports)
    assert all(map(port_is_free, ports))


def test_free_port_lost_in_a_race_is_replaced(
    tmp_path: Path, busy_port: int, monkeypatch: pytest.MonkeyPatch
) -> None:
    lose = iter([True, False, True])
    monkeypatch.setattr(servers, "free_port", lambda: busy_port if next(lose, False) else free_port())
    monkeypatch.setattr(servers, "port_is_free", lambda port: True)
    with local_servers(tmp_path) as local:
        assert busy_port not in (local.nats.port, local.redis.port)


@pytest.mark.parametrize("port", [-1, 0, 65536])
def test_impossible_port_is_refused(tmp_path: Path, port: int) -> None:
    with pytest.raises(ServerError, match="from 1 to 65535"), local_servers(tmp_path, port):
        pass


def test_port_in_time_wait_is_free() -> None:
    with socket.create_server(("127.0.0.1", 0)) as listener:
        port = listener.getsockname()[1]
        with socket.create_connection(("127.0.0.1", port)) as client:
            listener.accept()[0].close()  # the side that closes first is the one that waits
            assert client.recv(1) == b""
        assert not port_is_free(port)
    assert port_is_free(port)


def test_data_folder_serves_one_launcher_at_a_time(tmp_path: Path, local: LocalServers) -> None:
    with pytest.raises(ServerError, match="in use by another Dunnage"), local_servers(tmp_path):
        pass
    assert local.nats.running
    assert local.redis.running


def test_data_folder_that_is_a_file_is_refused(tmp_path: Path) -> None:
    (tmp_path / "file").touch()
    with pytest.raises(ServerError, match="Cannot keep data in"), local_servers(tmp_path / "file"):
        pass


def test_server_that_exits_is_reported_with_the_end_of_its_log(tmp_path: Path, local: LocalServers) -> None:
    local.redis.stop()
    next(tmp_path.glob("redis/**/*.incr.aof")).write_text("damaged\n")
    with pytest.raises(ServerError, match=r"(?s)redis exited while starting.*Bad file format"):
        local.redis.start()


def test_server_that_never_gets_ready_is_killed(tmp_path: Path, monkeypatch: pytest.MonkeyPatch) -> None:
    monkeypatch.setattr(servers, "START_SECONDS", 0.1)
    command = [sys.executable, "-c", "import signal; signal.pause()"]
    server = Server("mute", free_port(), command=command, folder=tmp_path / "mute", ready="ready")
    with pytest.raises(ServerError, match="not ready"):
        server.start()
    assert not server.running


@pytest.mark.parametrize(
    ("present", "missing"), [("nats-server", "redis-server"), ("redis-server", "nats-server")]
)
def test_missing_program_is_explained_before_anything_starts(
    tmp_path: Path, install: Install, present: str, missing: str
) -> None:
    install(present, "exit 1")
    advice = f"{missing} was not found.*make setup.*apt-get install.*brew install"
    with pytest.raises(ServerError, match=advice), local_servers(tmp_path / "data"):
        pass
    assert not (tmp_path / "data").exists()


def test_valkey_serves_where_redis_is_absent(tmp_path: Path, install: Install) -> None:
    install("nats-server", 'exec "$NATS" "$@"')
    install("valkey-server", 'exec "$REDIS" "$@"')
    with local_servers(tmp_path) as local:
        assert local.redis.running


def test_program_on_path_is_preferred_to_the_unpacked_one(tmp_path: Path, install: Install) -> None:
    install("nats-server", "exit 1")
    on_path = Path(os.environ["PATH"]) / "nats-server"
    on_path.parent.mkdir()
    on_path.touch(0o755)
    assert find_program("nats-server") == on_path
