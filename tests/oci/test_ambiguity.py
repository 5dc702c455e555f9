"""No instance is ended on a match that could be wrong."""

import pytest

from dunnage.runtime.admin.views import pool_view
from tests.support.fleets import node, workload
from tests.support.oci.rig import node_of
from tests.support.oci.server import WRITES

ADDRESS = "10.9.9.9"


@pytest.fixture(autouse=True)
def none_joins_by_itself(rig):
    rig.joins = lambda _: None


def overlapping(cloud, **running):
    pools = [cloud.add_pool(name, running=count) for name, count in running.items()]
    for instance in (one for pool in pools for one in pool.instances):
        instance.private_ip = ADDRESS
    return pools


async def refusal(rig, name):
    """Why the node stays when its removal is asked for."""
    pool = rig.state.nodes[name].pool
    rig.ask(pool, remove=(name,))
    await rig.obey(2)
    assert (rig.cloud.made(*WRITES), rig.state.nodes[name].drain, rig.actions()) == ([], None, [])
    return rig.pool(pool).error


@pytest.mark.parametrize("running", [{"first": 1, "second": 1}, {"general": 2}], ids=["two pools", "one"])
async def test_a_node_with_the_address_of_two_instances_ends_neither(rig, cloud, running):
    pools = overlapping(cloud, **running)
    rig.see(node("n", addresses=[ADDRESS]))
    await rig.start(*pools)
    assert f"its addresses are those of {' and '.join(cloud.launched)}" in await refusal(rig, "n")
    await rig.run(5, seconds=600)
    assert cloud.made(*WRITES) == []


async def test_an_instance_is_not_given_up_while_a_member_of_another_pool_has_its_address(rig, cloud):
    first, second = overlapping(cloud, first=1, second=0)
    rig.see(node("n", addresses=[ADDRESS]), workload("w", on="n"))
    await rig.start(first, second)
    rig.ask("second", add=1)
    await rig.actuate()
    cloud.tick()
    (twin,) = second.instances
    twin.private_ip = ADDRESS
    await rig.run(5, seconds=600)
    assert cloud.terminated == []
    assert f"the node n has an address of {twin.id}" in pool_view(rig.state, rig.pool("second"))["error"]


async def test_two_nodes_with_one_address_in_two_pools_stay_until_they_say_which_they_are(rig, cloud):
    pools = overlapping(cloud, first=1, second=1)
    rig.see(node("busy", addresses=[ADDRESS]), node("idle", addresses=[ADDRESS]), workload("w", on="busy"))
    await rig.start(*pools)
    assert "may be the node busy instead" in await refusal(rig, "idle")
    for name, machine in zip(("idle", "busy"), cloud.launched, strict=True):
        rig.see(node(name, addresses=[ADDRESS], providerId=machine))
    await rig.run(4, seconds=600)
    assert (cloud.terminated, rig.where("w")) == (cloud.launched[:1], "busy")


@pytest.mark.parametrize("by_id", [False, True])
@pytest.mark.parametrize("ready", [False, True])
async def test_an_instance_that_could_be_either_of_two_nodes_stays(rig, cloud, ready, by_id):
    (pool,) = overlapping(cloud, general=1)
    said = {"providerId": cloud.launched[0]} if by_id else {"addresses": [ADDRESS]}
    rig.see(node("n", **said))
    await rig.start(pool)
    rig.see(node("other", ready=ready, **said))
    assert "may be the node other instead" in await refusal(rig, "n")


async def test_a_node_whose_address_has_changed_does_not_end_its_former_instance(rig, cloud):
    rig.see(node("n", addresses=[ADDRESS]))
    await rig.start(*overlapping(cloud, general=1))
    rig.see(node("n", addresses=["10.8.8.8"]))
    assert "its addresses are those of no instance" in await refusal(rig, "n")


async def test_a_node_stays_while_a_pool_that_could_hold_its_address_cannot_be_read(rig, cloud):
    first, second = overlapping(cloud, first=1, second=1)
    cloud.fail(None, 404, pool=second)
    rig.see(node("n", addresses=[ADDRESS]))
    await rig.start(first, second)
    assert f"it may be in the instance pool {second.id}: cannot read it" in await refusal(rig, "n")
    assert rig.pool("first").back_off_until is None


async def test_a_node_that_names_its_instance_wins_over_one_that_only_has_the_address(rig, cloud):
    (pool,) = overlapping(cloud, general=1)
    (instance,) = pool.instances
    rig.see(node("foreign", addresses=[ADDRESS]), workload("w", on="foreign"))
    await rig.start(pool)
    rig.see(node_of(instance))
    await rig.pass_time(5)
    assert rig.members() == [instance.name]
    await rig.run(3, seconds=600)
    assert cloud.terminated == [instance.id]


async def test_a_node_that_gains_a_workload_while_its_match_is_checked_stays(rig, cloud):
    rig.see(node("n", addresses=[ADDRESS]))
    await rig.start(*overlapping(cloud, general=1))
    rig.ask(remove=("n",))
    cloud.on("get_vnic", lambda: rig.see(workload("late", on="n")))
    await rig.obey(2)
    assert (cloud.made(*WRITES), rig.where("late")) == ([], "n")


@pytest.mark.parametrize(
    ("said", "cause"),
    [
        ({}, "has neither an instance's OCID nor addresses"),
        ({"providerId": "k3s://n"}, "has neither an instance's OCID nor addresses"),
        ({"addresses": ["100.64.0.1"]}, "has the name of"),
    ],
)
async def test_no_instance_is_given_up_while_a_node_that_matches_none_could_be_it(rig, cloud, said, cause):
    rig.joins = lambda instance: node(f"{instance.name}.example.com", **said)
    await rig.start(cloud.add_pool())
    rig.ask(add=1)
    await rig.run(4, seconds=600)
    assert (len(cloud.launched), cloud.terminated) == (1, [])
    assert cause in pool_view(rig.state, rig.pool())["error"]
