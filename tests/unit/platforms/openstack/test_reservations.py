"""Cortex's objects as reservations, and the ways in which a server is protected."""

import asyncio

import pytest

from dunnage.platforms.openstack.base.settings import OpenStackSettings
from dunnage.platforms.openstack.translate.reports import Reporter
from dunnage.platforms.openstack.translate.reservations import CortexObjects
from dunnage.platforms.openstack.watch.cortex_objects import CortexCache
from dunnage_schemas.codec import convert
from dunnage_schemas.model import CapacityReservation
from tests.support.cortex import commitment, cortex_object, slot
from tests.support.openstack import Answers


class Cluster:
    """Lists these sets of objects in turn."""

    def __init__(self, *listings):
        self._listings = listings

    async def follow(self, kind):
        for listing in self._listings:
            yield [each for each in listing if f"{each['kind'].lower()}s" == kind.plural]


async def read(*clusters):
    cache = CortexCache(clusters, lambda: None)
    await asyncio.gather(*(follow() for follow in cache.followers()))
    return cache.objects()


async def slots(cloud, *objects):
    cloud.cortex = await read(Cluster(objects))
    return {name: each.nodes for name, each in (await cloud.look()).capacity_reservations.items()}


async def test_a_commitments_slots_of_one_size_are_one_reservation_on_hosts_like_cortexs():
    cloud = Answers("a-plain", "b", "c")
    cloud.host("a-far", zone="far")
    for name in ("a-far", "b", "c"):
        cloud.provider(f"rp-{name}", traits=["CUSTOM_HANA_EXCLUSIVE_HOST"])
    objects = [slot(f"s{n}", "c", cpu, availabilityZone="a") for n, cpu in enumerate([4, 4, 2])]
    objects.append(commitment("confirmed"))
    assert await slots(cloud, *objects) == {"cortex/shop/2-4Gi": {"b": 1}, "cortex/shop/4-4Gi": {"b": 2}}
    cloud.services["b"]["state"] = "down"
    assert await slots(cloud, *objects[1:]) == {"cortex/shop/2-4Gi": {"c": 1}, "cortex/shop/4-4Gi": {"c": 1}}
    assert await slots(cloud) == {}


async def test_no_room_is_kept_again_for_a_server_that_is_older_than_its_slot():
    cloud = Answers("a", "b")
    cloud.server("s", "b", tenant_id="blue", created="2019-01-01T00:00:00Z")
    assert await slots(cloud, slot("one", "b", servers=["s"])) == {"cortex/one/4-4Gi": {"b": 1}}
    assert cloud.fleet.state.accounts.of("b").reserved["cpu"] == 4000
    renamed = await slots(cloud, slot("one", "b", servers=["s"]), commitment("confirmed"))
    assert (renamed, cloud.fleet.state.workloads["s"].slot) == ({"cortex/shop/4-4Gi": {"b": 1}}, *renamed)


@pytest.mark.parametrize(
    "objects",
    [
        [slot("s", "a"), commitment("superseded")],
        [slot("s", "a"), commitment("planned")],
        [slot("s", "a"), commitment("confirmed", endTime="2021-01-01T00:00:00Z")],
        [slot("s", "a", endTime="2019-01-01T00:00:00Z")],
        [slot("s", "")],
        [slot("s", "a", project="")],
        [slot("s", "a", resources={})],
        [slot("s", "a", resources={"cpu": "many"})],
        [slot("s", "a", schedulingDomain="ironcore")],
        [slot("s", "a", type="InFlightReservation")],
        [commitment("confirmed")],
    ],
)
async def test_objects_that_hold_no_room(objects):
    assert not any((await slots(Answers("a"), *objects)).values())


async def test_an_object_counts_once_and_keeps_its_last_readable_form():
    good, bad = slot("s", "a"), slot("s", "a", resources={"cpu": "many"})
    for clusters in [Cluster([good], [bad])], [Cluster([good]), Cluster([good])]:
        assert [each.spec.resources["cpu"] for each in (await read(*clusters)).reservations] == [4000]
    assert not (await read(Cluster([good]), Cluster())).complete


async def test_a_new_watcher_removes_only_cortexs_reservations_and_only_once_it_has_listed_them():
    cloud = Answers("a")
    cloud.fleet.see(convert({"name": "own", "project": "p", "requests": {"cpu": 1}}, CapacityReservation))
    await slots(cloud, slot("s", "a"))
    cloud.reports, cloud.cortex = Reporter(OpenStackSettings()), CortexObjects(complete=False)
    assert (await cloud.look()).capacity_reservations.keys() == {"own", "cortex/s/4-4Gi"}
    assert await slots(cloud) == {"own": {"a": 1}}


@pytest.mark.parametrize(
    ("settings", "protected"),
    [
        ({}, {"marked", "covered"}),
        ({"protected_key": None, "protected_flavors": ("hana_*",)}, {"large", "covered"}),
        ({"protected_key": "keep"}, {"declined", "covered"}),
    ],
)
async def test_a_server_is_protected_by_its_metadata_its_flavor_or_a_failover_reservation(
    settings, protected
):
    cloud = Answers("a", **settings)
    cloud.server("marked", "a", metadata={"HA_Enabled": "True"})
    cloud.server("declined", "a", metadata={"HA_Enabled": "False", "keep": "yes"})
    cloud.server("large", "a", flavor={"vcpus": 1, "ram": 1, "original_name": "hana_m", "extra_specs": {}})
    cloud.server("covered", "a")
    cover = {"failoverReservation": {"allocations": {"covered": "a"}}}
    assert (
        await slots(cloud, cortex_object("Reservation", "f", {"type": "FailoverReservation"}, **cover)) == {}
    )
    assert {name for name, each in cloud.fleet.state.workloads.items() if each.protected} == protected
