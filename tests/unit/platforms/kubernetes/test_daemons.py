"""The daemons that are declared for new nodes. tests/kubernetes compares them with a real cluster's pods."""

import json

import pytest

from dunnage.cli.config.inputs import read_input
from dunnage.platforms.kubernetes.base.kinds import DAEMON_SETS, PODS, TEMPLATE_GENERATION
from dunnage.runtime.fleet.listing import require_acceptable
from dunnage_schemas.constraints import NAME_KEY
from dunnage_schemas.inbound import MAX_EVENT
from dunnage_schemas.policy import PolicyExtension
from tests.support.fleets import GI
from tests.support.kubernetes.objects import container, daemon_set, limit_range, manifest, node, pod
from tests.support.kubernetes.translation import Translation

AGENT = "shop/DaemonSet/agent"


def agent(generation="1", **options):
    item = daemon_set("shop/agent", **options)
    item["metadata"]["annotations"] = {TEMPLATE_GENERATION: generation}
    return item


def pod_of(owner, host, cpu, generation="1", api="apps/v1", **options):
    item = pod(
        f"shop/{owner}-{host}", cpu, on=host, labels={"pod-template-generation": generation}, **options
    )
    reference = {"apiVersion": api, "kind": "DaemonSet", "name": owner, "controller": True}
    item["metadata"]["ownerReferences"] = [reference]
    return item


def declared(*objects):
    [daemon] = Translation(*objects).daemons
    return daemon


def limited(**limits):
    return {"name": "main", "resources": {"limits": limits}}


def test_a_daemon_set_in_a_dump_is_declared_under_the_name_that_its_pods_have(tmp_path):
    runtime = manifest("RuntimeClass", "vm", overhead={"podFixed": {"cpu": "250m"}})
    items = [node("n1"), runtime, agent(nodeSelector={"disk": "ssd"}, runtimeClassName="vm")]
    items.append(pod_of("agent", "n1", 3, generation="0"))
    (path := tmp_path / "cluster.json").write_text(json.dumps({"kind": "List", "items": items}))
    fleet = read_input(path, None, None, None, None, None).fleet
    [daemon], [running] = fleet.policy.autoscaler.daemons, fleet.workloads
    assert daemon.name == daemon.daemon_set == running.daemon_set == AGENT
    assert (daemon.daemon, daemon.node, daemon.project) == (True, None, "shop")
    assert (daemon.labels, daemon.selector) == ({"app": "agent"}, {"disk": "ssd"})
    assert daemon.requests == {"cpu": 1250, "pods": 1000}


@pytest.mark.parametrize(
    ("options", "requests"),
    [
        ({"containers": [limited(cpu=2)]}, {"cpu": 2000, "memory": GI}),
        ({"cpu": None}, {"cpu": 500, "memory": GI}),
        ({"initContainers": [container("first", {"cpu": 3})]}, {"cpu": 3000, "memory": GI}),
        ({"initContainers": [container("side", restartPolicy="Always")]}, {"cpu": 1500, "memory": 2 * GI}),
    ],
)
def test_a_container_that_names_neither_request_nor_limit_gets_its_namespaces_default(options, requests):
    own = limit_range("shop/defaults", default={"cpu": 4, "memory": "1Gi"}, defaultRequest={"cpu": "500m"})
    other = limit_range("other/defaults", default={"ephemeral-storage": "1Gi"})
    assert declared(own, other, agent(**options)).requests == requests | {"pods": 1000}


def test_a_pod_level_limit_stands_for_what_no_container_asks_for():
    daemon = declared(agent(cpu=1, resources={"limits": {"cpu": 2, "memory": "1Gi"}}))
    assert daemon.requests == {"cpu": 1000, "memory": GI, "pods": 1000}


@pytest.mark.parametrize(("host_network", "numbers"), [(False, [80]), (True, [80, 9100])])
def test_the_hosts_network_makes_every_port_a_host_port_and_needs_no_pod_network(host_network, numbers):
    main = container(ports=[{"containerPort": 80, "hostPort": 80}, {"containerPort": 9100}])
    daemon = declared(agent(containers=[main], hostNetwork=host_network))
    tolerated = {toleration.key for toleration in daemon.tolerations}
    assert [port.number for port in daemon.ports] == numbers
    assert ("node.kubernetes.io/network-unavailable" in tolerated) == host_network
    assert (daemon.tolerates_cordon, daemon.tolerates_unready) == (True, False)


def test_a_template_that_names_a_node_is_kept_to_that_node():
    daemon = declared(agent(on="n1"))
    [[[requirement]]] = [rule.any_of for rule in daemon.node_affinity]
    assert (daemon.node, requirement.key, requirement.values) == (None, NAME_KEY, ("n1",))


def test_pods_of_the_current_template_show_what_admission_makes_of_it():
    cluster, injected = Translation(agent()), pod_of("agent", "n1", 2, priority=7)

    def size():
        return [(daemon.requests["cpu"], daemon.priority) for daemon in cluster.daemons]

    cluster.put(injected, pod_of("agent", "n2", "1500m"))
    assert size() == [(2000, 7)]
    cluster.put(third := pod_of("agent", "n3", "1500m"))
    assert size() == [(1500, 0)]
    cluster.remove(third)
    assert size() == [(2000, 7)]
    cluster.put(agent("2", cpu="100m"))
    assert size() == [(100, 0)]


def test_daemons_are_published_again_only_when_they_change():
    cluster, touched = (
        Translation(agent(), pod_of("agent", "n1", 1)),
        agent() | {"status": {"numberReady": 2}},
    )
    touched["metadata"] |= {"resourceVersion": "9", "generation": 3}
    events = cluster.put(touched, pod_of("agent", "n2", 1))
    assert [event.name for event in events] == ["shop/agent-n2"]
    touched["metadata"]["deletionTimestamp"] = "2026-01-01T00:00:00Z"
    assert cluster.put(touched) == [PolicyExtension(source="daemonsets", daemons=())]


def test_daemons_are_withdrawn_until_daemon_sets_are_listed():
    cluster = Translation(node("n1"))
    assert cluster.extensions["daemonsets"].daemons is None
    cluster.state.store.replace(DAEMON_SETS, [])
    assert cluster.put() == [PolicyExtension(source="daemonsets", daemons=())]


def test_a_daemon_set_that_cannot_be_translated_is_reported_and_hides_no_other():
    cluster = Translation(agent(), daemon_set("shop/bad", cpu="lots"), manifest("DaemonSet", "shop/empty"))
    assert [daemon.name for daemon in cluster.daemons] == [AGENT]
    assert [warning.split()[2] for warning in cluster.warnings] == ["shop/bad", "shop/empty"]


def test_of_too_many_daemon_sets_those_that_have_no_pod_to_be_known_by_are_declared():
    names = [f"set-{number}" for number in range(400)]
    sets = [daemon_set(f"shop/{name}") for name in names]
    cluster = Translation(*sets, *(pod_of(name, "n1", 1) for name in names[:300]))
    require_acceptable(cluster.extensions["daemonsets"], spare=MAX_EVENT // 5)
    kept = {daemon.name.rpartition("/")[2] for daemon in cluster.daemons}
    assert set(names[300:]) < kept < set(names)
    [warning] = cluster.warnings
    assert warning.startswith(f"{400 - len(kept)} DaemonSets do not fit")


@pytest.mark.parametrize("spoiled", [{}, {"tolerations": "none"}])
def test_nothing_of_a_template_that_may_be_secret_is_kept(spoiled):
    main = container(env=[{"name": "KEY", "value": "hunter2"}], args=["--key=hunter2"])
    volumes = [{"name": "v", "csi": {"volumeAttributes": {"key": "hunter2"}}}]
    item = agent(containers=[main], volumes=volumes, annotations={"key": "hunter2"}, **spoiled)
    item["metadata"]["annotations"]["kubectl.kubernetes.io/last-applied-configuration"] = json.dumps(item)
    cluster = Translation(item)
    assert len(cluster.daemons) + len(cluster.warnings) == len(cluster.state.store.of(DAEMON_SETS)) == 1
    assert "hunter2" not in repr((cluster.state.store.of(DAEMON_SETS), cluster.extensions, cluster.warnings))


def test_static_pods_and_those_of_other_kinds_of_daemon_set_share_a_name_with_their_copies():
    mirror = {"kubernetes.io/config.mirror": "hash"}
    cluster = Translation(
        *(pod(f"kube-system/proxy-{host}", on=host, annotations=mirror) for host in ("n-1", "n-2")),
        pod_of("agent", "n-1", 1, api="apps.kruise.io/v1alpha1"),
        pod("shop/web-n-1", on="n-1"),
    )
    assert [cluster.state.workloads[key].daemon_set for key in cluster.state.store.of(PODS)] == [
        "kube-system/static/proxy",
        "kube-system/static/proxy",
        "shop/DaemonSet.apps.kruise.io/agent",
        None,
    ]
