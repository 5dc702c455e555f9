"""Tenant filters hold for every request and every move, and never pass a host for lack of data."""

import pytest

from dunnage.platforms.openstack.base.payloads import HypervisorObject
from dunnage.platforms.openstack.cortex.manifests import extension
from dunnage.platforms.openstack.cortex.sources import read_files, read_objects
from dunnage_schemas.codec import convert
from dunnage_schemas.model import Metric
from tests.support.cortex import GENERAL, KVM, Region, binpack, group, host, hosts, manifest, server, step
from tests.support.fleets import moved, policy
from tests.support.live import EXAMPLES
from tests.support.openstack import Answers, inventory

EXCLUSIVE = "CUSTOM_EXTERNAL_CUSTOMER_EXCLUSIVE"
SHIPPED = extension("cortex/files", read_files([EXAMPLES / "cortex"]).manifests)
KEPT = [
    host("object", labels={"allowed_projects": "red"}),
    host("aggregate", labels={"filter_tenant_id": "red"}),
]
BY_TENANT_ID = {"name": "listed-projects", "params": {"label": "filter_tenant_id"}}


def cloud_with_examples(*names, **settings):
    cloud = Answers(*names, **settings)
    cloud.fleet = Region(SHIPPED)
    return cloud, cloud.fleet


@pytest.mark.parametrize("acting", [True, False])
@pytest.mark.parametrize(
    "asked",
    [
        {},
        {"specs": KVM},
        {"specs": {"capabilities:hypervisor_type": "<or> QEMU <or> CH"}},
        {"specs": {"capabilities:hypervisor_type": "s== QEMU"}},
        {"specs": {"capabilities:hypervisor_type": "VMware vCenter Server"}},
        {"pipeline": "spread"},
        {"pipeline": "kvm-report-capacity"},
        {"hints": {"_nova_check_type": "rebuild"}},
        {"hints": {"_nova_check_type": "evacuate"}},
    ],
)
def test_tenant_filters_of_one_manifest_bind_every_request(asked, acting):
    def answer(**more):
        offered = "unknown object aggregate open exclusive"
        return set(region.peek(offered, acting=acting, **asked | more).split())

    region = Region(SHIPPED, KEPT, host("open"), host("exclusive", traits=[EXCLUSIVE]))
    assert answer() == answer(project_id=None) == {"open", "exclusive"}
    assert answer(project_id="red") == {"object", "aggregate", "open", "exclusive"}
    assert answer(hints={"domain_name": "customer-1"}) == {"exclusive"}


def test_observing_keeps_novas_order_and_removes_only_what_fences_shut():
    others = host("down", ready=False), host("tiny", 1), host("unread", fault="its object cannot be read")
    region = Region(SHIPPED, KEPT, *others, hosts("a b"))
    assert region.ask("b object tiny unread down a", vcpus=2, acting=False) == "b tiny down a"
    assert "it did remove 2 fenced nodes" in region.logged("offer.answered")[0].decision.reason
    assert region.held() == {}


@pytest.mark.parametrize("acting", [True, False])
def test_rebuild_stays_on_a_host_that_was_dedicated_later(acting):
    region = Region(SHIPPED, KEPT, server("x", "object", project="blue"))
    assert (
        region.ask("aggregate object", "x", hints={"_nova_check_type": "rebuild"}, acting=acting) == "object"
    )


def test_policys_own_tenant_filters_hold_while_observing_and_only_for_whom_they_apply():
    region = Region(KEPT, policy(pipelines={"some": {"filters": [BY_TENANT_ID]}}))
    assert region.peek("aggregate object", pipeline="some", acting=False) == "object"
    assert region.peek("aggregate object", acting=False) == "aggregate object"
    region.see(policy(fences=[{"name": "excluded-nodes", "params": {"nodes": ["object"]}}]))
    assert region.peek("x aggregate object", acting=False) == "x aggregate"


def test_fences_go_with_their_manifest_and_not_with_one_that_a_file_replaces():
    fenced = read_objects([manifest(filters=[step("filter_aggregate_metadata")])]).manifests
    region = Region(KEPT, extension("cortex/cluster", fenced))
    assert region.peek("aggregate") == ""
    assert region.load(manifest()).peek("aggregate") == "aggregate"


@pytest.mark.parametrize("pipeline", [None, GENERAL, "vmware-hana-bin-packing"])
@pytest.mark.parametrize(
    ("source", "project", "destinations"), [("open", "blue", []), ("aggregate", "red", ["open"])]
)
def test_moves_keep_off_others_hosts_and_may_leave_their_own(pipeline, source, project, destinations):
    kept = host("aggregate", labels={"filter_tenant_id": "red"}), host("b", labels={"allowed_projects": "x"})
    region = Region(SHIPPED, *kept, host("open"))
    region.see(server("x", source, migratable=True, project=project, pipeline=pipeline))
    region.see(Metric(name="cpu_steal_pct", workload="x", value=30))
    assert [to for _, _, to in moved(region.deschedule())] == destinations


def test_request_without_a_domain_takes_the_servers_own_or_says_so():
    known = server("x", "a", labels={"domain_name": "customer-1"})
    region = Region(SHIPPED, hosts("a b"), host("c", traits=[EXCLUSIVE]), known)
    assert region.ask("b c", "x", hints={"_nova_check_type": "live_migrate"}) == "c"
    assert region.ask("b") == "b"
    assert "the request has no hint domain_name" in region.state.explanations["new"].reason


@pytest.mark.parametrize(("failing", "moves"), [(None, [("s", "a", "b")]), ("/projects", [])])
async def test_server_whose_domain_cannot_be_read_is_not_moved(failing, moves):
    cloud, region = cloud_with_examples("a", "b")
    cloud.server("s", "a")
    cloud.failing = failing
    await cloud.look()
    region.see(Metric(name="cpu_steal_pct", workload="s", value=30))
    assert moved(region.deschedule()) == moves


@pytest.mark.parametrize("acting", [True, False])
async def test_host_without_its_hypervisor_object_is_left_out_unless_it_is_vmwares(acting):
    cloud, region = cloud_with_examples("a", "b", with_objects=True)
    cloud.host("esx", hypervisor_type="VMware vCenter Server")
    cloud.objects["a"] = HypervisorObject()
    await cloud.look()
    assert region.peek("a b esx", acting=acting) == "a esx"
    cloud.objects = {"b": convert({"spec": {"allowedProjects": ["blue"]}}, HypervisorObject)}
    await cloud.look()
    assert region.peek("a b esx", acting=acting) == "b esx"


@pytest.mark.parametrize("acting", [True, False])
async def test_bare_metal_is_judged_by_its_aggregates_and_its_room_is_left_to_placement(acting):
    cloud, region = cloud_with_examples("kvm", with_objects=True)
    specs = {"resources:CUSTOM_GOLD": "1", "resources:VCPU": "0", "trait:CUSTOM_RAID": "required"}
    for service in ("open", "kept"):
        for number in (1, 2):
            machine = f"{service}-{number}"
            cloud.host(machine, hypervisor_type="ironic", service={"host": service})
            cloud.provider(f"rp-{machine}", inventories={"CUSTOM_GOLD": inventory(1)})
            cloud.services[service] = cloud.services.pop(machine) | {"host": service}
    cloud.aggregate("reds", "kept", metadata={"filter_tenant_id": "red"})
    cloud.server("s", "open", specs)
    state = await cloud.look()
    assert region.ask("kept open", specs=specs, acting=acting) == "open"
    assert region.ask("kept open", specs=specs, acting=acting, project_id="red") == "kept open"
    assert region.ask("kept open", specs=specs, acting=acting, hints={"domain_name": "customer-1"}) == ""
    assert (region.held(), state.workloads["s"].pinned) == ({}, "it is on bare metal")

    region.see(policy(watermark=0.5, consolidate=True, fixViolations=True, packLeft={}))
    region.cycle()
    await cloud.look()
    assert (cloud.events, state.moves, state.notes, state.nodes["open"].marks) == ([], {}, {}, {})


@pytest.mark.parametrize(
    ("spec", "meant"),
    [
        ({"filters": [step("filter_alowed_projects")]}, {"filter_allowed_projects"}),
        ({"filters": [step("filter_external_customer")]}, {"filter_external_customer"}),
        ({"filters": "filter_aggregate_metadata"}, {"filter_aggregate_metadata"}),
        ({"filters": [step("filter_corect_az"), step("filter_exclude_hosts")]}, set()),
    ],
)
def test_faulty_manifest_still_tells_which_tenant_filters_it_meant(spec, meant):
    assert read_objects([manifest(**spec)]).fences == {GENERAL: meant}


@pytest.mark.parametrize(
    ("kind", "multiplier", "order"), [("soft-anti-affinity", 1, "b a"), ("soft-affinity", -1, "a b")]
)
def test_manifest_without_the_soft_group_weigher_does_not_invert_a_soft_group(kind, multiplier, order):
    region = Region(hosts("a b"), server("x", "a", gb=48)).using(weighers=[binpack(multiplier)])
    assert region.peek("a b") == order[::-1]
    assert region.peek("a b", instance_group=group(kind, "x")) == order
