"""Which servers are moved, and to which hosts, so that Nova does not refuse."""

import pytest

from dunnage.engine.rules.mobility import why_pinned
from dunnage_schemas.inbound import DrainRequest
from tests.support.cortex import Region
from tests.support.fleets import GI, moved, policy
from tests.support.openstack import HOST, Answers, destinations, inventory

VOLUMES = {"os-extended-volumes:volumes_attached": [{"id": "v"}]}
TPM = {"hw:tpm_version": "2.0"}


async def why_not(cloud):
    return why_pinned((await cloud.look()).workloads["s"])


async def drained(cloud, host="home"):
    await cloud.look()
    cloud.fleet.see(DrainRequest(node=host))
    return cloud.fleet.drain()


@pytest.mark.parametrize(
    ("specs", "image", "word"),
    [
        ({"hw:mem_encryption": "True"}, {}, "encrypted memory"),
        ({"dunnage:migratable": "true"}, {"hw_mem_encryption": "yes"}, "encrypted memory"),
        (TPM, {}, "vTPM"),
        (TPM | {"hw:tpm_secret_security": "deployment"}, {}, "vTPM"),
        ({}, {"hw_tpm_version": "1.2"}, "vTPM"),
    ],
)
async def test_a_server_that_nova_never_live_migrates_is_left_with_a_note(specs, image, word):
    cloud = Answers("home", "other")
    cloud.images["i"] = image
    cloud.server("s", "home", specs)
    plan = await drained(cloud)
    assert (moved(plan), word in plan.obstacles["workload", "s"]) == ([], True)


async def test_a_property_that_an_image_gained_after_the_boot_does_not_hold_a_server():
    cloud = Answers("home")
    cloud.images["i"] = {"hw_tpm_version": "2.0"}
    cloud.server("s", "home", {"hw:mem_encryption": "false"}, image={"id": "i", "properties": {}})
    assert await why_not(cloud) is None


async def test_a_vtpm_whose_host_keeps_the_secret_moves_to_hosts_that_can():
    cloud = Answers("home", "able", "without-secret", "plain")
    traits = [f"COMPUTE_SECURITY_TPM_{kind}" for kind in ("2_0", "TIS", "SECRET_SECURITY_HOST")]
    for host, count in {"home": 3, "able": 3, "without-secret": 2}.items():
        cloud.provider(f"rp-{host}", traits=traits[:count])
    cloud.server("s", "home", TPM | {"hw:tpm_secret_security": "host"})
    assert (await why_not(cloud), await destinations(cloud)) == (None, {"able"})


async def test_an_affinity_group_on_one_host_stays_and_one_of_a_split_group_can_join_the_rest():
    cloud = Answers("home", "other", "third")
    cloud.groups["g"] = {"id": "g", "policy": "affinity", "members": ["s", "fellow"]}
    cloud.server("s", "home")
    cloud.server("fellow", None, status="SHELVED_OFFLOADED")
    assert "Nova keeps such a group there" in await why_not(cloud)
    cloud.servers["fellow"] |= {HOST: "home", "status": "ACTIVE"}
    assert "Nova keeps such a group there" in await why_not(cloud)
    cloud.servers["fellow"] |= {HOST: "other", "status": "ACTIVE"}
    assert (await why_not(cloud), await destinations(cloud)) == (None, {"other"})


def gpu(cloud, host, name, *traits):
    cloud.provider(name, root_provider_uuid=f"rp-{host}", inventories={"VGPU": inventory(4)}, traits=traits)


@pytest.mark.parametrize(
    ("value", "allowed"), [("required", {"fast", "both"}), ("forbidden", {"slow", "both", "root"})]
)
async def test_a_suffixed_trait_is_asked_of_the_provider_that_gives_the_resource(value, allowed):
    cloud = Answers("home", "fast", "slow", "both", "root", "none")
    for host in ("home", "fast", "both"):
        gpu(cloud, host, f"fast-{host}", "CUSTOM_FAST")
    for host in ("home", "slow", "both", "root"):
        gpu(cloud, host, f"slow-{host}")
    cloud.provider("rp-root", traits=["CUSTOM_FAST"])
    cloud.server("s", "home", {"resources_gpu:VGPU": "1", "trait_gpu:CUSTOM_FAST": value})
    assert await destinations(cloud) == allowed


async def test_a_forbidden_trait_counts_only_on_a_provider_that_the_server_takes_from():
    cloud = Answers("home", "both", "old")
    cloud.fleet = region = Region(policy(fixViolations=True))
    for host in ("home", "both", "old"):
        gpu(cloud, host, f"old-{host}", "CUSTOM_OLD")
    for host in ("home", "both"):
        gpu(cloud, host, f"new-{host}")
    specs = {"resources:VGPU": "1", "trait:CUSTOM_OLD": "forbidden"}
    cloud.server("s", "home", specs)
    assert (await destinations(cloud), moved(region.deschedule())) == ({"both"}, [])
    assert region.peek("both", specs=specs) == "both"


async def test_a_trait_that_a_flavor_implies_limits_moves_and_makes_no_violation():
    cloud = Answers("home", "secure", "plain")
    cloud.provider("rp-secure", traits=["COMPUTE_SECURITY_UEFI_SECURE_BOOT"])
    cloud.server("s", "home", {"os:secure_boot": "required"})
    cloud.fleet.see(policy(fixViolations=True))
    assert (await destinations(cloud), moved(cloud.fleet.deschedule())) == ({"secure"}, [])


async def test_a_suffixed_trait_admits_a_server_to_an_isolated_aggregate():
    cloud = Answers("home", "licensed")
    cloud.aggregate("windows", "licensed", metadata={"trait:CUSTOM_WINDOWS": "required"})
    cloud.provider("rp-licensed", traits=["CUSTOM_WINDOWS"])
    cloud.server("s", "home", {"resources1:VCPU": "2", "trait1:CUSTOM_WINDOWS": "required"})
    assert await destinations(cloud) == {"licensed"}


@pytest.mark.parametrize(
    ("specs", "allowed"),
    [
        ({"ssd": "true"}, {"ssd"}),
        ({"aggregate_instance_extra_specs:speed": ">= 10"}, {"ssd", "fast"}),
        ({"speed": "<or> 10 <or> 1"}, {"ssd", "plain"}),
        ({"group_policy": "none", "quota:ssd": "true"}, {"ssd", "fast", "plain"}),
    ],
)
async def test_aggregate_specs_count_with_or_without_their_scope(specs, allowed):
    cloud = Answers("home", "ssd", "fast", "plain")
    cloud.aggregate("1", "home", "ssd", metadata={"ssd": "true", "speed": "10"})
    cloud.aggregate("2", "fast", metadata={"ssd": "false", "speed": "5, 40"})
    cloud.aggregate("3", "plain", metadata={"speed": "1"})
    cloud.server("s", "home", specs)
    assert await destinations(cloud) == allowed


async def test_aggregate_specs_that_its_own_host_breaks_are_a_preference():
    cloud = Answers("home", "plain", "ssd")
    cloud.aggregate("1", "ssd", metadata={"ssd": "true"})
    cloud.server("s", "home", {"ssd": "true"})
    assert await destinations(cloud) == {"plain", "ssd"}
    assert moved(await drained(cloud)) == [("s", "home", "ssd")]


@pytest.mark.parametrize(
    ("size", "allowed"),
    [
        ("1GB", {"giant"}),
        ("2048", {"huge", "stated"}),
        ("large", {"giant", "huge", "stated"}),
        ("any", {"giant", "huge", "stated", "plain"}),
        ("small", {"giant", "huge", "stated", "plain"}),
    ],
)
async def test_huge_pages_are_sought_only_where_they_are_known_to_be(size, allowed):
    cloud = Answers("home", "giant", "huge", "stated", "plain")
    cloud.aggregate("1", "stated", metadata={"dunnage:huge_pages": "2MB"})
    cloud.server("on-giant", "giant", {"hw:mem_page_size": "1048576"})
    cloud.server("on-huge", "huge", {"hw:mem_page_size": "2MB"})
    cloud.server("broken", "plain", {"hw:mem_page_size": "2MB"}, status="ERROR")
    cloud.server("s", "home", {"hw:mem_page_size": size})
    assert await destinations(cloud) == allowed


async def test_with_no_host_known_to_have_huge_pages_the_note_says_what_to_do():
    cloud = Answers("home", "plain")
    cloud.server("s", "home", {"hw:mem_page_size": "large"})
    assert "dunnage:huge_pages" in (await drained(cloud)).obstacles["workload", "s"]


@pytest.mark.parametrize(("home", "allowed"), [("a1", {"a2"}), ("b", set()), ("unnamed", {"unnamed2"})])
async def test_a_server_stays_in_a_cell_that_an_aggregate_names(home, allowed):
    cloud = Answers("a1", "a2", "b", "unnamed", "unnamed2")
    cloud.aggregate("1", "a1", "a2", metadata={"dunnage:cell": "a"})
    cloud.aggregate("2", "b", metadata={"dunnage:cell": "b"})
    cloud.server("s", home)
    assert await destinations(cloud) == allowed


async def test_a_server_stays_in_the_zone_that_it_is_in_whatever_it_is_pinned_to():
    cloud = Answers("home", "near")
    cloud.host("first", zone="nova")
    cloud.server("s", "home", pinned_availability_zone="nova")
    cloud.fleet.see(policy(fixViolations=True))
    assert (await destinations(cloud), await why_not(cloud)) == ({"near"}, None)
    assert moved(cloud.fleet.deschedule()) == []
    # Now Nova asks Placement for hosts of the pinned zone's aggregate, and for no others.
    cloud.aggregate("1", "first", metadata={"availability_zone": "nova"})
    assert (await why_not(cloud)).endswith("it is in the zone a, and Nova would move it only to nova")


async def test_a_dedicated_host_is_drained_onto_its_tenants_hosts_then_open_ones_and_no_others():
    cloud = Answers("home", "ours", "open", "theirs")
    cloud.aggregate("1", "home", "ours", metadata={"filter_tenant_id": "p"})
    cloud.aggregate("2", "theirs", metadata={"filter_tenant_id": "q"})
    cloud.allocate("ballast", "rp-ours", VCPU=14)
    cloud.allocate("bait", "rp-open", VCPU=14)
    for name in ("s1", "s2", "s3"):
        cloud.server(name, "home")
    assert [to for *_, to in moved(await drained(cloud))] == ["ours", "open"]
    cloud.fleet.finish_moves()
    assert moved(cloud.fleet.drain()) == []


async def test_consolidation_takes_no_server_off_its_tenants_hosts():
    cloud = Answers("home", "open")
    cloud.aggregate("1", "home", metadata={"filter_tenant_id": "p"})
    cloud.server("s", "home")
    cloud.server("fixed", "open", locked=True)
    await cloud.look()
    cloud.fleet.see(policy(consolidate=True))
    plan = cloud.fleet.deschedule()
    assert (moved(plan), "prefers less than its own" in plan.obstacles["node", "home"]) == ([], True)


async def test_the_first_dedicated_host_is_shut_before_any_server_is_reported_again():
    cloud = Answers("home", "theirs")
    cloud.server("s", "home")
    before = (await cloud.look()).workloads["s"]
    cloud.aggregate("1", "theirs", metadata={"filter_tenant_id": "q"})
    assert await destinations(cloud) == set()
    assert cloud.fleet.state.workloads["s"] == before


@pytest.mark.parametrize(
    ("fields", "booked", "shared", "disk"),
    [
        (VOLUMES, {"VCPU": 2}, False, 0),
        (VOLUMES, {"VCPU": 2, "DISK_GB": 10}, False, 10),
        (VOLUMES, {"VCPU": 2}, True, 0),
        (VOLUMES, {}, False, 0),
        ({}, {"VCPU": 2}, False, 0),
        ({}, {"VCPU": 2}, True, 10),
        ({}, {}, False, 10),
    ],
)
async def test_a_server_that_shows_an_image_is_charged_a_root_disk_only_if_it_has_one(
    fields, booked, shared, disk
):
    cloud = Answers("h")
    if shared:
        pool = {"inventories": {"DISK_GB": inventory(1000)}, "traits": ["MISC_SHARES_VIA_AGGREGATE"]}
        cloud.provider("pool", aggregates=["storage"], **pool)
        cloud.provider("rp-h", aggregates=["storage"])
    cloud.server("s", "h", **fields)
    cloud.allocate("s", "rp-h", **booked)
    assert (await cloud.look()).workloads["s"].requests.get("disk", 0) == disk * GI
