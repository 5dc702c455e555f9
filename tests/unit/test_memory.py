"""Under churn in which no name ever comes back, what a worker holds stops growing.

Objects and entries are counted, so nothing depends on the allocator or on time. Caches get small bounds here,
so that a short run fills them.
"""

import asyncio
import gc
import json
import sys
from functools import cache
from types import FunctionType, MethodType, ModuleType, SimpleNamespace

import numpy as np
import pytest
from msgspec import Struct
from msgspec.structs import astuple

from dunnage.engine.planners.descheduler import Descheduler
from dunnage.engine.planners.notes import note_changes
from dunnage.engine.scoring import columns, score_cache
from dunnage.engine.state import State, interning
from dunnage.engine.usage import holdings, neighbours
from dunnage.platforms.kubernetes.base.kinds import WATCHED
from dunnage.platforms.kubernetes.base.settings import ClusterOptions
from dunnage.platforms.kubernetes.watch.cluster_state import ClusterState
from dunnage.runtime.fleet.ports import NotYet
from dunnage.workers.actuator.calls import Calls, PlatformAction
from dunnage_schemas import inbound
from dunnage_schemas.codec import convert
from dunnage_schemas.facts import FACTS, TABLES
from dunnage_schemas.model import Budget, Metric
from dunnage_schemas.policy import PolicyExtension
from dunnage_schemas.proposals import Advise, Claim, TakeHold
from dunnage_schemas.quantities import Duration
from dunnage_schemas.records import Explanation
from tests.support.fleets import (
    Fleet,
    anti,
    device_claim,
    gang,
    node,
    policy,
    pool,
    quota,
    reservation,
    vm,
    volume,
    volume_claim,
    workload,
)
from tests.support.kubernetes import claims, objects

# So many rounds fill every window and cache. The later ones are compared with them.
WARM_UP, ROUNDS = 8, 40


def size(thing):
    """The containers, entries and array cells that can be reached. What is shared counts each time."""
    total, seen, waiting = 0, set(), [thing]
    while waiting:
        one = waiting.pop()
        total += 1
        if isinstance(one, Struct | tuple):
            waiting += astuple(one) if isinstance(one, Struct) else one
        elif id(one) not in seen and not isinstance(one, type | ModuleType | FunctionType | MethodType):
            seen.add(id(one))
            total += one.size if isinstance(one, np.ndarray) else 0
            waiting += [*one, *one.values()] if isinstance(one, dict) else gc.get_referents(one)
    return total


def assert_flat(play, parts):
    """Each part is counted by itself, so that a slow leak is not lost beside what is large."""
    peaks = [{}, {}]
    for number in range(ROUNDS):
        play(number)
        if WARM_UP <= number < 2 * WARM_UP or number >= ROUNDS - WARM_UP:
            peak = peaks[number >= 2 * WARM_UP]
            for name, part in parts().items():
                peak[name] = max(peak.get(name, 0), size(part))
    early, late = peaks
    # A part that is tidied in batches has uneven peaks. A leak of one entry a round would be four times this.
    slack = (ROUNDS - 2 * WARM_UP) // 4
    grown = [
        f"{name} from {early[name]} to {late[name]}" for name in late if late[name] > early[name] + slack
    ]
    assert not grown, ", ".join(grown)


def attributes(label, thing, *but):
    return {f"{label}.{name}": value for name, value in vars(thing).items() if name not in but}


def state_parts(label, state):
    return {
        **{f"{label}.{table}": records for table, records in state.tables.items()},
        **attributes(label, state, "tables", "_columns", *TABLES),
        **attributes(f"{label}.columns", state._columns, "accounts", "_source"),
    }


def comings(tag):
    """A pool, nodes and workloads that share no name with those of another tag."""
    labels, peers = {f"key-{tag}": tag}, {"labels": [{"key": "app", "values": [tag]}]}
    offer = {"capacity": {"cpu": 10, f"stuff-{tag}": 9}, "devices": {f"card-{tag}": 2}, "labels": labels}
    offer["inventory"] = {f"kit-{tag}": [{"name": tag}]}
    own = {"uid": tag, "version": 1, "project": tag, "labels": {"app": tag}, "selector": labels}
    lineage = tag if int(tag[1:]) % 4 < 2 else None
    shows = {"marks": {f"theirs-{tag}": {"assignment": "a"}}}
    group = {
        "name": tag,
        "targetLabels": labels,
        "assignments": [{"name": tag, "schedulingMode": "PackLeft"}],
    }
    return [
        inbound.SyncStart(id=tag),
        convert({"source": tag, "assignmentGroups": [group]}, PolicyExtension),
        pool(tag, template=offer, uid=tag),
        *(node(f"{tag}-{one}", **offer, uid=tag, maxRequest={f"stuff-{tag}": 5}) for one in "ab"),
        node("lasting", labels=labels, shows=shows, writableRatios=[f"stuff-{tag}"]),
        inbound.RatiosApplied(node="lasting", ratios={f"stuff-{tag}": 2}, changed=(f"stuff-{tag}",)),
        *(vm(f"{tag}-hot-{one}", 4.5, f"{tag}-a", **own, lineage=lineage) for one in (0, 1)),
        workload(f"{tag}-card", requests={f"card-{tag}": 0.5, f"stuff-{tag}": 1}, **own, group=anti(tag)),
        workload(f"{tag}-apart", **own, peerAffinity=[{"peers": peers, "apart": True, "weight": 1}]),
        workload(f"{tag}-spread", **own, spread=[{"peers": peers, "topologyKey": f"key-{tag}"}]),
        workload(f"{tag}-port", **own, ports=[{"number": 80, "protocol": tag}]),
        workload(f"{tag}-growing", 2, on=f"{tag}-b", **own, reserved={"cpu": 1}, step={"cpu": 1}),
        volume(tag, on=labels, storageClass=tag),
        workload(f"{tag}-disk", 0, **own, volumeClaims=[volume_claim(tag, storageClass=tag)]),
        workload(f"{tag}-kit", 0.1, **own, deviceClaims=[device_claim(tag)], shared={tag: {"cpu": 0.1}}),
        quota(tag, max={"cpu": 99}),
        reservation(tag, 0.1, project=tag, count=1),
        Budget(name=tag, allowed=1),
        node(f"{tag}-c", 1, labels={"own": tag}, taints=[{"key": tag}]),
        workload(f"{tag}-victim", on=f"{tag}-c", project=tag, budgets=[tag], priority=-int(tag[1:]) - 1),
        *gang(f"{tag}-gang", 2, 0.5, key="own", project=tag, preempts=True, tolerations=[{"key": tag}]),
        workload(f"{tag}-large", 10, **own),
        workload(f"{tag}-hopeless", requests={f"unknown-{tag}": 1}, **own),
        workload(f"{tag}-stray", on=f"{tag}-unknown", **own),
        workload("namesake", **own),
        Metric(name=tag, value=1, node=f"{tag}-a", project=tag),
        Metric(name=tag, value=1, node="lasting"),
        Metric(name=tag, value=1, workload=f"{tag}-unknown"),
        Metric(name=tag, value=1, project=tag),
        inbound.SyncFinish(id=tag),
    ]


def goings(state, tag):
    return [
        *(inbound.WorkloadRemoval(name=name) for name in sorted(state.workloads) if name.startswith(tag)),
        *(inbound.NodeRemoval(name=name) for name in sorted(state.nodes) if name.startswith(tag)),
        inbound.PoolRemoval(name=tag),
        inbound.VolumeRemoval(name=tag),
        inbound.QuotaRemoval(name=tag),
        inbound.ReservationRemoval(name=tag),
        inbound.BudgetRemoval(name=tag),
        PolicyExtension(source=tag),
        inbound.NodeRemoval(name=f"{tag}-never-seen", version=1),
    ]


def test_ledger_planners_and_idle_mirror_stop_growing(monkeypatch):
    monkeypatch.setattr(columns, "_MAX_CACHED", 4)
    monkeypatch.setattr(holdings, "_REMEMBERED_CHANGES", 4)
    monkeypatch.setattr(neighbours, "_MAX_TALLIES", 4)
    monkeypatch.setattr(interning, "_MIN_PARTS", 0)
    monkeypatch.setattr(score_cache, "_CACHED_CELLS", 0)
    rules = [{"hasntTrait": "X", "overcommit": {"memory": 2}}]
    fleet = Fleet(policy(watermark=0.8, consolidate=True, fixViolations=True, overcommit=rules, packLeft={}))
    # An actuator's or a watcher's, which never ranks a node.
    mirror, logged = State(), set()

    def play(number):
        tag, state = f"r{number:03}", fleet.state
        for place, event in enumerate(comings(tag)):
            fleet.see(event, receipt=f"{tag}-{place}")
        fleet.accept(
            note_changes(
                state, "descheduler", {("node", tag): tag}, Descheduler().plan(state, fleet.now).actions
            )
        )
        fleet.deschedule()
        fleet.start_moves()
        fleet.replace_movers()
        answer = Explanation(workload=f"{tag}-asked", reason="", pipeline="pack", nodes=1)
        claim = Claim(workload=workload(f"{tag}-held", 0))
        hold = TakeHold(claim=claim, node="lasting", duration=Duration(seconds=5), explanation=answer)
        fleet.accept(hold, Advise(explanation=answer))
        fleet.schedule()
        fleet.see(inbound.PlacementFailure(workload=f"{tag}-port"))
        fleet.cycle()
        fleet.see(inbound.DrainRequest(node=f"{tag}-b"))
        fleet.cycle()
        successors = [
            inbound.WorkloadRemoval(name=name) for name in state.workloads if name.startswith("after-")
        ]
        fleet.see(goings(state, f"r{number - 1:03}"), successors)
        fleet.wait(hours=6)
        fleet.see()
        for fact in fleet.facts:
            mirror.apply(fact)
            logged.add(fact.TYPE)
        fleet.facts.clear()

    assert_flat(
        play,
        lambda: {
            **state_parts("ledger", fleet.state),
            **state_parts("mirror", mirror),
            **attributes("scheduler", fleet.scheduler, "_state"),
            **attributes("autoscaler", fleet.autoscaler),
            **attributes("descheduler", fleet.descheduler),
        },
    )
    assert mirror.tables == fleet.state.tables
    assert FACTS.keys() - logged <= {
        "plan.committed",
        "move.prepared",
        "move.overran",
        "node.reopened",
        "request.refused",
        "room.released",
        "eviction.cancelled",
        "maintenance.advanced",
    }


def test_marks_that_the_platform_has_dropped_do_not_pile_up_where_dunnage_sets_none():
    fleet = Fleet(policy(assignmentGroups=[{"name": "ours"}]))
    for group in ("ours", "first", "second"):
        fleet.see(node("n", shows={"marks": {group: {"assignment": "a"}}}))
    assert fleet.state.nodes["n"].marks.keys() == {"ours", "second"}


def test_resource_that_comes_back_after_its_column_was_dropped_is_counted_afresh():
    fleet = Fleet(node("old", gpu=1), workload("before", gpu=1))
    fleet.schedule()
    fleet.see(inbound.WorkloadRemoval(name="before"), inbound.NodeRemoval(name="old"), workload("w", gpu=1))
    for number in range(40):
        fleet.see(node("n", capacity={"cpu": 1, f"stuff-{number}": 1}))
        fleet.schedule()
    assert ("gpu" in fleet.state.columns.resources, fleet.where("w")) == (False, None)
    fleet.see(node("new", gpu=1), workload("x", gpu=0.5))
    fleet.schedule()
    assert fleet.where() == {"w": "new", "x": None}


def cluster_objects(tag):
    space, host = f"space-{tag}", f"node-{tag}"
    daemon = {"namespace": space, "name": "agent", "labels": {"pod-template-generation": tag}}
    daemon["ownerReferences"] = [{"kind": "DaemonSet", "name": tag, "controller": True}]
    migration = {"spec": {"vmName": tag}, "status": {"phase": "Failed"}}
    return [
        objects.namespace(space, {tag: tag}),
        objects.node(host, labels={tag: tag}, resources={f"{tag}.test/card": 1}),
        objects.node(f"{host}-bad", cpu="many"),
        objects.csi_node(host, 5, tag),
        objects.manifest("RuntimeClass", tag),
        objects.limit_range(f"{space}/{tag}", default={"memory": "1Gi"}),
        objects.daemon_set(f"{space}/{tag}", runtimeClassName=tag),
        objects.pod(f"{space}/agent", on=host) | {"metadata": daemon},
        objects.manifest("NodeAssignmentGroup", tag, spec={"assignments": [{"name": tag}]}),
        objects.manifest("NodeAssignmentGroup", f"{tag}-bad", spec={"assignments": [{"name": "?"}]}),
        objects.manifest("VirtualMachineMigration", f"{space}/{tag}", **migration),
        objects.budget(f"{space}/{tag}") | {"status": {"disruptionsAllowed": 0}},
        *objects.volume_and_claim(f"{space}/data", driver=tag),
        objects.pod(
            f"{space}/a", on=host, labels={"app": tag}, volumes=objects.claimed("data"), phase="Running"
        ),
        objects.manifest("Deployment", f"{space}/{tag}"),
        objects.manifest("Service", f"{space}/{tag}", spec={"selector": {"app": tag}}),
        objects.manifest("ResourceQuota", f"{space}/{tag}", spec={"hard": {"pods": 9}}),
        objects.pod(f"{space}/replica", on=host)
        | {
            "metadata": {
                "namespace": space,
                "name": "replica",
                "labels": {"app": tag, "pod-template-hash": "h"},
                "ownerReferences": [{"kind": "ReplicaSet", "name": f"{tag}-h", "controller": True}],
            }
        },
        claims.storage_class(tag, tag),
        claims.metered_driver(tag),
        claims.storage_capacity(f"{space}/{tag}", tag, "1Ti", {tag: tag}),
        claims.local_disk(f"disk-{tag}", tag, host) | {"status": {"phase": "Available"}},
        claims.volume_claim(f"{space}/new", tag, annotations={claims.SELECTED_NODE: host}),
        claims.device_class(tag, f"device.driver == '{tag}'"),
        claims.resource_slice(host, 2, driver=tag),
        claims.resource_claim(f"{space}/gpu", claims.device_request(tag)),
        objects.pod(f"{space}/b", volumes=objects.claimed("new"), resourceClaims=claims.using("gpu")),
        objects.pod(f"{space}/lost", volumes=objects.claimed("never")),
        objects.pod(f"{space}/bad", "many", on=host),
        objects.pod(f"{space}/stray", "many", on=f"{host}-unknown"),
    ]


@pytest.mark.parametrize("order", [list, reversed])
def test_picture_of_a_cluster_stops_growing(order, monkeypatch):
    monkeypatch.setattr(holdings, "_REMEMBERED_CHANGES", 4)
    picture, kinds = (
        ClusterState(ClusterOptions(marking=True), lambda _: None),
        {kind.name: kind for kind in WATCHED},
    )

    def play(number):
        for tag, present in (f"r{number:03}", True), (f"r{number - 1:03}", False):
            for manifest in order(cluster_objects(tag)):
                kind = kinds[manifest["kind"]]
                one = kind.decode(json.dumps(manifest).encode())
                picture.store.put(kind, one.key, one if present else None)
                picture.events()

    def held():
        parts = attributes("store", picture.store) | attributes("daemons", picture._daemons)
        return attributes("picture", picture, "store", "_daemons") | parts

    assert_flat(play, held)
    assert (len(picture.nodes), len(picture.workloads), len(picture.faults)) == (2, 7, 4)


def test_actuator_forgets_calls_that_are_no_longer_due():
    async def publish(_events):
        made.append(None)

    async def call(outcome):
        if outcome:
            raise outcome()
        return ()

    async def start():
        mirror = SimpleNamespace(state=State(), live=True)
        fleet = SimpleNamespace(name="f", mirror=mirror, inbox=SimpleNamespace(publish=publish))
        return Calls(fleet)

    async def play(number):
        outcomes = enumerate((None, NotYet, OSError))
        calls.want(
            PlatformAction(f"{number}-{n}", (number, n), lambda one=one: call(one), once=True)
            for n, one in outcomes
        )
        await asyncio.gather(*calls.running.values())

    made = []
    with asyncio.Runner() as runner:
        calls = runner.run(start())
        assert_flat(lambda number: runner.run(play(number)), lambda: attributes("calls", calls, "_fleet"))
    assert len(made) == ROUNDS


def test_functions_that_remember_their_results_have_a_bound():
    modules = [module for name, module in sys.modules.items() if name.startswith("dunnage")]
    cached = {one for module in modules for one in vars(module).values() if isinstance(one, type(cache(int)))}
    # That one is keyed by type.
    assert [one.__name__ for one in cached if one.cache_info().maxsize is None] == ["_decoder"]
