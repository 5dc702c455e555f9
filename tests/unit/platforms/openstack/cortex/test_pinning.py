"""Requests for pinned CPUs, which Nova asks Placement for in several ways."""

import pytest

from dunnage_schemas.inbound import MoveRequest
from tests.support.cortex import Region, host, server, step
from tests.support.fleets import node

DEDICATED = {"hw:cpu_policy": "dedicated"}
REALTIME = {"hw:cpu_policy": "mixed", "hw:cpu_realtime": "yes", "hw:cpu_realtime_mask": "^0"}


def pinning(name, shared, dedicated):
    return node(name, capacity={"cpu": shared, "PCPU": dedicated, "memory": "64Gi"})


@pytest.mark.parametrize(
    ("specs", "image", "shared", "dedicated"),
    [
        (REALTIME, {}, 1, 3),
        (REALTIME, {"hw_cpu_realtime_mask": "2-3"}, 2, 2),
        ({"resources1:PCPU": "4"}, {}, 0, 4),
        ({"resources:PCPU": "5", "hw:emulator_threads_policy": "isolate"}, {}, 0, 5),
        ({"resources1:VCPU": "1", "resources2:VCPU": "1"}, {}, 2, 0),
    ],
)
def test_a_host_with_just_the_room_takes_one_server_and_not_two(specs, image, shared, dedicated):
    region = Region(pinning("a", shared, dedicated))
    assert [region.ask("a", name, 4, specs=specs, image=image) for name in ("x", "y")] == ["a", ""]


def test_a_host_without_pcpu_comes_after_those_with_it_and_is_held_in_vcpu():
    region = Region(pinning("new", 64, 5), host("old", 4))
    specs = DEDICATED | {"hw:emulator_threads_policy": "isolate"}
    answers = [region.ask("stranger old new", name, 4, specs=specs) for name in "xyz"]
    assert answers == ["new old stranger", "old stranger", "stranger"]
    assert (region.reserved("new", "PCPU"), region.reserved("new"), region.reserved("old")) == (5, 0, 4)


def test_the_fall_back_opens_no_other_tenants_host_and_changes_nothing_while_observing():
    theirs = host("theirs", labels={"filter_tenant_id": "red"})
    region = Region(pinning("new", 64, 1), host("old"), theirs).using(
        filters=[step("filter_aggregate_metadata")]
    )
    assert region.ask("theirs new old", vcpus=4, specs=DEDICATED, acting=False) == "new old"
    assert (region.held(), region.ask("theirs new old", vcpus=4, specs=DEDICATED)) == ({}, "old")


def test_only_the_dedicated_policy_falls_back():
    region = Region(pinning("new", 64, 0.001), host("old", 64))
    assert region.peek("old", vcpus=4, image={"hw_cpu_policy": "dedicated"}) == "old"
    assert region.peek("old", vcpus=4, specs=REALTIME) == ""


def test_nova_may_carry_out_our_move_of_a_server_that_is_outside_its_pinned_zone():
    zoned = [host(name, labels={"zone": "east"}) for name in "ab"]
    region = Region(zoned, server("s", "a", migratable=True, selector={"zone": "east"}))
    region.see(MoveRequest(workload="s", to="b"))
    assert region.ask("b", "s", availability_zone="nova", ignore_hosts=["a"]) == "b"


@pytest.mark.parametrize("intent", ["live_migrate", "evacuate", "resize"])
@pytest.mark.parametrize(
    ("offered", "answer"), [("first b far", "b"), ("b far", "b"), ("first far", "first")]
)
def test_anyones_move_keeps_to_the_present_zone_unless_nova_offers_only_others(intent, offered, answer):
    zones = {"a": "east", "b": "east", "first": "nova", "far": "west"}
    region = Region([host(name, labels={"zone": zone}) for name, zone in zones.items()], server("s", "a"))
    asked = {"availability_zone": "nova", "ignore_hosts": ["a"], "hints": {"_nova_check_type": intent}}
    assert region.peek(offered, "s", **asked) == answer
