"""The plug-in's options, inside Nova's own filter and weigh pass."""

import ast
import asyncio
import json
import re
import socket
import tomllib
from contextlib import asynccontextmanager
from pathlib import Path

import pytest

from dunnage.cli.local.servers import free_port
from dunnage_schemas.inbound import SyncFinish, SyncStart
from tests.openstack.cloud.configuration import INSTALLED
from tests.support.api import served
from tests.support.certificates import self_signed
from tests.support.cortex import host, hosts, manifest, server, step

NOVAS_ORDER = "b c a"


@asynccontextmanager
async def scheduler(cloud, *configurations):
    """A new process of Nova's, and a function that has it choose among the hosts."""
    command = INSTALLED / "openstack/bin/python", Path(__file__).parent / "cloud/choosing.py"
    pipes = {"stdin": asyncio.subprocess.PIPE, "stdout": asyncio.subprocess.PIPE}
    variables = {"TEST_CLOUD": str(cloud.folder), "OS_NOVA_DISABLE_EVENTLET_PATCHING": "true"}
    process = await asyncio.create_subprocess_exec(
        *command, cloud.folder / "nova.conf", *configurations, env=variables, **pipes
    )

    async def chosen(hints=None, project=cloud.project, **options):
        asked = {"options": {"timeout": 30} | options, "project": project, "hints": hints or {}}
        process.stdin.write(json.dumps(asked).encode() + b"\n")
        line = await process.stdout.readline()
        assert line, "Nova's pass has failed"
        return line.decode().strip()

    try:
        yield chosen
    finally:
        process.stdin.close()
        await process.wait()


@pytest.fixture
async def choose(cloud):
    async with scheduler(cloud) as chosen:
        yield chosen


@pytest.fixture
def troubles():
    """Options that each get the plug-in no answer."""
    with socket.create_server(("127.0.0.1", 0)) as silent:
        yield [
            {"url": f"http://127.0.0.1:{free_port()}"},
            {"url": f"http://127.0.0.1:{silent.getsockname()[1]}", "timeout": 0.1},
            {"token": "wrong"},
            {"fleet": "missing"},
            {"pipeline": "missing"},
        ]


async def test_options(choose, troubles, live, tmp_path):
    listed = {"kind": "List", "items": [manifest("plain")]}
    (pipelines := tmp_path / "pipelines.json").write_text(json.dumps(listed))
    (token := tmp_path / "token").write_text("secret\n")
    access = self_signed(tmp_path) | {"https": f"127.0.0.1:{free_port()}", "token": "secret"}
    async with served(live, api=access, cortex={"pipelines": [str(pipelines)]}) as api:
        await live.publish(hosts("a b c"), server("x", "a", 2), server("y", "c"))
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

        for trouble in (*troubles, secure):
            assert await choose(**usual | trouble) == NOVAS_ORDER, trouble
            assert await choose(**usual | trouble, fail_closed=True) == "", trouble
        await live.publish(SyncStart())
        assert await choose(**usual) == NOVAS_ORDER


async def test_fences_close_it_for_as_long_as_the_fleet_has_them(cloud, choose, troubles, live, tmp_path):
    customers = step("filter_external_customer", domainNamePrefixes=["Def"])
    (pipelines := tmp_path / "pipelines.json").write_text(json.dumps(manifest(filters=[customers])))
    async with served(live, api={"token": "secret"}, cortex={"pipelines": [str(pipelines)]}) as api:
        await live.publish(hosts("a b"), host("c", traits=["CUSTOM_EXTERNAL_CUSTOMER_EXCLUSIVE"]))
        await live.until(lambda state: state.policy.fences)
        usual, away = {"url": str(api.base_url), "token": "secret"}, troubles[0]
        assert await choose(**away) == NOVAS_ORDER

        # The domain is Keystone's word, never a user's hint, and is sent with the very first server.
        claimed = {"domain_name": ["other"], "_nova_check_type": ["rebuild"]}
        assert [await choose(claimed, **usual), await choose(**usual)] == ["c", "c"]
        assert [fact.node for fact in await live.facts("hold.taken")] == ["c", "c"]
        assert sorted((await choose(project="deleted", **usual)).split()) == ["a", "b", "c"]
        for trouble in troubles:
            assert await choose(**usual | trouble) == "", trouble
        await live.publish(SyncStart())
        assert await choose(**usual) == ""
        await live.publish(SyncFinish())

        # Keystone and Placement refuse this one, so it has no domain's name and only its file to go by.
        (refused := tmp_path / "refused.conf").write_text("[placement]\npassword = wrong\n")
        await cloud.forget_fences()
        async with scheduler(cloud, refused) as locked_out:
            assert await locked_out(**away) == "", "it cannot tell that there are no fences"
            assert [await locked_out(**usual), await locked_out(**away)] == ["", ""]
        await cloud.forget_fences()
        assert await choose(**usual) == "c"

        async with scheduler(cloud) as restarted:
            # The first is a scheduler in a new container, and the second one that Placement did not obey.
            await cloud.forget_fences(trait=False)
            assert await restarted(**away) == ""
            assert await choose(**usual) == "c"
            await cloud.forget_fences(file=False)
            assert await restarted(**away) == ""

            pipelines.write_text(json.dumps(manifest()))
            await live.until(lambda state: not state.policy.fences)
            assert sorted((await choose(**usual)).split()) == ["a", "b", "c"]
            assert [await choose(**away), await restarted(**away)] == [NOVAS_ORDER] * 2


async def test_observing_keeps_novas_order_without_the_fenced_hosts(choose, live):
    policy = {"fences": [{"name": "listed-projects", "params": {"label": "filter_tenant_id"}}]}
    async with served(live, policy=policy, modes={"scheduler": "observe"}) as api:
        await live.publish(hosts("a c"), host("b", labels={"filter_tenant_id": "other"}), server("x", "a", 2))
        assert await choose(url=str(api.base_url)) == "c a"


def test_the_manuals_filters_are_novas_defaults_and_then_ours():
    (source,) = INSTALLED.glob("openstack/lib/python3.*/site-packages/nova/conf/scheduler.py")
    defaults = re.search(r'"enabled_filters",.*?default=(\[.*?\])', source.read_text(), re.DOTALL)[1]
    written = re.search(
        "^enabled_filters = (.*)", (INSTALLED.parent / "docs/cortex.md").read_text(), re.MULTILINE
    )
    assert written[1].split(",") == [*ast.literal_eval(defaults), "DunnageFilter"]


def test_it_needs_nothing_of_dunnage():
    project = tomllib.loads((INSTALLED.parent / "infra/nova/pyproject.toml").read_text())["project"]
    installed = {
        path.name.partition("-")[0] for path in INSTALLED.glob("openstack/lib/*/site-packages/*-info")
    }
    assert (project["dependencies"], "dunnage_nova" in installed, "dunnage" in installed) == ([], True, False)
