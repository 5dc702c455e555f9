"""Hypothesis strategies for fleets and events. Names are few, so that events often meet."""

from hypothesis import HealthCheck, Phase, settings
from hypothesis import strategies as st

from dunnage_schemas import inbound
from tests.support.fleets import node, policy, pool, workload

NODES = ["n1", "n2", "n10", "a.b/c", "ü *"]
WORKLOADS = [f"w{number}" for number in range(10)]
node_names, workload_names = st.sampled_from(NODES), st.sampled_from(WORKLOADS)
one_of = st.sampled_from


def seeded(examples):
    return settings(
        max_examples=examples,
        derandomize=True,
        database=None,
        deadline=None,
        # Shrinking a fleet takes longer than a test is given.
        phases=[Phase.explicit, Phase.generate],
        suppress_health_check=list(HealthCheck),
    )


def rarely(*values, usually=None):
    return one_of([usually] * 3 * len(values) + list(values))


def fields(**strategies):
    """Keyword arguments, less those that came out as None."""
    return st.fixed_dictionaries(strategies).map(
        lambda drawn: {k: v for k, v in drawn.items() if v is not None}
    )


identities = {"uid": rarely("u1", "u2"), "version": rarely(1, 2, 3)}
TAINTS = [
    {"key": "k", "value": "v"},
    {"key": "s", "effect": "PreferNoSchedule"},
    {"key": "x", "effect": "NoExecute"},
]


def any_node(name=node_names, **more):
    drawn = fields(
        name=name,
        cpu=one_of([4, 8, 16, "2500m"]),
        memory=one_of(["8Gi", "16Gi", "64Gi"]),
        gpu=one_of([None, None, 1, 4]),
        labels=one_of([{}, {"zone": "a"}, {"zone": "b"}]),
        traits=one_of([[], ["T"], ["T", "U"]]),
        taints=rarely(*([taint] for taint in TAINTS)),
        overcommit=rarely({"cpu": 1.1}, {"cpu": 4, "memory": 1.5}),
        ready=rarely(False),
        cordoned=rarely(True),
        **more,
    )
    return drawn.map(lambda given: node(**given))


WEB = {"labels": [{"key": "app", "values": ["web"]}]}
PEERS = [WEB, WEB | {"projects": ["a"]}, {"labels": [{"key": "app", "operator": "Exists"}]}]
any_peer_rule = fields(
    peers=one_of(PEERS), topologyKey=one_of([None, "zone"]), apart=st.booleans(), weight=one_of([0, 0, 1, 4])
)
any_spread = fields(
    peers=one_of(PEERS), topologyKey=one_of([None, "zone"]), minDomains=rarely(3), selectedOnly=st.just(False)
)
# What only some platforms report. It is drawn as one, so that half of the workloads have none of it.
any_relations = st.just({}) | fields(
    project=one_of(["a", "b"]),
    labels=one_of([{}, {"app": "web"}, {"app": "web"}, {"app": "db"}]),
    peerAffinity=st.lists(any_peer_rule, max_size=2),
    spread=st.none() | st.lists(any_spread, max_size=1),
    ports=rarely([{"number": 80}], [{"number": 80, "address": "10.0.0.1"}]),
    nodeAffinity=rarely([{"anyOf": [[{"key": "zone", "values": ["b"]}]], "weight": 10}]),
    lineage=one_of([None, "web"]),
    service=one_of([None, "web", "web", "db"]),
    toleratesUnready=rarely(True),
    toleratesCordon=rarely(True),
    daemon=rarely(True),
    foreign=rarely(True),
    ending=rarely(True),
)


def any_workload(name=workload_names, on=None, **more):
    policies = ["affinity", "anti-affinity", "soft-affinity", "soft-anti-affinity"]
    groups = [{"name": one, "policy": one} for one in policies] + [
        {"name": "anti-affinity", "policy": "anti-affinity", "maxPerNode": 2}
    ]
    drawn = fields(
        name=name,
        on=st.none() | node_names if on is None else on,
        cpu=one_of([0, "100m", 1, 2, 3, 6]),
        memory=one_of([None, "1Gi", "6Gi"]),
        gpu=rarely(0.25, 0.6, 1, 2),
        selector=rarely({"zone": "a"}, {"zone": ["a", "b"]}),
        traits=rarely(["T"]),
        forbiddenTraits=rarely(["U"]),
        tolerations=rarely([{"key": "k", "value": "v"}], [{"operator": "Exists"}]),
        group=st.none() | one_of(groups),
        overcommit=rarely({"cpu": 3}),
        step=rarely({"cpu": "250m"}, {"cpu": 1, "memory": "1Gi"}),
        reserved=rarely({"cpu": 1}, {"cpu": 4, "memory": "2Gi"}),
        priority=rarely(1, 5),
        migratable=one_of([True, True, True, False]),
        **more,
    )
    return st.builds(lambda given, relations: workload(**given, **relations), drawn, any_relations)


any_policy = fields(
    pipeline=one_of(["pack", "spread", "peak"]),
    watermark=one_of([None, 0.5, 0.8]),
    consolidate=st.booleans(),
    fixViolations=st.booleans(),
    packLeft=one_of([None, {}]),
    overcommit=rarely([{"hasTrait": "T", "overcommit": {"cpu": 2}}]),
    headroom=rarely([{"count": 2, "requests": {"cpu": 3}}]),
    moves=rarely({"perFleet": 1}, {"coolDown": 0}),
).map(lambda given: policy(**given))

any_pool = fields(
    name=one_of(["p", "q"]),
    template=one_of(
        [
            {"capacity": {"cpu": 8, "memory": "16Gi"}, "traits": ["T"]},
            {"capacity": {"cpu": 16, "memory": "64Gi"}, "devices": {"gpu": 2}, "labels": {"zone": "a"}},
        ]
    ),
    min=one_of([0, 0, 1]),
    max=one_of([2, 10]),
    cost=one_of([None, 1, 3]),
).map(lambda given: pool(**given))

any_event = st.one_of(
    any_node(pool=rarely("p"), **identities),
    any_workload(migrating=rarely(True), devices=rarely({"gpu": [0]}, {"gpu": [3, 3, 7]}), **identities),
    any_workload(),
    st.builds(inbound.NodeRemoval, name=node_names, **identities),
    st.builds(inbound.WorkloadRemoval, name=workload_names, **identities),
    st.builds(inbound.PlacementFailure, workload=workload_names),
    st.builds(inbound.MoveRequest, workload=workload_names),
    st.one_of(
        st.builds(inbound.CancelRequest, workload=workload_names),
        st.builds(inbound.DrainRequest, node=node_names),
        st.builds(inbound.UndrainRequest, node=node_names),
        st.builds(
            inbound.SyncFinish, workloads=st.frozensets(workload_names, min_size=5), version=st.just(2)
        ),
        st.builds(inbound.PoolFailure, pool=one_of(["p", "q"])),
        any_policy,
        any_pool,
    ),
)


@st.composite
def any_fleet(draw, **node_fields):
    """Distinct nodes and workloads, some of them pending."""
    names = NODES[: draw(st.integers(1, len(NODES)))]
    on = st.none() | one_of(names)
    return [
        *(draw(any_node(st.just(name), **node_fields)) for name in names),
        *(
            draw(any_workload(st.just(name), on))
            for name in WORKLOADS[: draw(st.integers(3, len(WORKLOADS)))]
        ),
    ]
