"""Each of Cortex's steps, under its name."""

from math import tanh

import pytest

from dunnage_schemas.model import Metric
from tests.support.cortex import Region, group, host, hosts, manifest, server, step, wrapped
from tests.support.fleets import moved, policy

LIVE = {"_nova_check_type": "live_migrate", "source_host": "a"}


def filtering(name, *events, **params):
    return Region(*events).using(filters=[step(name, **params)])


def scores(region, offered, **asked):
    """Each host's total, where it is the only one that is offered."""
    totals = {}
    for name in offered.split():
        region.ask(name, options={"skip_inflight": True}, **asked)
        totals[name] = region.logged("offer.answered")[-1].decision.winner.score
    return pytest.approx(totals, abs=1e-6)


def test_status_conditions_drops_hosts_that_are_down_or_disabled():
    region = filtering(
        "filter_status_conditions", host("a", ready=False), host("b", cordoned=True), host("c")
    )
    assert region.peek("a b c") == "c"


@pytest.mark.parametrize("label", ["zone", "topology.kubernetes.io/zone"])
def test_correct_az_keeps_the_zone_that_is_asked_for(label):
    zoned = host("a", labels={label: "east"}), host("b", labels={label: "west"}), host("c")
    region = filtering("filter_correct_az", *zoned)
    assert region.peek("a b c", availability_zone="west") == "b"
    assert region.peek("a b c", availability_zone="north") == ""
    assert region.peek("a b c") == "a b c"


def test_host_instructions_ignore_and_force_hosts():
    region = filtering("filter_host_instructions", hosts("a b c"))
    assert region.peek("a b c", ignore_hosts=["a"]) == "b c"
    assert region.peek("a b c", ignore_hosts=["a"], force_hosts=["a", "c"]) == "c"


def test_exclude_hosts_drops_those_named_whether_known_or_not():
    assert filtering("filter_exclude_hosts", hosts("a b"), excludedHosts=["a", "x"]).peek("a b x y") == "b y"


@pytest.mark.parametrize(
    ("image", "left"),
    [
        ({"img_hv_type": "vmware"}, "esx"),
        ({"hypervisor_type": "BareMetal"}, "esx"),
        ({"img_hv_type": "kvm"}, "kvm esx"),
        ({"img_hv_type": None}, "kvm esx"),
    ],
)
def test_image_properties_keep_foreign_images_off_kvm(image, left):
    kinds = {"kvm": "qemu", "esx": "vmware vcenter server"}
    region = filtering(
        "filter_image_properties", [host(n, labels={"hypervisor_type": k}) for n, k in kinds.items()]
    )
    assert region.peek("kvm esx", image=image) == left


@pytest.mark.parametrize(
    ("specs", "left"),
    [
        ({"capabilities:hypervisor_type": "QEMU"}, "a b"),
        ({"capabilities:hypervisor_type": "CH"}, "c"),
        ({"capabilities:hypervisor_type": "QEMU", "capabilities:cpu_arch": "aarch64"}, "b"),
        ({"capabilities:cpu_arch": "<or> aarch64 <or> riscv64"}, "b"),
        ({"capabilities:cpu_arch": "s!= x86_64"}, "a b c"),
    ],
)
def test_capabilities_match_the_hypervisor_and_architecture(specs, left):
    kinds = {"a": ("qemu", "x86_64"), "b": ("qemu", "aarch64"), "c": ("ch", "x86_64")}
    known = [host(n, labels={"hypervisor_type": k, "cpu_arch": arch}) for n, (k, arch) in kinds.items()]
    assert filtering("filter_capabilities", known).peek("a b c", specs=specs) == left


def test_requested_traits_are_required_or_forbidden():
    known = host("a", traits=["X"]), host("b", traits=["X", "Y"]), host("c")
    specs = {"trait:X": "required", "trait:Y": "forbidden", "trait:Z": "preferred"}
    assert filtering("filter_has_requested_traits", *known).peek("a b c", specs=specs) == "a"


def test_accelerators_need_their_trait():
    region = filtering("filter_has_accelerators", host("a"), host("b", traits=["COMPUTE_ACCELERATORS"]))
    assert (region.peek("a b", specs={"accel:device_profile": "fpga"}), region.peek("a b")) == ("b", "a b")


def test_enough_capacity_counts_use_and_ratios_to_the_last_unit():
    known = (
        host("cpu", 4),
        host("ratio", 4, overcommit={"cpu": 2}),
        host("memory", 64, 8),
        host("exact", 5, 9),
    )
    region = filtering(
        "filter_has_enough_capacity", *known, [server(f"on-{one.name}", one.name) for one in known]
    )
    assert region.peek("cpu ratio memory exact", vcpus=4, gb=8) == "ratio exact"


def test_enough_capacity_can_ignore_allocations_and_then_holds_nothing():
    known = host("full"), host("small", 2), server("big", "full", 16)
    region = filtering("filter_has_enough_capacity", *known, ignoreAllocations=True)
    assert (region.ask("full small", vcpus=4), region.held()) == ("full", {})


def test_affinity_keeps_to_the_hosts_of_the_group_once_it_has_some():
    region = filtering("filter_instance_group_affinity", hosts("a b c"))
    assert region.peek("a b c", instance_group=group("affinity", "x", hosts=["b"])) == "b"
    assert region.peek("a b c", instance_group=group("affinity")) == "a b c"


@pytest.mark.parametrize(("most", "left"), [(1, "c"), (2, "b c"), ("2", "b c"), (3, "a b c")])
@pytest.mark.parametrize("reported", [None, {"name": "another-name", "policy": "anti-affinity"}])
def test_anti_affinity_counts_members_up_to_max_server_per_host(most, left, reported):
    members = [server(name, on, group=reported) for name, on in ("xa", "ya", "zb")]
    region = filtering("filter_instance_group_anti_affinity", hosts("a b c"), members, server("other", "c"))
    assert (
        region.peek("a b c", instance_group=group("anti-affinity", *"xyz", max_server_per_host=most)) == left
    )


def test_anti_affinity_believes_nova_about_members_that_we_have_not_seen():
    region = filtering("filter_instance_group_anti_affinity", hosts("a b"))
    assert region.peek("a b", instance_group=group("anti-affinity", "x", hosts=["a"])) == "b"


def test_anti_affinity_lets_a_member_be_resized_where_it_is():
    region = filtering(
        "filter_instance_group_anti_affinity", hosts("a b"), server("x", "a"), server("y", "b")
    )
    members = group("anti-affinity", "x", "y", hosts=["a", "b"])
    assert region.peek("a b", "x", 2, instance_group=members, hints={"_nova_check_type": "resize"}) == "a"


@pytest.mark.parametrize(
    ("name", "label"),
    [("filter_allowed_projects", "allowed_projects"), ("filter_aggregate_metadata", "filter_tenant_id")],
)
def test_tenant_filters_keep_a_host_for_the_projects_that_it_lists(name, label):
    region = filtering(
        name, host("a", labels={label: "red, blue"}), host("b", labels={label: "bluer"}), host("c")
    )
    assert (region.peek("a b c"), region.peek("a b c", project_id="green")) == ("a c", "c")
    region.ask("a b c")
    assert [(one.filter, one.removed) for one in region.state.explanations["new"].filters] == [(name, 1)]


@pytest.mark.parametrize(
    ("domain", "left"), [("ext-acme", "b"), ("ext-ours", "a b"), ("internal", "a b"), (None, "a b")]
)
def test_external_customers_get_only_their_hosts(domain, left):
    known = host("a"), host("b", traits=["CUSTOM_EXTERNAL_CUSTOMER_EXCLUSIVE"])
    params = {"domainNamePrefixes": ["ext-"], "ignoredDomainNames": ["ext-ours"]}
    region = filtering("filter_external_customer", *known, **params)
    assert region.peek("a b", hints={"domain_name": domain}) == left


@pytest.mark.parametrize("lacking", ["cpu_arch", "cpu_modes", "features", "emulated_devices"])
def test_live_migration_needs_all_that_the_source_has(lacking):
    labels = {"cpu_arch": "x86_64", "cpu_modes": "m1,m2", "features": "f1,f2", "emulated_devices": "d1,d2"}
    richer = labels | {"features": "f0,f1,f2"}
    known = (
        host("a", labels=labels),
        host("b", labels=labels | {lacking: "m1,f1,d1"}),
        host("c", labels=richer),
    )
    region = filtering("filter_live_migratable", *known)
    assert (region.peek("b c", hints=LIVE), region.peek("b c")) == ("c", "b c")


def test_live_migration_from_a_host_that_is_not_known_is_refused():
    assert filtering("filter_live_migratable", hosts("b c")).peek("b c", hints=LIVE) == ""


@pytest.mark.parametrize(
    ("destination", "left"),
    [
        ({"host": "b"}, "b"),
        ({"aggregates": ["one,two"]}, "a b"),
        ({"aggregates": ["one,two", "two"]}, "b"),
        ({"aggregates": ["one"], "host": "c"}, ""),
        ({"forbidden_aggregates": ["two"]}, "a c"),
        ({"host": None, "aggregates": None}, "a b c"),
    ],
)
def test_requested_destination_names_a_host_and_aggregates(destination, left):
    known = host("a", labels={"aggregate/one": "x"}), host("b", labels={"aggregate/two": "y"}), host("c")
    asked = wrapped("Destination", **destination)
    assert (
        filtering("filter_requested_destination", *known).peek("a b c", requested_destination=asked) == left
    )


@pytest.mark.parametrize("name", ["kvm_binpack", "vmware_binpack"])
@pytest.mark.parametrize(("multiplier", "order"), [(1, "a b"), (-2, "b a")])
def test_binpack_is_the_weighted_mean_of_use_after_placing(name, multiplier, order):
    region = Region(host("a", 8, 16), host("b", 8, 16, overcommit={"cpu": 2}), server("x", "a", 3, 7))
    region.using(weighers=[step(name, multiplier, resourceWeights={"cpu": 1, "memory": 3})])
    uses = {"a": (4 / 8 + 3 * 8 / 16) / 4, "b": (1 / 16 + 3 / 16) / 4}
    assert {one: multiplier * tanh(use) for one, use in uses.items()} == scores(region, "a b")
    assert region.peek("b a") == order


def test_smaller_hosts_are_scaled_among_those_that_passed_the_filters():
    region = Region(host("a", gb=32), host("b", gb=48), host("c", gb=96), host("off", gb=999, ready=False))
    region.using(weighers=[step("kvm_prefer_smaller_hosts", resourceWeights={"memory": 1, "cpu": 5})])
    assert region.ask("c off b a") == "a b c"
    decision = region.state.explanations["new"]
    assert (decision.winner.score, decision.runner_up.score) == pytest.approx((tanh(1), tanh(0.75)), abs=1e-6)


@pytest.mark.parametrize(("kind", "sign"), [("soft-affinity", 1), ("soft-anti-affinity", -1)])
def test_soft_affinity_counts_members_and_is_left_to_novas_order_without_weighers(kind, sign):
    region = Region(hosts("a b c"), server("x", "a"), server("y", "a"), server("z", "b"))
    asked = {"instance_group": group(kind, *"xyz")}
    region.using(weighers=[step("kvm_instance_group_soft_affinity")])
    assert {"a": tanh(2 * sign), "b": tanh(sign), "c": 0} == scores(region, "a b c", **asked)
    assert region.using().peek("b c a", **asked) == "b c a"


@pytest.mark.parametrize("term", ["short", "long"])
def test_contention_is_scaled_between_its_bounds_and_clamped(term):
    measured = {"a": (4, 50), "b": (1, 6)}
    region = Region(hosts("a b c"), Metric(name="cpu_contention_other_avg", node="c", value=9))
    for name, values in measured.items():
        for what, value in zip(("avg", "max"), values, strict=True):
            region.see(Metric(name=f"cpu_contention_{term}_{what}", node=name, value=value))
    bounds = {"avgCPUContentionLowerBound": 2, "avgCPUContentionUpperBound": 10}
    bounds |= {"maxCPUContentionUpperBound": 12, "maxCPUContentionActivationUpperBound": -0.2}
    name = f"vmware_avoid_{term}_term_contended_hosts"
    region.using(weighers=[step(name, avgCPUContentionActivationUpperBound=-0.8, **bounds)])
    assert {"a": tanh(-0.2 - 0.2), "b": tanh(-0.1), "c": 0} == scores(region, "a b c")


def test_noisy_project_is_kept_from_the_hosts_that_it_already_loads():
    uses = [("a", "blue", 60), ("b", "red", 100)]
    metrics = [Metric(name="project_cpu_usage_avg", node=n, project=p, value=v) for n, p, v in uses]
    bounds = {
        "avgCPUUsageLowerBound": 20,
        "avgCPUUsageUpperBound": 100,
        "avgCPUUsageActivationUpperBound": -1,
    }
    region = Region(hosts("a b"), metrics).using(
        weighers=[step("vmware_anti_affinity_noisy_projects", **bounds)]
    )
    assert {"a": tanh(-0.5), "b": 0} == scores(region, "a b")


@pytest.mark.parametrize(("limit", "moves"), [(20, [("x", "a", "b")]), (30, []), (0, [])])
def test_steal_detector_moves_a_server_above_its_limit(limit, moves):
    region = Region(hosts("a b"), server("x", "a", migratable=True))
    region.load(manifest(detectors=[step("avoid_high_steal_pct", maxStealPctOverObservedTimeSpan=limit)]))
    region.see(Metric(name="cpu_steal_pct", workload="x", value=30))
    assert moved(region.deschedule()) == moves


def test_moves_keep_to_the_tenant_filters_of_the_servers_pipeline():
    kept = host("b", labels={"allowed_projects": "red"})
    region = Region(host("a"), kept, host("c", 64), policy(steal={"above": 20}))
    region.load(manifest("own", filters=[step("filter_allowed_projects")]))
    region.see(server("x", "a", migratable=True, project="blue", pipeline="own"))
    region.see(Metric(name="cpu_steal_pct", workload="x", value=30))
    assert moved(region.deschedule()) == [("x", "a", "c")]
