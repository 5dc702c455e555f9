"""What kubectl prints, as a fleet. tests/kubernetes has the same from a real API server."""

import json

import pytest
import yaml
from msgspec.structs import replace

from dunnage.cli.config.inputs import read_input
from dunnage.engine.planners.dry_run import plan_fleet
from dunnage.files.errors import BadFile
from dunnage_schemas.policy import Policy
from tests.support.fleets import GI, START
from tests.support.kubernetes.claims import (
    claim_spec,
    claim_template,
    device_class,
    device_request,
    local_disk,
    metered_driver,
    resource_claim,
    resource_slice,
    storage_class,
    using,
    volume_claim,
)
from tests.support.kubernetes.objects import (
    claimed,
    container,
    csi_node,
    manifest,
    node,
    pod,
    volume_and_claim,
)

SAFE = "cluster-autoscaler.kubernetes.io/safe-to-evict"


@pytest.fixture
def read(tmp_path):
    def fleet(*objects, text=None):
        path = tmp_path / "cluster.yaml"
        path.write_text(text or json.dumps({"apiVersion": "v1", "kind": "List", "items": objects}))
        return read_input(path, None, None, None, None, None).fleet

    return fleet


def owned(item, kind="ReplicaSet"):
    item["metadata"]["ownerReferences"] = [{"kind": kind, "name": "web", "uid": "u1", "controller": True}]
    return item


def cpu(name, amount, **more):
    return container(name, {"cpu": amount}, **more)


def resizing(has, *conditions):
    status = {"name": "main", "resources": {"requests": {"cpu": has}}}
    return {"status": {"containerStatuses": [status], "conditions": conditions}}


SIDECAR = {"restartPolicy": "Always"}


@pytest.mark.parametrize(
    ("given", "millicores"),
    [
        (pod("p", containers=[cpu("a", "100m"), cpu("b", 0.25)]), 350),
        (pod("p", 1, initContainers=[cpu("a", 3), cpu("b", 2)]), 3000),
        (pod("p", 1, initContainers=[cpu("a", 3), cpu("b", 1, **SIDECAR)]), 3000),
        (pod("p", 1, initContainers=[cpu("b", 1, **SIDECAR), cpu("a", 3)]), 4000),
        (pod("p", 3, initContainers=[cpu("b", 1, **SIDECAR), cpu("a", 1)]), 4000),
        (pod("p", 1, overhead={"cpu": "250m"}, resources={"requests": {"cpu": 2}}), 2250),
        (pod("p", containers=[{"name": "main", "resources": {"limits": {"cpu": 2}}}]), 2000),
        (pod("p", 1) | resizing(2), 2000),
        (pod("p", 3) | resizing(2), 3000),
        (pod("p", 99) | resizing(2, {"type": "PodResizePending", "reason": "Infeasible"}), 2000),
    ],
)
def test_a_pods_requests(read, given, millicores):
    assert read(given).workloads[0].requests == {"cpu": millicores, "pods": 1000}


def test_pod_level_requests_replace_only_the_resources_that_they_name(read):
    [workload] = read(pod("p", 1, "1Gi", resources={"requests": {"memory": "2Gi"}})).workloads
    assert workload.requests == {"cpu": 1000, "memory": 2 * GI, "pods": 1000}


@pytest.mark.parametrize(
    ("options", "pin"),
    [
        ({}, None),
        ({"volumes": [{"name": "v", "emptyDir": {"medium": "Memory"}}]}, None),
        ({"volumes": [{"name": "v", "emptyDir": None}]}, "local storage"),
        ({"volumes": [{"name": "v", "hostPath": {"path": "/"}}]}, "local storage"),
        (
            {"volumes": [{"name": "v", "emptyDir": {}}], "annotations": {f"{SAFE}-local-volumes": "u, v"}},
            None,
        ),
        ({"priority": 2_000_000_000}, "system-critical"),
        ({"priority": 2_000_000_000, "annotations": {SAFE: "true"}}, None),
        ({"annotations": {SAFE: "on-completion"}}, "safe-to-evict"),
        ({"annotations": {"karpenter.sh/do-not-disrupt": "true", SAFE: "true"}}, "do-not-disrupt"),
        ({"annotations": {"descheduler.alpha.kubernetes.io/prefer-no-eviction": ""}}, "prefer-no-eviction"),
    ],
)
def test_what_keeps_a_pod_from_being_evicted(read, options, pin):
    [workload] = read(owned(pod("p", on="n1", **options))).workloads
    assert (workload.migratable, pin is None or pin in workload.pinned) == (pin is None, True)


def test_no_annotation_makes_a_pod_without_a_controller_movable(read):
    assert not read(pod("p", on="n1", annotations={SAFE: "true"})).workloads[0].migratable


WEB = {"matchLabels": {"app": "web"}}


@pytest.mark.parametrize(
    ("selector", "healthy", "needed", "movable"),
    [
        (WEB, 2, 2, False),
        (WEB, 1, 2, False),
        # The API server leaves a budget so after an eviction, until its controller has counted again.
        (WEB, 2, 1, True),
        ({}, 2, 2, False),
        (None, 2, 2, True),
        ({"matchLabels": {"app": "web", "tier": "front"}}, 2, 2, False),
        ({"matchLabels": {"app": "web", "other": ""}}, 2, 2, True),
        ({"matchExpressions": [{"key": "tier", "operator": "Exists"}]}, 2, 2, False),
        (WEB | {"matchExpressions": [{"key": "tier", "operator": "DoesNotExist"}]}, 2, 2, True),
    ],
)
def test_a_budget_pins_its_pods_only_if_it_needs_them_all(read, selector, healthy, needed, movable):
    status = {"disruptionsAllowed": 0, "expectedPods": 2, "currentHealthy": healthy, "desiredHealthy": needed}
    budget = manifest("PodDisruptionBudget", "b", spec={"selector": selector}, status=status)
    pods = [owned(pod(name, on="n1", labels={"app": "web", "tier": "front"})) for name in ("p", "other/p")]
    assert [one.migratable for one in read(budget, *pods).workloads] == [movable, True]


@pytest.mark.parametrize(
    ("resource", "moves"), [("nvidia.com/gpu", 0), ("hugepages-1Gi", 0), ("ephemeral-storage", 1)]
)
def test_no_pod_is_evicted_for_a_resource_that_is_there_to_be_used_up(read, resource, moves):
    machines = [node(name, resources={resource: 8}) for name in ("n1", "n2")]
    fleet = read(*machines, *(owned(pod(name, on="n1", requests={resource: 4})) for name in "ab"))
    assert len(plan_fleet(replace(fleet, policy=Policy(watermark=0.9)), START).moves) == moves


def test_a_volume_is_attached_up_to_its_drivers_limit(read):
    objects = [node("n1"), csi_node("n1", 1)]
    for name in "ab":
        volume, claim = volume_and_claim(name)
        objects += [volume, claim | {"status": {"phase": "Bound"}}, pod(name, volumes=claimed(name))]
    outcome = plan_fleet(read(*objects), START)
    assert [one.workload for one in outcome.placements] == ["default/a"]
    assert "short of volumes/disks.test" in outcome.unschedulable[0].reason


def test_typed_lists_and_several_documents_are_read_and_other_kinds_are_skipped(read, capsys):
    pods = {
        "apiVersion": "v1",
        "kind": "PodList",
        "items": [{"metadata": {"name": "p", "namespace": "shop"}}],
    }
    lookalike = node("of-another-api") | {"apiVersion": "longhorn.io/v1beta2"}
    fleet = read(text=yaml.safe_dump_all([node("n1"), pods, manifest("Secret", "web"), lookalike]))
    assert [one.name for one in (*fleet.nodes, *fleet.workloads)] == ["n1", "shop/p"]
    assert "skipped: 'Node of longhorn.io/v1beta2', 'Secret'" in capsys.readouterr().err


@pytest.mark.parametrize(
    "spoiled",
    [
        {"containers": "none"},
        {"containers": [cpu("main", "lots")]},
        {"containers": [cpu("main", -1)]},
        {"tolerations": [{"key": "k", "effect": "Sometimes"}]},
        {"volumes": "data"},
        {
            "topologySpreadConstraints": [
                {"maxSkew": 0, "topologyKey": "z", "whenUnsatisfiable": "DoNotSchedule"}
            ]
        },
    ],
)
def test_a_pod_that_cannot_be_translated_is_reported_and_its_node_takes_nothing(read, capsys, spoiled):
    fleet = read(node("n1"), node("n2"), pod("bad", on="n1", **spoiled), pod("a", 3), pod("b", 3))
    outcome = plan_fleet(fleet, START)
    assert "default/bad cannot be translated" in capsys.readouterr().err
    assert [(one.workload, one.node) for one in outcome.placements] == [("default/a", "n2")]


@pytest.mark.parametrize(
    ("objects", "cause"),
    [
        ([node("n1"), node("n1")], "already a Node named n1"),
        ([{"kind": "Pod", "metadata": {}}], "no usable name"),
        ([node("n1"), {"name": "n2"}], "it has no kind"),
        ([{"kind": "NodeList", "items": 3}], "expected a list"),
    ],
)
def test_a_bad_dump_is_refused_with_its_cause(read, objects, cause):
    with pytest.raises(BadFile, match=cause):
        read(*objects)


@pytest.mark.parametrize(
    "closure",
    [
        {"taints": [{"key": "dunnage/closed", "effect": "NoSchedule"}]},
        {"unschedulable": True, "annotations": {"dunnage/cordoned": "true"}},
    ],
)
def test_a_node_that_dunnage_has_closed_takes_no_pod_in_a_plan(read, closure):
    fleet = read(node("closed", **closure), node("open"), pod("a", on="closed"), pod("b"))
    assert [(found.cordoned, found.taints) for found in fleet.nodes] == [(True, ()), (False, ())]
    assert [placed.node for placed in plan_fleet(fleet, START).placements] == ["open"]


@pytest.mark.parametrize(
    ("spec", "missing"),
    [
        ({"volumes": claimed("data")}, "no persistentvolumeclaims,persistentvolumes,csinodes,storageclasses"),
        ({"resourceClaims": using("gpu")}, "no resourceclaims,deviceclasses,resourceslices"),
    ],
)
def test_the_kinds_that_claims_need_and_a_dump_lacks_are_named(read, capsys, spec, missing):
    [workload] = read(node("n1"), pod("p", **spec)).workloads
    assert missing in capsys.readouterr().err.replace("\n", " ")
    assert "claim" in workload.blocked


def placed(fleet):
    return {each.workload.removeprefix("default/"): each.node for each in plan_fleet(fleet, START).placements}


def test_each_pod_gets_a_claim_of_its_own_from_a_template(read, capsys):
    devices = device_class("any"), resource_slice("n1", 2), claim_template("gpu", device_request("any"))
    pods = [pod(name, resourceClaims=using(templates=["gpu"])) for name in "abc"]
    assert placed(read(node("n1"), *devices, *pods)) == {"a": "n1", "b": "n1"}
    assert "no bearing" not in capsys.readouterr().err


def test_an_ephemeral_volume_gets_its_claim(read):
    scratch = {"name": "scratch", "ephemeral": {"volumeClaimTemplate": {"spec": claim_spec("fast")}}}
    storage = storage_class("fast", within={"kubernetes.io/hostname": ["n2"]})
    assert placed(read(node("n1"), node("n2"), storage, pod("a", volumes=[scratch]))) == {"a": "n2"}


def from_a_cluster(item):
    item["metadata"]["resourceVersion"] = "1"
    return item


def disk(size="100Gi", **spec):
    return local_disk("pv", "manual", "n2", size, **spec)


FOR_DATA = {"namespace": "default", "name": "data"}


@pytest.mark.parametrize(
    ("volume", "claim", "binds"),
    [
        (disk(), volume_claim("data", "manual"), True),
        (disk(), volume_claim("data", "manual", volumeName="pv"), True),
        (disk(claimRef=FOR_DATA), volume_claim("data", "other"), True),
        (disk(claimRef=FOR_DATA), volume_claim("data", "other", volumeName="pv"), True),
        (disk(storageClassName=""), volume_claim("data", None), True),
        (disk(), volume_claim("data", "other"), False),
        (disk("1Mi"), volume_claim("data", "manual", volumeName="pv"), False),
        (disk("lots"), volume_claim("data", "manual"), False),
        (disk(), volume_claim("data", "manual", mode="ReadWriteMany"), False),
        (disk(), volume_claim("data", "manual", selector={"matchLabels": {"tier": "hot"}}), False),
        (disk(claimRef=FOR_DATA | {"name": "other"}), volume_claim("data", "manual", volumeName="pv"), False),
        (from_a_cluster(disk()), from_a_cluster(volume_claim("data", "manual", volumeName="pv")), False),
    ],
)
def test_a_claim_is_bound_if_the_clusters_binder_would_bind_it(read, volume, claim, binds):
    fleet = read(node("n1"), node("n2"), volume, claim, pod("a", volumes=claimed("data")))
    assert placed(fleet) == ({"a": "n2"} if binds else {})


def test_a_volume_is_bound_once_and_first_to_the_claim_that_names_it(read):
    claims = volume_claim("a", "manual"), volume_claim("b", "manual", volumeName="pv")
    pods = [pod(name, volumes=claimed(name)) for name in "ab"]
    assert placed(read(node("n2"), disk(), *claims, *pods)) == {"b": "n2"}


def test_a_claim_that_waits_for_its_pod_gets_a_volume_where_that_fits(read):
    storage = storage_class("manual"), disk("2Gi"), local_disk("large", "manual", "n1")
    user = volume_claim("data", "manual"), pod("a", 3, volumes=claimed("data"))
    assert placed(read(node("n1"), node("n2", 2), *storage, *user)) == {"a": "n1"}


MOUNTING, USING = pod("p", volumes=claimed("data")), pod("p", resourceClaims=using("gpu"))
UNBOUND, ASKING = volume_claim("data", "fast"), resource_claim("gpu", device_request("any"))


@pytest.mark.parametrize(
    ("objects", "missing"),
    [
        ([MOUNTING, UNBOUND, storage_class("fast")], None),
        ([MOUNTING, UNBOUND], "storageclasses"),
        ([MOUNTING, UNBOUND, storage_class("fast"), metered_driver()], "csistoragecapacities"),
        ([MOUNTING, volume_and_claim("data")[1]], "persistentvolumes"),
        ([MOUNTING, *volume_and_claim("data")], "csinodes"),
        ([MOUNTING, *volume_and_claim("data"), csi_node("n1", 1)], None),
        ([USING, ASKING], "deviceclasses,resourceslices"),
        ([USING, ASKING, device_class("any")], None),
        ([pod("p", resourceClaims=using(templates=["gpu"]))], "resourceclaimtemplates"),
    ],
)
def test_a_missing_kind_is_named_only_if_the_other_objects_imply_it(read, capsys, objects, missing):
    read(node("n1"), *objects)
    warnings = capsys.readouterr().err.replace("\n", " ")
    assert f"has no {missing};" in warnings if missing else not warnings
