"""The servers of `up` demand passwords, which its owner's commands and the examples find."""

import asyncio
import subprocess
import sys
from pathlib import Path

import pytest
from nats import connect
from redis import Redis

from dunnage.cli.base.errors import BadInput
from dunnage.cli.config.settings import read_settings
from dunnage.cli.local.logins import published, with_saved_login
from dunnage.cli.local.servers import free_port, local_servers
from dunnage.runtime.broker.streams import SYNCING_SINCE, server_version
from tests.e2e.test_standalone import dunnage, environment, ports, running  # noqa: F401
from tests.support.live import EXAMPLES, assert_closed


@pytest.fixture(autouse=True)
def own_home(tmp_path, monkeypatch):
    monkeypatch.setenv("XDG_STATE_HOME", str(tmp_path / "state"))
    monkeypatch.chdir(tmp_path)


def test_up_closes_an_open_data_folder_and_only_its_owner_gets_in(environment, ports, dunnage, tmp_path):  # noqa: F811
    data = tmp_path / "dunnage-data"
    with local_servers(data) as earlier, Redis(port=earlier.redis.port) as redis:
        redis.set("kept", "yes")
    for path in (data, data / "nats", data / "redis"):
        path.chmod(0o755)
    with running(environment, "up") as read_until:
        printed = read_until("DUNNAGE_NATS_URL")
        assert [path.name for path in (data, *data.iterdir()) if path.stat().st_mode & 0o077] == []
        asyncio.run(assert_closed(*ports[:2]))
        with Redis.from_url((data / f"redis-{ports[1]}.url").read_text()) as redis:
            assert redis.get("kept") == b"yes"
        example = [sys.executable, EXAMPLES / "place.py"]
        assert "batch is placed" in subprocess.check_output(example, env=environment, text=True)
        assert "large" in dunnage("get", "nodes", DUNNAGE_DATA="elsewhere")
    shown = printed + "".join(path.read_text() for path in data.glob("*.log"))
    assert [(data / f"{name}-password").read_text() in shown for name in ("nats", "redis")] == [False, False]
    assert [*data.glob("*.url"), *(tmp_path / "state/dunnage").iterdir()] == []


@pytest.mark.parametrize(("nats", "redis"), [("me:s3cret", ":s3%2Fcret"), ("s3cret", "me:s3cret")])
def test_a_password_in_an_address_is_demanded_and_not_printed(environment, ports, dunnage, nats, redis):  # noqa: F811
    given = {
        "DUNNAGE_NATS_URL": f"nats://{nats}@127.0.0.1:{ports[0]}",
        "DUNNAGE_REDIS_URL": f"redis://{redis}@127.0.0.1:{ports[1]}/2",
    }
    with running(environment | given, "up") as read_until:
        assert "s3" not in read_until("DUNNAGE_NATS_URL")
        asyncio.run(assert_closed(*ports[:2]))
        dunnage("apply", EXAMPLES / "fleet.yaml", "--wait", **given)
        assert "Redis cannot be read" not in dunnage("status", **given)


def test_logins_outlast_a_restart_with_the_data_and_are_on_no_command_line(tmp_path):
    logins = {"nats": None, "redis": "me:s3cret"}
    with local_servers(tmp_path / "data", demanded=logins) as first:
        with Redis(port=first.redis.port, username="me", password="s3cret") as redis:
            redis.pipeline().set("a", 1).set("b", 2).execute()
        lines = " ".join(first.nats._command + first.redis._command)
        assert not [login for login in first.logins.values() if login.partition(":")[2] in lines]
    with local_servers(tmp_path / "data", demanded=logins) as second:
        assert second.logins == first.logins
        with Redis(port=second.redis.port, username="me", password="s3cret") as redis:
            assert redis.dbsize() == 2


async def test_a_private_nats_is_told_to_sync_each_write_if_it_can(tmp_path):
    with local_servers(tmp_path / "data") as servers:
        client = await connect(servers.nats.url)
        can_sync = server_version(client) >= SYNCING_SINCE
        await client.close()
    assert ("sync_interval: always" in (tmp_path / "data/nats.conf").read_text()) == can_sync


def test_a_folder_that_holds_other_things_keeps_its_own_mode(tmp_path):
    (shared := tmp_path / "shared").mkdir()
    shared.chmod(0o755)
    (shared / "notes.txt").touch()
    with local_servers(shared, demanded={"nats": None, "redis": None}):
        opened = [path.name for path in (shared, *shared.iterdir()) if path.stat().st_mode & 0o077]
    assert set(opened) - {"notes.txt"} == {"shared"}


def test_a_saved_login_goes_only_to_its_own_server(tmp_path):
    with published(tmp_path, "redis://:pw@127.0.0.1:7000"):
        assert with_saved_login("redis://localhost:7000/1") == "redis://:pw@localhost:7000/1"
        others = ["redis://db.invalid:7000", "redis://127.0.0.1:7001", "redis://:own@127.0.0.1:7000"]
        assert list(map(with_saved_login, others)) == others


@pytest.mark.parametrize(
    "address",
    [
        "tls://me:s3cret@127.0.0.1:PORT",
        "nats://me:s3cret%21@127.0.0.1:PORT",
        "nats://s3cret:@127.0.0.1:PORT",
        "redis://s3cret@127.0.0.1:PORT",
        "redis://127.0.0.1:PORT?password=s3cret",
        "rediss://:s3cret@127.0.0.1:PORT",
    ],
)
def test_up_refuses_what_it_cannot_honour(cli, monkeypatch, address):
    for server in ("nats", "redis"):
        monkeypatch.setenv(f"DUNNAGE_{server.upper()}_URL", f"{server}://127.0.0.1:{free_port()}")
    variable = "DUNNAGE_REDIS_URL" if address.startswith("redis") else "DUNNAGE_NATS_URL"
    monkeypatch.setenv(variable, address.replace("PORT", str(free_port())))
    message = cli("up", status=2).err
    assert ("private" in message, "s3cret" in message, Path("dunnage-data").exists()) == (True, False, False)


@pytest.mark.parametrize(
    "address",
    [
        "nats://s3c/ret@127.0.0.1:4222",
        "nats://s3c?ret@127.0.0.1:4222",
        "nats://me:p@s3c#ret@127.0.0.1:4222",
        "nats://127.0.0.1:4222,nats://s3c/ret@127.0.0.1:4223",
        "nats://s3cret%40127.0.0.1:4222",
        "nats://s3cret 127.0.0.1:4222",
        "nats://s3c/ret",
        "redis://:p@s3c/ret@127.0.0.1:6379",
        "redis://s3c:12#34@127.0.0.1:6379",
        "redis+sentinel://:p@s3c/ret@127.0.0.1:26379",
    ],
)
def test_a_mistyped_address_is_refused_without_showing_its_secret(monkeypatch, address):
    variable = "DUNNAGE_REDIS_URL" if address.startswith("redis") else "DUNNAGE_NATS_URL"
    monkeypatch.setenv(variable, address)
    with pytest.raises(BadInput, match="is not an address") as refusal:
        read_settings(None)
    assert "s3c" not in str(refusal.value)
