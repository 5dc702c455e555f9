"""Stored records leave out fields at their default, so the defaults are part of what stored data means."""

from dunnage_schemas.codec import decode
from dunnage_schemas.facts import Changes
from dunnage_schemas.quantities import Duration

SPARSE = b"""{
  "status": {"current": {}},
  "policy": {"current": {
    "steal": {}, "packLeft": {}, "headroom": [{"requests": {}}],
    "pipelines": {"p": {"weighers": [{"name": "peak"}]}},
    "assignmentGroups": [{"name": "g", "assignments": [{"name": "a"}]}]
  }},
  "nodes": {"n": {"name": "n", "capacity": {}}},
  "workloads": {"w": {
    "name": "w", "requests": {}, "state": "pending", "arrival": 1, "arrivedAt": "2026-01-01T00:00:00Z",
    "group": {"name": "g", "policy": "anti-affinity"}, "tolerations": [{"key": "k"}],
    "nodeAffinity": [{"anyOf": [[{"key": "k", "values": ["v"]}]]}], "peerAffinity": [{"peers": {}}],
    "spread": [{"peers": {}}], "ports": [{"number": 80}]
  }},
  "pools": {"p": {"name": "p", "max": 1, "template": {"capacity": {}}}}
}"""


def has(record, **expected):
    return {name: getattr(record, name) for name in expected} == expected


def test_what_a_stored_record_leaves_out_keeps_its_meaning():
    stored = decode(SPARSE, Changes)
    policy, workload = stored.policy["current"], stored.workloads["w"]
    assert has(stored.status["current"], synced=True, stale=False, paused=False)
    assert has(stored.nodes["n"], ready=True, cordoned=False, keep=False, removing=False)
    assert has(workload, migratable=False, migrating=False, always_migrate=False, priority=0)
    assert (workload.group.max_per_node, workload.tolerations[0].operator) == (1, "Equal")
    assert has(workload, foreign=False, daemon=False, ballast=False, ending=False, tolerates_cordon=False)
    assert (workload.node_affinity[0].weight, workload.node_affinity[0].any_of[0][0].operator) == (0, "In")
    assert has(workload.peer_affinity[0], topology_key="@name", apart=False, weight=0)
    assert has(workload.spread[0], max_skew=1, min_domains=1, soft=False)
    assert has(workload.spread[0], topology_key="@name", selected_only=True, tolerated_only=False)
    assert has(workload.ports[0], protocol="TCP", address="")
    assert (stored.nodes["n"].shows.closed, policy.moves.patience) == (False, Duration(minutes=2))
    assert has(stored.pools["p"], min=0, priority=0, cost=None, failures=0, launches_failed=False)
    assert has(policy, pipeline="pack", watermark=None, consolidate=False, fix_violations=False)
    assert has(policy.moves, per_fleet=10, per_node=2, per_group=1)
    assert has(policy.moves, cool_down=Duration(minutes=10), overrun_after=Duration(minutes=30))
    assert has(policy.steal, above=20, metric="cpu_steal_pct", max_age=Duration(minutes=5))
    assert has(policy.pack_left, full_percent=80, num_avoid=1, percent_avoid=0)
    assert has(policy.assignment_groups[0].assignments[0], mode="LabelOnly", taint_effect="NoSchedule")
    assert policy.autoscaler.expanders == ("priority", "price", "least-waste")
    assert (policy.headroom[0].count, policy.pipelines["p"].weighers[0].multiplier) == (1, 1)
