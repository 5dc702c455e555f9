"""The plug-in's options, inside Nova's own filter and weigh pass."""

import asyncio
import json
import socket
import tomllib
from pathlib import Path

import pytest

from dunnage.cli.servers import free_port
from dunnage_schemas.inbound import SyncStart
from tests.openstack.cloud.configuration import INSTALLED
from tests.support.api import served
from tests.support.certificates import self_signed
from tests.support.cortex import host, hosts, manifest, server, step

NOVAS_ORDER = "b c a"


@pytest.fixture
async def choose(cloud):
    command = INSTALLED / "openstack/bin/python", Path(__file__).parent / "cloud/choosing.py"
    pipes = {"stdin": asyncio.subprocess.PIPE, "stdout": asyncio.subprocess.PIPE}
    variables = {"TEST_CLOUD": str(cloud.folder), "OS_NOVA_DISABLE_EVENTLET_PATCHING": "true"}
    process = await asyncio.create_subprocess_exec(
        *command, cloud.folder / "nova.conf", env=variables, **pipes
    )

    async def chosen(hints=None, **options):
        asked = {"options": {"timeout": 30} | options, "project": cloud.project, "hints": hints or {}}
        process.stdin.write(json.dumps(asked).encode() + b"\n")
        line = await process.stdout.readline()
        assert line, "Nova's pass has failed"
        return line.decode().strip()

    yield chosen
    process.stdin.close()
    await process.wait()


async def test_options(choose, live, tmp_path):
    customers = step("filter_external_customer", domainNamePrefixes=["Def"])
    listed = {"kind": "List", "items": [manifest("plain"), manifest("customers", filters=[customers])]}
    (pipelines := tmp_path / "pipelines.json").write_text(json.dumps(listed))
    (token := tmp_path / "token").write_text("secret\n")
    access = self_signed(tmp_path) | {"https": f"127.0.0.1:{free_port()}", "token": "secret"}
    async with served(live, api=access, cortex={"pipelines": [str(pipelines)]}) as api:
        exclusive = host("c", traits=["CUSTOM_EXTERNAL_CUSTOMER_EXCLUSIVE"])
        await live.publish(hosts("a b"), exclusive, server("x", "a", 2), server("y", "c"))
        await live.until(lambda state: state.policy.pipelines)
        usual = {"url": str(api.base_url), "fleet": live.name, "token": "secret"}

        assert await choose(**usual) == "a c b"
        secure = {"url": f"https://{access['https']}", "token": None, "token_file": str(token)}
        assert await choose(**usual | secure, ca_file=access["certFile"]) == "a c b"
        for encoding in ("utf-8", "utf-16-le", "utf-16-be"):
            token.write_text("\ufeffsecret\r\n", encoding)
            assert await choose(**usual | {"token": None, "token_file": str(token)}) == "a c b", encoding
        assert await choose(**usual, send_weights=True) == NOVAS_ORDER
        assert await choose(**usual, pipeline="plain") == NOVAS_ORDER

        # The domain is Keystone's word, and never a user's hint.
        claimed = {"domain_name": ["other"], "_nova_check_type": ["rebuild"]}
        assert await choose(claimed, **usual, pipeline="customers", domain_names=True) == "c"

        with socket.create_server(("127.0.0.1", 0)) as silent:
            troubles = [
                {"url": f"http://127.0.0.1:{free_port()}"},
                {"url": f"http://127.0.0.1:{silent.getsockname()[1]}", "timeout": 0.1},
                {"token": "wrong"},
                {"pipeline": "missing"},
                secure,
            ]
            for trouble in troubles:
                assert await choose(**usual | trouble) == NOVAS_ORDER, trouble
                assert await choose(**usual | trouble, fail_closed=True) == "", trouble
        await live.publish(SyncStart())
        assert await choose(**usual) == NOVAS_ORDER


def test_it_needs_nothing_of_dunnage():
    project = tomllib.loads((INSTALLED.parent / "infra/nova/pyproject.toml").read_text())["project"]
    installed = {
        path.name.partition("-")[0] for path in INSTALLED.glob("openstack/lib/*/site-packages/*-info")
    }
    assert (project["dependencies"], "dunnage_nova" in installed, "dunnage" in installed) == ([], True, False)
