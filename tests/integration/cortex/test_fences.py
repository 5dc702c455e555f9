"""What the api tells Nova of tenant fences, and when it would rather not answer."""

import json

import pytest

from dunnage.cli.base.errors import BadInput
from dunnage.cli.config import wiring
from dunnage.cli.config.settings import Settings
from dunnage.platforms.openstack.cortex.manifests import extension
from dunnage.platforms.openstack.cortex.sources import read_objects
from dunnage_schemas.codec import convert
from dunnage_schemas.inbound import SyncFinish, SyncStart
from tests.support.api import served
from tests.support.cortex import host, manifest, step
from tests.support.live import DUNNAGE, EXAMPLES, eventually

HOSTS = [host("a"), host("b"), host("kept", labels={"filter_tenant_id": "red"})]
BY_AGGREGATE = manifest("one", filters=[step("filter_aggregate_metadata")])
BY_OBJECT = manifest("two", filters=[step("filter_allowed_projects")])


@pytest.fixture(autouse=True)
def impatient(monkeypatch):
    monkeypatch.setattr("dunnage.platforms.openstack.cortex.advisor._PATIENCE_SECONDS", 0)


@pytest.fixture
def write(tmp_path):
    """Writes the fleet's manifests, and returns the settings that name them."""

    def written(*manifests):
        (path := tmp_path / "pipelines.json").write_text(json.dumps({"items": manifests}))
        return {"pipelines": [str(path)]}

    return written


async def told(api, **more):
    """The hosts or else the status, and the kinds of fence."""
    response = await api.offer("kept b a", options={"read_only": True}, **more)
    answer = " ".join(response.json()["hosts"]) if response.is_success else response.status_code
    return answer, response.headers.get("Dunnage-Fences")


async def comes_to(api, *expected):
    async def does():
        return await told(api) == expected

    await eventually(does)


@pytest.mark.parametrize(("mode", "order"), [("act", "a b"), ("observe", "b a"), ("off", "b a")])
async def test_fences_hold_in_every_mode_and_failures_tell_of_them_too(live, write, mode, order):
    async with served(live, cortex=write(BY_AGGREGATE), modes={"scheduler": mode}) as api:
        await live.publish(HOSTS)
        await comes_to(api, order, "projects")
        assert await told(api, pipeline="missing") == (400, "projects")
        await live.publish(SyncStart())
        assert await told(api) == (503, "projects")
        write(manifest("one"))
        await comes_to(api, *(("kept b a", "none") if mode == "off" else (503, None)))
        await live.publish(SyncFinish())
        assert (await told(api))[1] == "none"


async def test_no_request_is_answered_while_a_tenant_filter_has_never_loaded(live, write, tmp_path):
    cortex = write()
    (tmp_path / "pipelines.json").write_text("{")
    async with served(live, cortex=cortex) as api:
        await live.publish(HOSTS)
        assert await told(api) == (503, None)
        write(manifest("one", filters=[step("filter_agregate_metadata")]))
        await comes_to(api, 503, "projects")
        write(BY_AGGREGATE)
        await comes_to(api, "a b", "projects")
        # A manifest that turns bad keeps its fences, and a new bad one that adds none holds nobody up.
        write(manifest("one", type="x"), manifest("new", type="x", filters=BY_AGGREGATE["spec"]["filters"]))
        await live.until(lambda state: sum(note.about == "pipeline" for note in state.notes.values()) == 2)
        assert await told(api) == ("a b", "projects")


async def test_fences_of_the_settings_are_waited_for_until_the_ledger_has_logged_them(live):
    policy = {"fences": [{"name": "listed-projects", "params": {"label": "filter_tenant_id"}}]}
    async with served(live, "api", policy=policy, modes={"scheduler": "off"}) as api:
        assert await told(api) == (503, "projects")
        async with served(live, "ledger", policy=policy):
            await live.publish(HOSTS)
            await comes_to(api, "b a", "projects")


async def test_caller_that_can_supply_the_domain_is_asked_for_it(live, write):
    customers = manifest(filters=[step("filter_external_customer", domainNamePrefixes=["ext-"])])
    offering = {"Dunnage-Supplies": "domain_name"}
    async with served(live, cortex=write(customers)) as api:
        await live.publish(HOSTS)
        await comes_to(api, "a b kept", "domains")
        assert await told(api, headers=offering) == (400, "domains")
        assert await told(api, headers=offering, hints={"domain_name": "ext-1"}) == ("", "domains")


async def test_cloud_without_hypervisor_objects_refuses_allowed_projects_whenever_it_comes(live, write):
    await live.start("ledger")
    await live.publish(HOSTS)
    async with served(live, "api", platform="openstack", cortex=write(BY_AGGREGATE)) as api:
        await comes_to(api, "a b", "projects")
        write(BY_AGGREGATE, BY_OBJECT)
        await comes_to(api, 503, "projects")
        assert "set openstack.hypervisorClusters" in (await api.offer("a")).text
    # It may also be in the log from before, with no manifest left to refuse.
    await live.publish(extension("cortex/files", read_objects([BY_OBJECT]).manifests))
    async with served(live, "api", platform="openstack") as api:
        assert "set openstack.hypervisorClusters" in (await api.offer("a")).text


async def test_check_and_start_up_refuse_allowed_projects_without_hypervisor_objects(live):
    def start(**entry):
        settings = convert({"fleets": {"region": {"platform": "openstack"} | entry}}, Settings)
        wiring.application(settings, settings.fleets, ["api"])

    cortex = {"pipelines": [str(EXAMPLES / "cortex")]}
    with pytest.raises(BadInput, match="filter_allowed_projects would pass every host"):
        start(cortex=cortex)
    start(cortex=cortex, openstack={"hypervisorClusters": {"only": {}}})

    own = {"fences": [{"name": "listed-projects", "params": {"label": "allowed_projects"}}]}
    for entry, files in [({"cortex": cortex}, []), ({}, cortex["pipelines"]), ({"policy": own}, [])]:
        live.configure(platform="openstack", **entry)
        done = await live.run(*DUNNAGE, "check", *files, "-c", live.settings)
        assert (done.returncode, "set openstack.hypervisorClusters" in done.stderr) == (2, True), done.stderr
