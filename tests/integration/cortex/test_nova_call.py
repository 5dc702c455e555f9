"""Nova's call over HTTP, on real servers."""

import asyncio
import json

import pytest

from dunnage.platforms.openstack.cortex.manifests import extension
from dunnage.platforms.openstack.cortex.request import ROUTE
from dunnage.platforms.openstack.cortex.sources import read_objects
from dunnage_schemas.inbound import SyncFinish, SyncStart
from tests.support.api import served
from tests.support.cortex import GENERAL, KVM, binpack, group, host, hosts, manifest, request, server, step

# For requests that take turns, which a busy machine may not get through in the usual time.
PATIENT = {"requestTimeout": "50s"}
ONLY_B = manifest("b-only", filters=[step("filter_exclude_hosts", excludedHosts=["a"])])


@pytest.fixture
def impatient(monkeypatch):
    monkeypatch.setattr("dunnage.platforms.openstack.cortex.advisor._PATIENCE_SECONDS", 0)


async def test_one_free_slot_goes_to_one_of_many_requests_through_two_replicas(live):
    async with served(live, **PATIENT) as first, served(live, "api", **PATIENT) as second:
        await live.publish(host("a", 4), server("old", "a", 3))
        asked = ((first, second)[number % 2].ask("a", f"s{number}") for number in range(50))
        assert sorted(await asyncio.gather(*asked)) == [""] * 49 + ["a"]
        assert len(await live.facts("hold.taken")) == 1
        await live.assert_redis_equals_the_log()


async def test_concurrent_members_of_an_anti_affinity_group_get_different_hosts(live):
    async with served(live, **PATIENT) as first, served(live, "api", **PATIENT) as second:
        await live.publish(hosts("a b c d e f"))
        members = group("anti-affinity", *"uvwxyz")
        pairs = zip([first, second] * 3, "uvwxyz", strict=True)
        answers = await asyncio.gather(
            *(api.ask("a b c d e f", one, instance_group=members) for api, one in pairs)
        )
        assert sorted(one[0] for one in answers) == list("abcdef")


async def test_hold_is_in_the_log_so_it_outlasts_a_restart_and_then_settles(live):
    async with served(live) as api:
        await live.publish(hosts("a b", cpu=1))
        assert await api.ask("a b", "x") == "a b"
    async with served(live) as api:
        assert await api.ask("a b", "y", options={"read_only": True}) == "b"
        await live.publish(server("x", "b"))
        assert await api.ask("a b", "y") == "a"
    assert not [fact for fact in await live.facts() if "the-users-token" in repr(fact)]


async def test_hold_expires_in_a_fleet_where_nothing_else_happens(live):
    async with served(live, cortex={"holdFor": "100ms"}) as api:
        await live.publish(host("a"))
        assert await api.ask("a") == "a"
        await live.until(lambda state: not state.workloads)
    assert [fact.workload for fact in await live.facts("hold.released")] == ["new"]


@pytest.mark.parametrize(("mode", "logged"), [("observe", [(True, "a")]), ("off", [])])
async def test_scheduler_that_does_not_act_returns_novas_order(live, mode, logged):
    async with served(live, modes={"scheduler": mode}) as api:
        await live.publish(host("a"), host("b", ready=False))
        response = await api.offer("b x a")
    assert (response.json(), response.headers["Dunnage-Mode"]) == ({"hosts": ["b", "x", "a"]}, mode)
    assert [(one.proposed, one.decision.winner.node) for one in await live.facts("offer.answered")] == logged
    assert not (await live.state()).workloads


async def test_bad_requests_get_their_status_and_the_field_at_fault(live):
    async with served(live, api={"maxBodyBytes": 4096}) as api:
        assert (await api.head("/metrics")).headers["Content-Type"].startswith("text/plain; version=")
        await live.publish(host("a"))
        for body, field in [
            (request("a") | {"weights": {}}, "weights"),
            (request("a", pipeline="no"), "pipeline"),
        ]:
            response = await api.post(ROUTE, json=body)
            assert (response.status_code, response.json()["field"]) == (400, field)
            assert response.json()["error"].startswith(f"{field}: there is no ")
        assert (await api.post(ROUTE, content=b"{")).status_code == 400
        assert (await api.post("/validate-cortex-cloud-v1alpha1-pipeline", json={})).status_code == 400
        assert (await api.post(ROUTE, content=b" " * 5000)).status_code == 413
        for method in ("GET", "HEAD", "PUT", "DELETE", "OPTIONS"):
            assert (await api.request(method, ROUTE)).status_code == 405, method
        assert [(await api.get(path)).status_code for path in ("/healthz", "/readyz", "/no")] == [
            200,
            200,
            404,
        ]
        assert (
            f'dunnage_offers_total{{fleet="{live.name}",outcome="malformed"}} 3'
            in (await api.get("/metrics")).text
        )


async def test_fleet_that_is_empty_or_syncing_gets_503_with_the_cause(live, impatient):
    async with served(live) as api:
        assert await api.ask("a") == 503
        await live.publish(SyncStart(), host("a"))
        response = await api.offer("a")
        assert (response.status_code, response.json()) == (503, {"error": "the fleet is syncing"})
        await live.publish(SyncFinish())
        assert await api.ask("a") == "a"


async def test_without_a_ledger_only_read_only_requests_are_answered(live):
    async with served(live, "api", requestTimeout="300ms") as api:
        async with served(live, "ledger") as other:
            await live.publish(host("a"))
            assert await other.ask("a") == 404
        await api.comes_to("a", "a")
        assert await api.ask("a") == 503


async def test_fleet_is_chosen_where_there_are_several_whatever_its_platform(live):
    other = f"{live.name}-simulated"
    simulated = {"platform": "simulated", "simulated": {"nodes": 1, "arrivalsPerSecond": 0}}
    async with served(live, "ledger", "watcher", "api", fleets={other: simulated}) as api:
        await live.publish(host("a"), host("node-1", ready=False))
        assert await api.ask("node-1 a", params={"fleet": live.name}) == "a"
        await api.comes_to("node-1 a", "a node-1", params={"fleet": other})
        response = await api.offer("a")
        assert (response.status_code, response.json()["field"]) == (400, "fleet")
        assert await api.ask("a", params={"fleet": "no.such.>"}) == 404


def faults(state):
    return " ".join(note.text for note in state.notes.values() if note.about == "pipeline")


async def test_files_are_reloaded_and_a_bad_one_leaves_the_last_good_one_in_force(live, tmp_path):
    (folder := tmp_path / "pipelines").mkdir()
    path, cortex = folder / "kvm.json", {"pipelines": [str(folder)]}
    path.write_text(json.dumps(manifest(weighers=[binpack(-1)])))
    async with served(live, cortex=cortex) as api:
        await live.publish(hosts("a b"), server("x", "a"))
        # Never the fleet's own pipeline, though the file may not be in force yet.
        assert await api.ask("a b", specs=KVM, options={"read_only": True}) in ("b a", 503)
        await api.comes_to("b a", "a b", specs=KVM)

        path.write_text(json.dumps(manifest(filters=[step("filter_nonsense")])))
        (folder / "more.json").write_text(json.dumps(ONLY_B))
        await live.until(lambda state: "filter_nonsense" in faults(state))
        await api.comes_to("b", "a b", pipeline="b-only")
        await api.comes_to("b a", "a b", specs=KVM)
        path.write_text("{")
    async with served(live, cortex=cortex) as api:
        await live.until(lambda state: "not valid JSON" in faults(state))
        await api.comes_to("b a", "a b", specs=KVM)

        path.unlink()
        await live.until(lambda state: not faults(state) and GENERAL not in state.policy.pipelines)
        await api.comes_to("a b", "a b", specs=KVM)
    assert len(await live.facts("policy.changed")) == 3
    assert (await live.fleet.inbox.info()).state.last_seq == 3 + 3


async def test_pipelines_stay_without_cortex_settings_and_go_with_empty_ones(live):
    await live.start("ledger")
    await live.publish(hosts("a b"), extension("cortex/files", read_objects([ONLY_B]).manifests))
    async with served(live, "api") as api:
        assert await api.ask("a b", pipeline="b-only") == "b"
    async with served(live, "api", cortex={}) as api:
        await api.comes_to(400, "a b", pipeline="b-only")


async def test_pipeline_that_has_never_loaded_is_not_replaced_by_one_without_its_filters(
    live, tmp_path, impatient
):
    (path := tmp_path / "kvm.json").write_text(json.dumps(manifest(filters=[step("filter_exclud_hosts")])))
    async with served(live, cortex={"pipelines": [str(path)]}) as api:
        await live.publish(host("a"))
        await live.until(faults)
        assert (await api.ask("a", specs=KVM), await api.ask("a")) == (503, "a")


async def test_fleets_pipeline_can_be_a_manifest_and_is_waited_for(live, tmp_path, impatient):
    (path := tmp_path / "own.json").write_text(json.dumps(manifest("b-only", filters=[step("filter_no")])))
    policy = {"pipeline": "b-only", "pipelines": {"b-only": {}}}
    async with served(live, cortex={"pipelines": [str(path)]}, policy=policy) as api:
        await live.publish(hosts("a b"))
        await live.until(faults)
        assert (await api.ask("a b"), await api.ask("a b", pipeline="spread")) == (503, 503)
        path.write_text(json.dumps(ONLY_B))
        await api.comes_to("b", "a b")
        assert await api.ask("a b", pipeline="spread") == "b"
