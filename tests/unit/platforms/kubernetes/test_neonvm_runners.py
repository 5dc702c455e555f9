"""What a NeonVM runner is charged, and where and how its VM moves."""

import json

import pytest

from dunnage.engine.rules import Refused
from dunnage.platforms.kubernetes.base.kinds import WATCHED
from dunnage.platforms.kubernetes.base.settings import ClusterOptions, KubernetesSettings
from dunnage.platforms.kubernetes.watch.cluster_state import ClusterState
from dunnage_schemas.codec import convert
from dunnage_schemas.inbound import DrainRequest
from dunnage_schemas.proposals import PlanMove
from tests.support.fleets import Fleet, moved, policy
from tests.support.kubernetes.objects import ZONE, manifest, node, pod, virtual_machine

KINDS = {kind.name: kind for kind in WATCHED}
GIB = 2**30
LABELS = {f"autoscaling.neon.tech/{name}": "true" for name in ("enabled", "auto-migration-enabled")}


def owner(kind, controller):
    return {"apiVersion": "vm.neon.tech/v1", "kind": kind, "name": "db", "controller": controller}


def runner(name="db-1", slots=1, *, on="n1", asks=None, approved=None, own=0, target=False, ratio=1, **spec):
    """Its sizes are in Gi, each with one CPU. `own` is the CPU that the pod itself requests."""
    annotations = {
        "vm.neon.tech/resources": virtual_machine("db", 1, slots)["spec"]["guest"],
        "vm.neon.tech/overcommit": {"cpu": ratio, "memory": ratio},
        "autoscaling.neon.tech/scaling-unit": {"vCPUs": 1, "mem": "1Gi"},
    }
    for key, size in (("requested", asks), ("approved", approved)):
        if size:
            annotations[f"internal.autoscaling.neon.tech/resources-{key}"] = {"vCPUs": 1, "mem": f"{size}Gi"}
    annotations = {key: json.dumps(value) for key, value in annotations.items()}
    made = pod(f"ns/{name}", own, on=on, labels=LABELS | {"app": "db"}, annotations=annotations, **spec)
    owners = [owner("VirtualMachine", not target), *[owner("VirtualMachineMigration", True)] * target]
    made["metadata"]["ownerReferences"] = owners
    return made


def migration(phase, move):
    annotations = {"dunnage/move": move.id}
    return manifest(
        "VirtualMachineMigration", "ns/schedplugin-db-1", None, annotations, status={"phase": phase}
    )


class Cluster(Fleet):
    def __init__(self, *items):
        super().__init__(policy())
        self.cluster_state = ClusterState(
            ClusterOptions(KubernetesSettings(ignored_namespaces=("spare",))), pytest.fail
        )
        self.put(*items)

    def put(self, *items):
        for item in items:
            decoded = KINDS[item["kind"]].decode(json.dumps(item).encode())
            self.cluster_state.store.put(KINDS[item["kind"]], decoded.key, decoded)
        self.see(self.cluster_state.events())

    def remove(self, name):
        self.cluster_state.store.put(KINDS["Pod"], f"ns/{name}", None)
        self.put()

    @property
    def move(self):
        [move] = self.state.moves.values()
        return move


@pytest.mark.parametrize("ratio", [1, 4])
def test_runners_own_requests_must_fit_whatever_their_overcommit(ratio):
    cluster = Cluster(node("n1", 5), *(runner(f"db-{i}", on=None, own=2, ratio=ratio) for i in range(3)))
    assert (len(cluster.schedule()), cluster.reserved("n1")) == (3, 4)
    assert sorted(record.state for record in cluster.state.workloads.values()) == [
        "placed",
        "placed",
        "unschedulable",
    ]


@pytest.mark.parametrize(
    "objects",
    [
        [runner(slots=12, asks=2, approved=2)],
        [runner(slots=12, approved=2)],
        [runner(slots=2, asks=2, approved=2), virtual_machine("ns/db", 1, 12)],
        [
            runner(slots=2, asks=2, approved=2),
            virtual_machine("ns/db", 1, 2) | {"status": {"memorySize": "12Gi"}},
        ],
    ],
)
def test_a_vm_is_charged_its_real_size_whatever_is_approved(objects):
    cluster = Cluster(node("n1"), *objects, pod("ns/other", 1, "5Gi"))
    cluster.schedule()
    assert (cluster.state.accounts["n1"].reserved["memory"], cluster.where("ns/other")) == (12 * GIB, None)


def test_a_vm_that_was_resized_by_hand_is_granted_that_size_on_a_full_node():
    cluster = Cluster(node("n1"), runner(slots=12, asks=13, approved=2), pod("ns/other", 1, "6Gi", on="n1"))
    cluster.schedule()
    assert cluster.state.workloads["ns/db-1"].reserved["memory"] == 12 * GIB


@pytest.mark.parametrize(("namespace", "granted"), [("spare", 14), ("ns", 6)])
def test_only_pods_of_ignored_namespaces_leave_their_room_to_a_grant(namespace, granted):
    cluster = Cluster(node("n1"), runner(asks=14, approved=1), pod(f"{namespace}/pause", 1, "10Gi", on="n1"))
    cluster.schedule()
    assert cluster.state.workloads["ns/db-1"].reserved["memory"] == granted * GIB


def test_a_vm_moves_only_to_where_its_target_can_run_beside_its_source():
    term = {"labelSelector": {"matchLabels": {"app": "db"}}, "topologyKey": ZONE}
    apart = {"podAntiAffinity": {"requiredDuringSchedulingIgnoredDuringExecution": [term]}}
    cluster = Cluster(*(node(name, labels={ZONE: "a"}) for name in ("n1", "n2")), runner(affinity=apart))
    cluster.see(DrainRequest(node="n1"))
    assert moved(cluster.drain()) == []
    with pytest.raises(Refused, match="could not run on n2 while it still runs"):
        cluster.accept(PlanMove(workload="ns/db-1", source="n1", to="n2", cause="operator", reason="asked"))
    cluster.put(node("n3", labels={ZONE: "b"}))
    assert moved(cluster.drain()) == [("ns/db-1", "n1", "n3")]
    assert cluster.move.state == "planned"


def moving(phase=None):
    cluster = Cluster(node("n1"), node("n2"), runner())
    cluster.accept(PlanMove(workload="ns/db-1", source="n1", to="n2", cause="operator", reason="asked"))
    cluster.start_moves()
    if phase:
        cluster.put(migration(phase, cluster.move), runner("db-2", on=None, target=True))
        cluster.put(runner("db-2", on="n2", target=True))
    return cluster


@pytest.mark.parametrize(("phase", "state"), [("Pending", "failed"), ("Running", "running")])
def test_a_slow_migration_is_given_up_only_until_the_copying_starts(phase, state):
    cluster = moving(phase)
    cluster.wait(hours=1)
    assert cluster.move.state == state


@pytest.mark.parametrize("took_over", [True, False])
def test_a_vm_has_moved_only_if_its_target_has_taken_over(took_over):
    cluster = moving("Running")
    cluster.put(runner("db-2", on="n2", target=not took_over))
    cluster.remove("db-1")
    cluster.remove("db-2")
    assert [fact.outcome for fact in cluster.logged("move.finished")] == [
        "succeeded" if took_over else "failed"
    ]


def test_a_vm_that_is_restarted_before_it_has_a_target_has_not_moved():
    cluster = moving()
    cluster.remove("db-1")
    cluster.put(runner("db-2", on="n2"))
    assert [fact.outcome for fact in cluster.logged("move.finished")] == ["failed"]


@pytest.mark.parametrize("address", ["10299", ":10299", "localhost", "localhost:99999", "localhost:0"])
def test_the_listener_needs_a_host_and_a_port(address):
    with pytest.raises(ValueError, match=r"(?i)port"):
        convert({"neonvm": {"listen": address}}, KubernetesSettings)


def test_the_listener_is_off_unless_configured_and_then_on_loopback():
    assert KubernetesSettings().neonvm is None
    assert convert({"neonvm": {}}, KubernetesSettings).neonvm.host_and_port == ("127.0.0.1", 10299)
