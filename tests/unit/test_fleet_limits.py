"""Small inputs that would cost much are refused, and those that are stored already cost little."""

import json

import pytest
from msgspec.structs import asdict

from dunnage.engine.planners.headroom import slots
from dunnage.engine.rules import Invalid
from dunnage.runtime.store.inbox import parse_event
from dunnage_schemas import limits
from dunnage_schemas.codec import convert, to_builtins
from dunnage_schemas.facts import CURRENT
from dunnage_schemas.inbound import NodeRemoval, SyncStart, encode_event
from dunnage_schemas.policy import PolicyExtension
from dunnage_schemas.records import NodeRecord, WorkloadRecord
from tests.support.fleets import START, Fleet, node, policy, pool, workload

HEADROOM = policy(headroom=[{"requests": {"cpu": 1}, "count": 10_000}] * 2000)
KINDS = {f"d{number}": 1024 for number in range(250)}


def own_resource(number):
    return node(f"n{number}", capacity={"cpu": 4, f"own{number}": 1})


def four_kinds(number):
    return node(f"n{number}", devices=dict.fromkeys("abcd", 1000))


def extension(number, **fields):
    return convert({"source": f"s{number}", **fields}, PolicyExtension)


@pytest.mark.parametrize(
    ("make", "taken", "noun"),
    [
        (own_resource, 511, "resource names"),
        (lambda n: pool(f"p{n}", template={"capacity": {f"{n}/{r}": 1 for r in range(128)}}), 4, "names"),
        (four_kinds, 250, "devices"),
        (lambda n: pool(f"p{n}"), 300, "pools"),
        (lambda n: SyncStart(id=str(n)), 100, "open syncs"),
        (lambda n: extension(n, spreadOver=[]), 100, "sources of policy"),
        (lambda n: extension(n, pipelines={f"{n}/{p}": {} for p in range(128)}), 2, "pipelines"),
        (lambda n: extension(n, assignmentGroups=[{"name": f"{n}/{g}"} for g in range(50)]), 2, "groups"),
    ],
)
def test_a_fleet_grows_to_each_limit_and_no_further(make, taken, noun):
    fleet = Fleet([make(number) for number in range(taken)])
    revision = fleet.state.revision
    with pytest.raises(Invalid, match=f"{noun}, and the limit"):
        fleet.see(make(taken))
    assert fleet.state.revision == revision
    fleet.see(make(0))


def test_a_resource_name_that_goes_makes_room_for_another():
    fleet = Fleet([own_resource(number) for number in range(511)], workload("a"))
    fleet.schedule()
    fleet.see(NodeRemoval(name="n9"), own_resource(600), node("n8", capacity={"new": 1}))
    fleet.see(workload("b", requests={"own600": 1}), workload("c", requests={"new": 1}))
    fleet.schedule()
    assert (fleet.where("b"), fleet.where("c")) == ("n600", "n8")


def test_workloads_that_overload_the_same_devices_are_limited_too(monkeypatch):
    monkeypatch.setattr(limits, "MAX_HELD_DEVICES", 16)
    fleet = Fleet(node("n", gpu=8), [workload(name, gpu=8, on="n") for name in "aba"])
    with pytest.raises(Invalid, match="devices in use"):
        fleet.see(workload("c", gpu=8, on="n"))


@pytest.mark.parametrize(
    ("kind", "report", "cause"),
    [
        ("policy.changed", HEADROOM, "2000 entries of headroom"),
        ("policy.changed", policy(headroom=to_builtins(HEADROOM.headroom[:2])), "20000 slots"),
        ("policy.changed", policy(overcommit=[{"hasTrait": "t", "overcommit": {}}] * 257), "257 overcommit"),
        ("node.observed", node("n", devices=KINDS), "256000 devices"),
        ("pool.observed", pool(template={"capacity": {}, "devices": KINDS}), "256000 devices"),
    ],
)
def test_an_oversized_event_is_refused_when_it_is_read(kind, report, cause):
    with pytest.raises(Invalid, match=cause):
        parse_event(kind, encode_event(report))


@pytest.mark.parametrize(
    ("content", "cause"),
    [
        ({"nodes": [own_resource(number) for number in range(600)]}, "nodes[511]"),
        ({"nodes": [node("n", devices=KINDS)]}, "256000 devices"),
        ({"policy": HEADROOM}, "policy.headroom"),
        ({"fleets": {"default": {"policy": HEADROOM}}}, "policy.headroom"),
    ],
)
def test_an_oversized_file_is_refused_as_a_whole(cli, tmp_path, content, cause):
    (path := tmp_path / "large.json").write_text(json.dumps(to_builtins(content)))
    assert cause in cli("check", path, status=2).err


def test_stored_headroom_counts_only_up_to_the_limit():
    fleet = Fleet(node("n"))
    fleet.state.put("policy", CURRENT, HEADROOM)
    assert len(slots(fleet.state)) == limits.MAX_SLOTS
    assert fleet.see(extension(0, spreadOver=[])) == ["policy.changed"]


def test_stored_resource_names_beyond_the_limit_take_no_memory_and_the_fleet_works_on():
    fleet = Fleet(pool())
    for number in range(600):
        fleet.state.put("nodes", f"n{number}", NodeRecord(**asdict(own_resource(number))))
    fleet.see(own_resource(599), workload("w"))
    fleet.cycle()
    assert fleet.where("w")
    assert len(fleet.state.columns.resources) == limits.MAX_FLEET_RESOURCES
    fleet.see([NodeRemoval(name=f"n{number}") for number in range(100, 200)])
    assert fleet.state.columns.resources.keys() == fleet.state.resource_names.keys()


def test_a_stored_node_with_too_many_devices_offers_none_of_them():
    fleet, seated = Fleet(), dict.fromkeys(KINDS, tuple(range(512)))
    fleet.state.put("nodes", "n", NodeRecord(**asdict(node("n", devices=KINDS))))
    report = workload("w", requests=dict.fromkeys(KINDS, 512), on="n", devices=seated)
    fleet.state.keep(
        "workloads", "w", WorkloadRecord(**asdict(report), state="running", arrival=1, arrived_at=START)
    )
    fleet.see(workload("plain"), workload("more", requests={"d0": 1}))
    fleet.schedule()
    assert (fleet.where("plain"), fleet.where("more"), fleet.state.accounts.of("n").devices) == (
        "n",
        None,
        {},
    )
