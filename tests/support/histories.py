"""Seeded histories of a crowded fleet, in which planners often find nothing to do for long."""

from random import Random

from msgspec.structs import replace

from dunnage_schemas import inbound
from dunnage_schemas.base import as_reported
from dunnage_schemas.model import Metric, Workload
from tests.support.fleets import Fleet, anti, node, policy, pool, workload

NODES = [f"n{number}" for number in range(9)]
SIZES = {"small": {"cpu": 8, "memory": "16Gi"}, "large": {"cpu": 16, "memory": "32Gi"}}


class History:
    def __init__(self, seed, filters=()):
        self._chance, self._filters, self._made = Random(seed), list(filters), 0
        self.pick = self._chance.choice
        # Each history leans on a few kinds of constraint, so that those meet each other often.
        self._kinds = self._chance.sample(sorted(self._constraints()), 3)
        start = [self._workload() for _ in range(self.pick([14, 22, 30]))]
        self.fleet = Fleet(self._policy(), *map(self._pool, SIZES), *map(self._node, NODES), start)

    def step(self):
        """One thing happens, most often to one workload."""
        fleet, pick = self.fleet, self.pick
        name, place = pick(sorted(fleet.state.workloads) or ["none"]), pick(NODES)
        events = [
            (8, self._workload),
            (8, lambda: inbound.WorkloadRemoval(name=name)),
            (4, lambda: self._changed(name)),
            (3, lambda: self._node(place)),
            (1, lambda: inbound.NodeRemoval(name=place)),
            (2, lambda: Metric(name="cpu_steal_pct", value=pick([5, 50]), node=place)),
            (1, lambda: Metric(name="cpu_steal_pct", value=pick([5, 50]), workload=name)),
            (1, lambda: pick([inbound.DrainRequest, inbound.UndrainRequest])(node=place)),
            (2, lambda: pick([inbound.MoveRequest, inbound.CancelRequest])(workload=name)),
            (0.5, lambda: pick([inbound.PauseRequest(), inbound.ResumeRequest(), inbound.ResumeRequest()])),
            (1, lambda: inbound.RatiosApplied(node=place, ratios={"cpu": 1.5}, changed=("cpu",))),
            (0.5, self._policy),
            (0.5, lambda: pick([self._pool(pick(list(SIZES))), inbound.PoolRemoval(name="small")])),
        ]
        deeds = [
            (3, lambda: fleet.wait(minutes=pick([1, 4, 11, 25 * 60]))),
            (2, lambda: fleet.finish_moves(pick(["succeeded", "succeeded", "failed"]))),
            (1, lambda: (fleet.start_moves(), fleet.replace_movers())),
            (2, lambda: (fleet.schedule(), fleet.confirm())),
            (1, fleet.provide),
        ]
        everything = [(weight, lambda make=make: fleet.see(make())) for weight, make in events] + deeds
        self._chance.choices([do for _, do in everything], [weight for weight, _ in everything])[0]()

    def _maybe(self, share):
        return self._chance.random() < share

    def _changed(self, name):
        old, new = self.fleet.state.workloads.get(name), self._workload()
        if old is None:
            return new
        field = self.pick(["requests", "requests", "labels", "node", "migratable", "ending", "ready"])
        return replace(as_reported(old, Workload), **{field: getattr(new, field)})

    def _constraints(self):
        pick = self.pick
        peers = {"labels": [{"key": "app", "values": [pick("xy")]}]}
        return {
            "selector": {"selector": {"zone": pick("abc")}},
            "trait": {"traits": ["T"]},
            "toleration": {"tolerations": [{"operator": "Exists"}], "toleratesCordon": True},
            "anti-affinity": {"group": anti(pick("gh"), pick([1, 2]))},
            "affinity": {"group": {"name": pick("ghi"), "policy": "affinity"}},
            "apart": {
                "peerAffinity": [{"peers": peers, "apart": True, "topologyKey": pick(["zone", "host"])}]
            },
            "together": {"peerAffinity": [{"peers": peers, "topologyKey": pick(["zone", "host"])}]},
            "spread": {"spread": [{"peers": peers, "topologyKey": pick(["zone", "host"])}]},
            "port": {"ports": [{"number": 80}]},
            "device": {"gpu": pick([0.5, 1])},
            "wish": {"step": {"cpu": 1}, "reserved": {"cpu": 1}},
            "ballast": {"ballast": True},
            "service": {"service": pick("st")},
            "replica": {
                **dict.fromkeys(("service", "lineage"), pick("uvw")),
                "ready": self._maybe(0.8),
                "startsFirst": self._maybe(0.5),
                "deferred": "not now" if self._maybe(0.1) else None,
            },
            "soft": pick(
                [
                    {"spread": [{"peers": peers, "soft": True, "topologyKey": "zone"}]},
                    {"peerAffinity": [{"peers": peers, "apart": True, "weight": 1}]},
                    {"group": {"name": "j", "policy": "soft-anti-affinity"}},
                ]
            ),
            "lineage": {"lineage": "line", "foreign": self._maybe(0.3)},
        }

    def _workload(self):
        pick, self._made = self.pick, self._made + 1
        return workload(
            f"w{self._made}",
            pick([1, 2, 2, 3, 4, 7] + [20] * self._maybe(0.1)),
            pick(["1Gi", "2Gi", "6Gi"]),
            on=pick(NODES) if self._maybe(0.85) else None,
            labels={"app": pick("xyzzzz")},
            migratable=self._maybe(0.92),
            ending=self._maybe(0.02),
            **(self._constraints()[pick(self._kinds)] if self._maybe(0.5) else {}),
        )

    def _node(self, name):
        pick, kind = self.pick, self.pick(list(SIZES))
        return node(
            name,
            **SIZES[kind],
            gpu=pick([None, None, 2]),
            pool=kind if self._maybe(0.7) else None,
            labels={"zone": pick("abc"), "host": name},
            traits=pick([[], ["T"]]),
            taints=[{"key": "k", "effect": pick(["NoSchedule", "NoExecute"])}] * self._maybe(0.1),
            cordoned=self._maybe(0.1),
            ready=self._maybe(0.95),
            writableRatios=["cpu"] if self._maybe(0.3) else None,
        )

    def _pool(self, name):
        pick = self.pick
        template = {"capacity": SIZES[name], "labels": {"zone": pick("ab")}}
        return pool(name, template=template, min=pick([0, 0, 2]), max=pick([2, 12]), cost=pick([None, 1, 3]))

    def _policy(self):
        pick, maybe = self.pick, self._maybe
        packed = {"name": "packed", "percentDesired": 50, "schedulingMode": "PackLeft"}
        group = {"name": "g", "targetLabels": {"zone": ["a", "b"]}, "assignments": [packed]}
        slots = [{"count": pick([1, 3]), "requests": {"cpu": size}} for size in (2, 5) if maybe(0.3)]
        return policy(
            pipeline=pick(["pack", "pack", "spread", "peak"]) if not self._filters else "own",
            pipelines={"own": {"filters": self._filters, "weighers": [{"name": "fullness"}]}},
            watermark=pick([None, 0.6, 0.9]),
            consolidate=maybe(0.9),
            fixViolations=maybe(0.6),
            steal={},
            packLeft={"fullPercent": pick([50, 80])} if maybe(0.7) else None,
            assignmentGroups=[group | {"defaultAssignment": {"name": "rest"}}] * maybe(0.4),
            overcommit=[{"hasTrait": "T", "overcommit": {"cpu": 1.5}}] * maybe(0.5),
            headroom=slots,
            moves={"perFleet": pick([2, 10, 10])},
            autoscaler={"unneededFor": pick([0, "5m"]), "useBelow": 0.8, "maxNodes": pick([10, 50])},
        )
