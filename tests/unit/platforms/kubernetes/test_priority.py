"""What preemption and quotas need to know of a cluster."""

import json
from datetime import timedelta

import pytest

from dunnage.cli.config.inputs import read_input
from dunnage.platforms.kubernetes.base.kinds import BUDGETS, TENANT_QUOTAS, WATCHED
from dunnage.platforms.kubernetes.base.settings import ClusterOptions
from dunnage.platforms.kubernetes.client.informer import Listed
from dunnage.platforms.kubernetes.watch.cluster_state import ClusterState
from dunnage.platforms.kubernetes.watch.watcher import _SyncTracker
from dunnage_schemas.codec import convert, encode
from dunnage_schemas.inbound import BudgetRemoval, QuotaRemoval
from dunnage_schemas.model import Budget, Quota
from tests.support.fleets import Fleet
from tests.support.kubernetes.batch import VOLCANO, elastic_quota, pod_group, tenant_quota, volcano_member
from tests.support.kubernetes.objects import budget, node, pod
from tests.support.kubernetes.translation import Translation

NOMINATED = {"status": {"nominatedNodeName": "n1"}}


def translated(item):
    return Translation(item).state.workloads["ns/p"]


def allowing(name, count):
    return budget(name) | {"status": {"disruptionsAllowed": count}}


def test_a_pod_preempts_unless_its_policy_forbids_it():
    assert translated(pod("ns/p")).preempts
    polite = translated(pod("ns/p", preemptionPolicy="Never"))
    assert (polite.preempts, polite.preemptible) == (False, True)


@pytest.mark.parametrize(
    "item",
    [pod("ns/p", annotations={"kubernetes.io/config.mirror": "1"}, on="n1"), pod("ns/p", "many", on="n1")],
)
def test_a_mirror_pod_or_an_unreadable_one_is_never_a_victim(item):
    assert not translated(item).preemptible


def test_only_a_long_grace_period_is_reported_and_a_deadline_is_the_runtime():
    assert translated(pod("ns/p", terminationGracePeriodSeconds=30)).grace_period is None
    slow = translated(pod("ns/p", terminationGracePeriodSeconds=600, activeDeadlineSeconds=3600))
    assert (slow.grace_period, slow.runtime) == (timedelta(minutes=10), timedelta(hours=1))
    endless = translated(pod("ns/p", terminationGracePeriodSeconds=2**62, activeDeadlineSeconds=2**31 - 1))
    assert (endless.blocked, endless.runtime) == (None, None)


@pytest.mark.parametrize(("value", "protected"), [("true", True), ("false", False)])
def test_an_annotation_protects_a_pod(value, protected):
    assert translated(pod("ns/p", annotations={"dunnage/protected": value})).protected is protected


def test_only_another_schedulers_waiting_pod_is_nominated():
    assert translated(pod("ns/p", schedulerName="other") | NOMINATED).nominated == "n1"
    assert translated(pod("ns/p", schedulerName="other", on="n1") | NOMINATED).nominated is None
    assert translated(pod("ns/p") | NOMINATED).nominated is None


def test_a_budget_is_reported_before_the_pods_that_it_covers_and_then_on_its_own():
    cluster = Translation()
    reported, covered, other = cluster.put(
        pod("ns/p", labels={"app": "web"}), pod("ns/q"), allowing("ns/web", 2)
    )
    assert (reported, covered.budgets, other.budgets) == (Budget(name="ns/web", allowed=2), ("ns/web",), ())
    assert cluster.put(allowing("ns/web", 1)) == [Budget(name="ns/web", allowed=1)]
    removal, uncovered = cluster.remove(budget("ns/web"))
    assert (removal, uncovered.budgets) == (BudgetRemoval(name="ns/web"), ())


def test_both_kinds_of_quota_are_reported_with_their_source():
    elastic = elastic_quota("a/q", min={"cpu": "500m"}, max={"cpu": 2, "nvidia.com/gpu": 0})
    shared = tenant_quota("q", "b", "c", guaranteed={"memory": "1Gi"}, weight=2)
    expected = [
        {
            "name": "a/q",
            "projects": ["a"],
            "guaranteed": {"cpu": 0.5},
            "max": {"cpu": 2, "nvidia.com/gpu": 0},
        },
        {"name": "q", "projects": ["b", "c"], "guaranteed": {"memory": "1Gi"}, "weight": 2},
    ]
    sources = {"source": "ElasticQuota/a/q"}, {"source": "TenantQuota/q"}
    quotas = [convert(fields | source, Quota) for fields, source in zip(expected, sources, strict=True)]
    assert Translation().put(elastic, shared) == quotas


def test_a_quota_that_turns_bad_stays_as_it_was_until_it_is_deleted():
    cluster = Translation(tenant_quota("q", "a", max={"cpu": 2}))
    bad = tenant_quota("q", "a", guaranteed={"cpu": 3}, max={"cpu": 2})
    assert cluster.put(bad) == []
    assert cluster.warnings == [
        "the TenantQuota q cannot be translated: more cpu is guaranteed than its max allows"
    ]
    assert cluster.remove(bad) == [QuotaRemoval(name="q")]


def test_a_new_watcher_sweeps_what_was_deleted_meanwhile_but_not_a_quota_that_was_applied():
    def listing(objects):
        tracker = _SyncTracker(ClusterState(ClusterOptions(), print), "cluster")
        decoded = {kind: [kind.decode(encode(item)) for item in items] for kind, items in objects.items()}
        return tracker.events([(kind, Listed(decoded.get(kind, []), "1")) for kind in WATCHED], beat=False)

    quotas = [tenant_quota("kept", "a"), tenant_quota("gone", "b")]
    fleet = Fleet(listing({TENANT_QUOTAS: quotas, BUDGETS: [budget("ns/web")]}))
    fleet.see(Quota(name="applied", projects=("c",)), listing({TENANT_QUOTAS: quotas[:1]}))
    assert (sorted(fleet.state.quotas), list(fleet.state.budgets)) == (["applied", "kept"], [])


def test_a_dump_has_budgets_quotas_nominations_and_members_that_succeeded(tmp_path):
    items = [node("n1"), allowing("web", 1), tenant_quota("q", "a"), pod_group("train", 3, VOLCANO)]
    items += [volcano_member("p", "train") | NOMINATED, volcano_member("done", "train", phase="Succeeded")]
    (dump := tmp_path / "dump.json").write_text(json.dumps({"kind": "List", "items": items}))
    fleet = read_input(dump, None, None, None, None, None).fleet
    assert [each.name for each in (*fleet.budgets, *fleet.quotas)] == ["default/web", "q"]
    [waiting] = fleet.workloads
    assert (waiting.nominated, waiting.gang.min) == ("n1", 2)
