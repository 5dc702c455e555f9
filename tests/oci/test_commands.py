"""The commands, with real servers and real processes."""

import asyncio
import json
import os
import re

import pytest

from dunnage.cli.base.errors import BadInput
from dunnage.cli.config.oci import with_flags
from dunnage.cli.config.settings import FleetEntry, read_settings
from dunnage.files.errors import BadFile
from dunnage_schemas.codec import convert
from tests.support.fleets import workload
from tests.support.oci.rig import node_of
from tests.support.oci.world import COMPARTMENT

POOL = "ocid1.instancepool.oc1.phx.aaaa"
LISTED = {"poolProviders": ["oci"], "oci": {"pools": [{"id": POOL, "max": 1}]}}


@pytest.fixture(autouse=True)
def no_ambient_settings(monkeypatch):
    for variable in [name for name in os.environ if name.startswith("OCI_")]:
        monkeypatch.delenv(variable)


async def test_cluster_autoscalers_settings_scale_pools_and_get_pools_shows_them(
    live, cloud, tmp_path, monkeypatch
):
    web, gpu = cloud.add_pool("web", running=1), cloud.add_pool("gpu", "VM.GPU.A10.2", capacity=0)
    wrong = "ocid1.instancepool.oc1.phx.wrong"
    (tmp_path / "oci.ini").write_text(f"[Global]\ncompartment-id = {COMPARTMENT}\n")
    monkeypatch.setenv("OCI_REFRESH_INTERVAL", "200ms")
    live.configure(oci=cloud.settings(), modes={"autoscaler": "act"})
    await live.fleet.inbox.publish([node_of(web.instances[0])])
    flags = [f"--nodes=3:5:{web.id}", f"--nodes=1:2:{gpu.id}", f"--nodes=0:2:{wrong}"]
    process = await live.spawn("run", "all", *flags, "--cloud-config", tmp_path / "oci.ini").ready()
    await live.until(
        lambda state: len(state.pools) == 3 and state.pools[gpu.id].failures and len(web.running) == 3
    )
    await live.until(lambda state: state.pools[gpu.id].target is None and state.pools[web.id].unjoined)

    monkeypatch.setenv("COLUMNS", "600")
    views, table = await asyncio.gather(live.get("pools"), live.cli("get", "pools"))
    assert [
        (one["name"], one.get("shape"), one.get("gpuType"), one["size"], one["target"]) for one in views
    ] == [
        (gpu.id, "VM.GPU.A10.2", "NVIDIA® A10", 0, 0),
        (web.id, "VM.Standard.E4.Flex", None, 1, 3),
        (wrong, None, None, 0, 0),
    ]
    assert ("backOffUntil" in views[0], "OutOfCapacity" in views[0]["error"]) == (True, True)
    assert f"manage instance-pools in compartment id {COMPARTMENT}" in views[2]["error"]
    assert re.search(r"(?i)name +shape +gpu type +size +target .* back-off +error", table.stdout)
    assert re.search(r"VM\.GPU\.A10\.2 +NVIDIA® A10 +0 +0 .* \d+s more .*OutOfCapacity", table.stdout)
    assert sorted(cloud.sizes_set) == [("gpu", 0), ("gpu", 1), ("web", 3)]
    assert process.output.read_text().count(f"instance pool {wrong}") == 1
    process.popen.terminate()
    assert await process.exited() == 0
    await live.assert_redis_equals_the_log()


async def test_by_default_the_autoscaler_only_says_what_it_would_buy(live, cloud):
    live.configure(poolProviders=["oci"], oci=cloud.settings(cloud.add_pool()))
    await live.start()
    await live.publish(workload("w", 5))
    await live.until(lambda state: any(note.proposed for note in state.notes.values()))
    assert (await live.facts("pool.resized"), cloud.made("update_pool")) == ([], [])


async def test_a_bad_flag_is_bad_input(live):
    done = await live.cli("up", "--data", live.folder / "data", "--node-group-auto-discovery=min:1", status=2)
    assert "--node-group-auto-discovery=min:1: it lacks compartmentId" in done.stderr


@pytest.mark.parametrize(
    ("fleets", "nodes", "cause"),
    [
        ({"a": {}, "b": {}}, [f"0:1:{POOL}"], "choose one with --fleet: a, b"),
        ({"a": {"poolProviders": ["events"]}}, [f"0:1:{POOL}"], r"set poolProviders: \[oci\]"),
        (
            {"a": {"platform": "simulated"}},
            [f"0:1:{POOL}"],
            "cannot join a fleet whose platform is simulated",
        ),
        ({"a": {"poolProviders": ["oci"]}}, [], "no pool is named"),
        ({"a": LISTED, "b": LISTED}, [], "the fleets a and b both scale the pool"),
    ],
)
def test_it_must_be_clear_whose_pools_they_are(fleets, nodes, cause):
    with pytest.raises(BadInput, match=cause):
        with_flags(convert(fleets, dict[str, FleetEntry]), nodes, None, None)


@pytest.mark.parametrize(
    ("entry", "cause"),
    [
        ({"oci": {"pools": [{"id": "web", "max": 1}]}}, "not the OCID of an instance pool"),
        ({"oci": {"pools": [{"id": POOL}]}}, "max"),
        ({"pools": [{"name": "p", "max": 1, "template": {"capacity": {"cpu": 1}}}]}, "under oci.pools"),
    ],
)
def test_bad_settings_are_refused_with_their_cause(tmp_path, entry, cause):
    (tmp_path / "settings.json").write_text(json.dumps({"fleets": {"prod": LISTED | entry}}))
    with pytest.raises(BadFile, match=cause):
        read_settings(tmp_path / "settings.json")
