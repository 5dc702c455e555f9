"""Nova's call keeps to slots, failover room and quotas, with the steps that Cortex has for them."""

import pytest

from dunnage.platforms.openstack.cortex.sources import read_objects
from dunnage_schemas.codec import convert
from dunnage_schemas.model import CapacityReservation, Quota
from tests.support.cortex import Region, binpack, host, hosts, manifest, server, step
from tests.support.fleets import policy

WEIGHERS = [
    step("kvm_failover_evacuation", failoverHostWeight=1),
    step("kvm_failover_reservation_consolidation"),
    step("kvm_committed_resource_reservation"),
    binpack(-1),
]
STEPS = {"filters": [step("filter_quota_enforcement")], "weighers": WEIGHERS}
COVERING = policy(failover=[{"topologyKey": "@name"}])


SLOT = convert({"name": "r", "project": "blue", "requests": {"cpu": 4}}, CapacityReservation)


def test_the_steps_load_without_a_warning():
    reading = read_objects([manifest(**STEPS)])
    assert (len(reading.manifests), reading.warnings, reading.faults) == (1, [], {})


def test_a_slot_comes_first_for_its_project_and_is_closed_to_others():
    region = Region(host("b", 8), server("x", "b", 4, 32), SLOT).using(**STEPS)
    region.see(host("a", 8))
    assert region.peek("a b", vcpus=4, project_id="red") == "a"
    assert region.ask("a b", "first", vcpus=4) == "b a"
    assert region.ask("a b", "second", vcpus=4) == "a"


def test_the_standby_host_comes_first_for_an_evacuation_and_is_closed_to_new_servers():
    region = Region(hosts("a b", cpu=8), COVERING, server("x", "b", 4, 32)).using(**STEPS)
    region.see(server("s", "a", 4, protected=True))
    region.see(host("empty", 8), host("a", 8, ready=False))
    assert region.peek("b empty", vcpus=4) == "empty"
    assert region.ask("b empty", "s", vcpus=4, ignore_hosts=["a"]) == "b empty"


@pytest.mark.parametrize(("patterns", "second"), [(["so*"], ""), (["other"], "b")])
def test_a_new_server_of_a_protected_flavor_gets_its_failover_room_with_its_hold(patterns, second):
    region = Region(hosts("a b", cpu=4), COVERING, protected_flavors=patterns)
    assert region.ask("a b", "first", vcpus=4) == "a b"
    assert region.ask("a b", "second", vcpus=4) == second


@pytest.mark.parametrize("intent", ["evacuate", "live_migrate"])
def test_a_quota_stops_a_new_server_but_no_move_of_one_that_is_over_it(intent):
    quota = convert({"name": "q", "projects": ["blue"], "max": {"cpu": 2}}, Quota)
    region = Region(hosts("a b"), quota, server("s", "a", 4, project="blue"))
    region.using(filters=[step("filter_quota_enforcement", enforce=True)])
    assert region.ask("a b") == ""
    assert region.ask("b", "s", vcpus=4, hints={"_nova_check_type": intent}) == "b"


def test_a_capacity_report_sees_through_reserved_room():
    ignored = ["CommittedResourceReservation", "FailoverReservation"]
    capacity = step("filter_has_enough_capacity", ignoreAllocations=True, ignoredReservationTypes=ignored)
    region = Region(hosts("a b", cpu=4), COVERING, SLOT, server("s", "a", 0, protected=True))
    assert region.peek("a b", vcpus=4, gb=64, project_id="red") == ""
    assert region.using(filters=[capacity]).peek("a b", vcpus=4, gb=64, project_id="red") == "a b"
