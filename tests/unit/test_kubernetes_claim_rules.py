"""Rules for claims on which Dunnage must agree with kube-scheduler, and that random clusters seldom reach."""

import json

import pytest

from dunnage.cli.config.inputs import read_input
from dunnage.engine.planners.dry_run import plan_fleet
from tests.support.fleets import START
from tests.support.kubernetes.claims import (
    SELECTED_NODE,
    local_disk,
    metered_driver,
    storage_capacity,
    storage_class,
    volume_claim,
)
from tests.support.kubernetes.objects import claimed, csi_node, manifest, node, pod, volume_and_claim

LARGEST = str(2**63 - 1)


@pytest.fixture
def placed(tmp_path):
    """Returns a function that plans a cluster with the one node n1, and gives the pods that are placed."""

    def plan(*objects):
        path = tmp_path / "cluster.json"
        path.write_text(json.dumps({"apiVersion": "v1", "kind": "List", "items": [node("n1"), *objects]}))
        outcome = plan_fleet(read_input(path, None, None, None, None, None).fleet, START)
        return [placement.workload.removeprefix("default/") for placement in outcome.placements]

    return plan


@pytest.mark.parametrize(
    "supply",
    [
        storage_capacity("vast", "fast", LARGEST, {}),
        storage_capacity("vast", "fast", "100Gi", {}, maximumVolumeSize=LARGEST),
        local_disk("vast", "fast", "n1", "2Ei"),
    ],
)
def test_storage_above_the_largest_amount_can_be_claimed(placed, supply):
    claim, user = volume_claim("data", "fast"), pod("a", volumes=claimed("data"))
    assert placed(storage_class("fast"), metered_driver(), supply, claim, user) == ["a"]


@pytest.mark.parametrize(("selected", "pods"), [("n1", ["a"]), ("gone", []), ("", [])])
def test_a_claim_allows_only_its_selected_node(placed, selected, pods):
    claim = volume_claim("data", "fast", annotations={SELECTED_NODE: selected})
    assert placed(storage_class("fast"), claim, pod("a", volumes=claimed("data"))) == pods


@pytest.mark.parametrize(("second", "pods"), [("aws://zone-a/vol-1", ["a"]), ("aws://zone-a/vol-2", [])])
def test_an_ebs_disk_counts_once_with_and_without_its_zone(placed, second, pods):
    volumes = [
        {"name": f"disk-{number}", "awsElasticBlockStore": {"volumeID": identifier}}
        for number, identifier in enumerate(["vol-1", second])
    ]
    assert placed(csi_node("n1", 1, "ebs.csi.aws.com"), pod("a", volumes=volumes)) == pods


def test_a_volume_is_shared_on_a_node_whose_limit_is_taken_by_a_leftover_attachment(placed):
    objects = [csi_node("n1", 1)]
    for name in ("shared", "left"):
        volume, claim = volume_and_claim(name)
        objects += [volume, claim | {"status": {"phase": "Bound"}}]
    attached = {"attacher": "disks.test", "nodeName": "n1", "source": {"persistentVolumeName": "left"}}
    objects += [manifest("VolumeAttachment", "left", spec=attached)]
    users = pod("a", on="n1", volumes=claimed("shared")), pod("b", volumes=claimed("shared"))
    assert placed(*objects, *users) == ["b"]
