"""docker-compose.yml as Compose reads it, and its services' own commands, run as processes."""

import asyncio
import json
import os
import subprocess
from contextlib import ExitStack
from pathlib import Path
from urllib.parse import urlsplit

import httpx
import pytest
from redis import Redis

from dunnage.cli.config.wiring import WORKERS
from dunnage.cli.local.servers import free_port
from tests.support.containers import ROOT, image_environment, installed, launch, translated
from tests.support.live import assert_closed, eventually
from tests.support.metrics import Samples

TOKEN = "a-token-for-the-test"
SCALE = {"scheduler": 3}
WORKLOADS = 60


def configured(**variables):
    command = [installed("compose", "docker-compose", "e2e-operator"), "--env-file", os.devnull, "config"]
    done = subprocess.run(
        [*command, "--format=json"], cwd=ROOT, env=variables, capture_output=True, text=True
    )
    assert (done.returncode, done.stderr) == (0, "")
    return json.loads(done.stdout)["services"]


class Container:
    def __init__(self, service, folder, places):
        folder.mkdir()
        self.service, self.output, self._places = service, folder / "output", dict(places)
        for volume in service["volumes"]:
            kept = (
                volume["source"] if volume["type"] == "bind" else folder.parent / f"{volume['source']}-data"
            )
            if kept == str(ROOT / "dunnage-data"):
                kept = folder.parent / "dunnage-data"
            self._places[volume["target"]] = kept
            if not Path(kept).exists():
                kept.mkdir()
        self.port = self._places["8480"] = free_port()
        self._variables = {key: self._here(value) for key, value in service.get("environment", {}).items()}

    def _here(self, text):
        return translated(text, self._places).replace("$$", "$")

    def start(self, stack):
        command = [*(self.service["entrypoint"] or ()), *self.service["command"]]
        self.popen = launch(stack, list(map(self._here, command)), self._variables, self.output)

    async def execute(self, *command):
        options = {"env": image_environment() | self._variables, "capture_output": True, "text": True}
        return await asyncio.to_thread(subprocess.run, list(map(self._here, command)), **options)

    async def check(self):
        kind, *command = self.service["healthcheck"]["test"]
        assert kind == "CMD"
        return await self.execute(*command)

    async def becomes_healthy(self):
        async with asyncio.timeout(90):
            while (await self.check()).returncode:
                assert self.popen.poll() is None, self.output.read_text()
                await asyncio.sleep(0.5)

    async def stop(self):
        self.popen.terminate()
        return await asyncio.to_thread(self.popen.wait, 30)


def test_each_worker_is_a_service_that_can_be_scaled_and_only_loopback_is_published():
    services = configured()
    assert services.pop("credentials")["network_mode"] == "none"
    assert services.keys() == {"nats", "redis", *WORKERS}
    for name, service in services.items():
        assert "container_name" not in service
        assert service["healthcheck"]["test"]
        assert [port["host_ip"] for port in service.get("ports", ())] == ["127.0.0.1"] * (
            name in ("nats", "redis", "api")
        )
    for name in WORKERS:
        service = services[name]
        assert service["command"] == ["run", name]
        assert (ROOT / service["build"]["dockerfile"]).is_file()
        assert (service["read_only"], service["tmpfs"]) == (True, ["/tmp"])
    assert configured(DUNNAGE_API_PORT="8480-8482")["api"]["ports"][0]["published"] == "8480-8482"


def test_without_a_token_the_api_answers_only_as_localhost():
    variables = configured()["api"]["environment"]
    assert (variables["DUNNAGE_API_TOKEN"], variables["DUNNAGE_API_OPEN"]) == ("", "localhost")


@pytest.mark.timeout(300)
async def test_services_place_workloads_with_three_schedulers_and_keep_them_in_their_volumes(tmp_path):
    ports = {port: free_port() for port in ("4222", "8222", "6379")}
    places = ports | {"//nats:": "//127.0.0.1:", "//redis:": "//127.0.0.1:"}
    containers = {
        f"{name}-{number}": Container(service, tmp_path / f"{name}-{number}", places)
        for name, service in configured(DUNNAGE_API_TOKEN=TOKEN).items()
        for number in range(1, SCALE.get(name, 1) + 1)
    }
    servers = [containers.pop("nats-1"), containers.pop("redis-1")]
    credentials, data = containers.pop("credentials-1"), tmp_path / "dunnage-data"
    api, ledger = containers["api-1"], containers["ledger-1"]
    fleet = {
        "nodes": [{"name": f"n{one}", "capacity": {"cpu": 10}} for one in range(WORKLOADS // 10)],
        "workloads": [{"name": f"w{one}", "requests": {"cpu": 1}} for one in range(WORKLOADS)],
    }
    (tmp_path / "fleet.json").write_text(json.dumps(fleet))

    async def up(group):
        for one in group:
            one.start(stack)
        for one in group:
            await one.becomes_healthy()

    async def prepare():
        credentials.start(stack)
        assert await asyncio.to_thread(credentials.popen.wait, 60) == 0, credentials.output.read_text()
        return {path.name: path.read_text() for path in data.iterdir()}

    async def dunnage(*arguments):
        done = await ledger.execute(*ledger.service["entrypoint"], *arguments)
        assert done.returncode == 0, done.stdout + done.stderr
        return done.stdout

    async def placed():
        listed = await http.get(f"http://127.0.0.1:{api.port}/v1/workloads")
        nodes = {one["name"]: one.get("node") for one in listed.raise_for_status().json()}
        return nodes if len(nodes) == WORKLOADS and all(nodes.values()) else None

    async def accepted(container):
        samples = Samples.parsed((await http.get(f"http://127.0.0.1:{container.port}/metrics")).text)
        return samples.value("dunnage_proposals_total", outcome="accepted")

    async with httpx.AsyncClient(
        headers={"Authorization": f"Bearer {TOKEN}"}, trust_env=False, timeout=30
    ) as http:
        with ExitStack() as stack:
            assert all([(await one.check()).returncode for one in (*servers, ledger)])
            addresses = await prepare()
            await up(servers)
            assert (await http.get(f"http://127.0.0.1:{ports['8222']}/jsz")).json()["config"]["sync_always"]
            await up(containers.values())
            await dunnage("apply", str(tmp_path / "fleet.json"))
            nodes = await eventually(placed)
            assert sorted(nodes.values()) == sorted(one["name"] for one in fleet["nodes"] * 10)
            for number in (1, 2, 3):
                await eventually(lambda number=number: accepted(containers[f"scheduler-{number}"]))
            await dunnage("status")
            assert data.stat().st_mode & 0o077 == 0
            await assert_closed(ports["4222"], ports["6379"])
            on_host = {
                "DUNNAGE_NATS_URL": f"nats://127.0.0.1:{ports['4222']}",
                "DUNNAGE_REDIS_URL": f"redis://127.0.0.1:{ports['6379']}",
            }
            await asyncio.to_thread(
                subprocess.run,
                ["dunnage", "status"],
                env=image_environment() | on_host,
                cwd=tmp_path,
                check=True,
            )
            refused = await http.get(f"http://127.0.0.1:{api.port}/v1/nodes", headers={"Authorization": "no"})
            assert refused.status_code == 401

            await servers[1].stop()
            check = await ledger.check()
            assert (check.returncode, check.stdout.strip()) == (1, "Redis does not answer")
            assert set(await asyncio.gather(*(one.stop() for one in containers.values()))) == {0}
            for one in containers.values():
                assert all(json.loads(line)["level"] for line in one.output.read_text().splitlines())
            await servers[0].stop()

            assert await prepare() == addresses
            await up(servers)
            with Redis.from_url(addresses[f"redis-{ports['6379']}.url"]) as redis:
                assert redis.dbsize()
            kept = json.loads(await dunnage("get", "workloads", "-o", "json"))
            assert {one["name"]: one["node"] for one in kept} == nodes
            logs = "".join(path.read_text() for path in tmp_path.glob("*/output"))
            assert not [url for url in addresses.values() if urlsplit(url).password in logs]
