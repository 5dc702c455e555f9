"""A platform under load, which records every action that it is asked for and every one that takes effect.

It refuses a call only as the real ones do, by the state of the object: a running workload is not started, a
grant must lead toward the present wish, a move must be new and begin where the workload is, and a workload
that is shutting down is not evicted again.
No name is used twice, and one counter gives all versions.
"""

import asyncio
import heapq
import time
from functools import partial
from itertools import count
from random import Random

from tests.chaos.outbox import Outbox

POOL = "spare"
POLICY = {
    "watermark": 0.8,
    "consolidate": True,
    "overcommit": [{"hasTrait": "GENERAL", "overcommit": {"cpu": 1.25}}],
    "packLeft": {"fullPercent": 80, "numAvoid": 1},
    "moves": {"coolDown": "2s"},
    "makeRoom": True,
    "preemption": {"patience": "2s"},
    "queue": {"holdAfter": "3s"},
    "autoscaler": {"unneededFor": "500ms", "delayAfterGrowth": "1s", "backOff": "1s", "maxBackOff": "1s"},
}
_MACHINE = {"capacity": {"cpu": 16, "memory": "64Gi"}, "traits": ["GENERAL"]}
# Only the fixed nodes have GPUs, so no pool relieves the contention for them. Two nodes make a rack.
_FIXED_NODES, _GPUS = 4, 4
# `red` and `blue` compete for the GPUs. The max of `shop` holds back some of its placements and grants.
_QUOTAS = {
    "red": {"guaranteed": {"gpu": 6}, "max": {"gpu": 12}, "weight": 2},
    "blue": {"guaranteed": {"gpu": 6}, "max": {"gpu": 14}},
    "shop": {"guaranteed": {"cpu": 12}, "max": {"cpu": 28}},
}
# With each spike of jobs, the max of `shop` changes to the next of these. It may then be below what is used.
_SHOP_MAX = (28, 20)
# Each kind's weight and fields. A `db` grows, and later shrinks.
_KINDS = {
    "web": (6, {"requests": {"cpu": 1, "memory": "2Gi"}, "project": "shop", "priority": 5, "preempts": True}),
    "job": (4, {"requests": {"cpu": 4, "memory": "8Gi"}}),
    "db": (6, {"requests": {"cpu": 2, "memory": "8Gi"}, "step": {"cpu": 1}, "project": "shop"}),
    "model": (2, {"requests": {"cpu": 1, "memory": "4Gi", "gpu": 0.4}, "migratable": False}),
}
# It always fits, so its wait for a node is the time that the control plane took.
_PROBE = {
    "requests": {"memory": "1Mi"},
    "selector": {"fixed": "yes"},
    "migratable": False,
    "preemptible": False,
}
# Only these two kinds need seats, so there is room to move however full the fleet is otherwise. Once a shard
# has started, a large workload asks for that very node, and fits only if the shard moves aside.
_SEATS, _SHARD_TICKS = 10, 15
_SHARD = {"requests": {"seats": 4}, "migratable": True, "preemptible": False}
_LARGE = {"requests": {"seats": 7}, "migratable": False, "preemptible": False}
# What `red` and `blue` ask for: each kind's weight, its members, the GPUs of each, and its gang's fields.
_TRAININGS = {
    "tune": (5, 1, 1, None),
    "train": (5, 1, 2, None),
    "pair": (2, 2, 2, {"min": 2}),
    "elastic": (2, 4, 1, {"min": 2}),
    "ring": (3, 3, 1, {"min": 3, "topologyKey": "rack"}),
    # The fleet and either quota have room for it, but no rack has.
    "giant": (1, 3, _GPUS, {"min": 3, "topologyKey": "rack"}),
}
_TRAINING_CHANCE, _PRIORITIES = 0.4, (0, 0, 10)
_PREEMPTING_SHARE, _PREEMPTIBLE_SHARE = 0.7, 0.9
# The tenants take turns to ask for most, so that each borrows what the other then wants back.
_TURN_TICKS, _BUSY_SHARE = 25, 0.85
# A victim that is late may outlast the policy's patience. One that is requeued waits again under its name.
_LATE_SHARE, _LATE_SECONDS, _REQUEUED_SHARE = 0.2, (1.0, 6.0), 0.2
_TICK = 0.2
_ARRIVAL_CHANCE, _LIFETIME = 0.7, 6.0
_SPIKE, _SPIKE_TICKS = 20, 60
_BOOT_SECONDS = _MOVE_SECONDS = 0.4
_FAILURE_RATE = 0.04


class World:
    def __init__(self, seed):
        self.outbox = Outbox(Random(f"{seed}/outbox"))
        self.asked, self.done = [], []
        self.nodes, self.workloads, self.quotas, self.version = {}, {}, {}, 0
        # Changes with each resize, as an etag does.
        self.resizes = 0
        # For each probe, when it arrived and when it started.
        self.probes = {}
        # While it is false nothing arrives, leaves or wishes for more. What was asked for is still done.
        self.loaded = False
        self._seed, self._demand, self._numbers = seed, Random(f"{seed}/demand"), count(1)
        self._timers, self._booting, self._moves, self._failed_moves = [], [], set(), {}
        self._victims = set()
        for number in range(_FIXED_NODES):
            labels = {"fixed": "yes", "rack": f"rack-{number // 2}", "host": f"node-{number}"}
            capacity = _MACHINE["capacity"] | {"seats": _SEATS}
            self._add_node(f"node-{number}", capacity=capacity, devices={"gpu": _GPUS}, labels=labels)
        for name in _QUOTAS:
            self._report_quota(name)
        self._report_pool()

    @property
    def busy(self):
        moving = any(one.get("migrating") for one in self.workloads.values())
        return moving or bool(self._booting or self._victims) or self.outbox.withholding

    def listing(self):
        """Everything that exists, as a sync."""
        names = {"nodes": list(self.nodes), "workloads": list(self.workloads)}
        return [
            ("sync.started", {}),
            *(("node.observed", one) for one in self.nodes.values()),
            ("pool.observed", self._pool),
            *(("quota.observed", quota) for quota in self.quotas.values()),
            *(("move.finished", one) for name, one in self._failed_moves.items() if name in self.workloads),
            *(("workload.observed", one) for one in self.workloads.values()),
            ("sync.finished", names | {"version": self.version}),
        ]

    async def run(self):
        ticks = count()
        while True:
            await asyncio.sleep(_TICK)
            if self.loaded:
                self._arrivals(next(ticks))
            while self._timers and self._timers[0][0] <= time.monotonic():
                heapq.heappop(self._timers)[-1]()
            self.outbox.release(time.monotonic() if self.loaded else float("inf"))

    def start(self, name, node, devices, reserved):
        """Returns the failure, if it fails."""
        call, workload = self._ask("start", name, node), self.workloads.get(name)
        if workload is None or "node" in workload:
            return None
        if node not in self.nodes or (name not in self.probes and self._fails(name, node)):
            return {"workload": name, "node": node, "reason": "it did not start"}
        self._did(call)
        self._change(name, node=node, devices=devices, **{"reserved": reserved} if reserved else {})
        if name in self.probes:
            self.probes[name][1] = time.monotonic()
            self._after(_TICK, self._leave, name)
        elif name.startswith("shard-"):
            self._after(_TICK, self._ask_for_the_node_of, name)
        elif name.startswith("large-"):
            self._after(_TICK, self._leave, name)
        elif reserved:
            self._after(1, self._wish, name, 5)
            self._after(3, self._wish, name, 1)
        return None

    def grant(self, name, reserved):
        call, workload = self._ask("grant", name, reserved), self.workloads.get(name)
        if workload:
            has, wish, given = workload["reserved"]["cpu"], workload["requests"]["cpu"], reserved["cpu"]
            if has < given <= wish or wish <= given < has:
                self._did(call)
                self._change(name, reserved=reserved)

    def move(self, name, move_id, source, to, devices):
        call, workload = self._ask("move", name, [move_id, source, to]), self.workloads.get(name, {})
        if workload.get("node") == source and not workload.get("migrating") and move_id not in self._moves:
            self._did(call)
            self._moves.add(move_id)
            self._change(name, migrating=True)
            self._after(_MOVE_SECONDS, self._land, name, move_id, to, devices)

    def evict(self, name, node, *, may_requeue=False):
        call, chance = self._ask("evict", name, node), Random(f"{self._seed}/evict/{name}")
        if name not in self.workloads or name in self._victims:
            return
        self._did(call)
        self._victims.add(name)
        requeued = chance.random() < _REQUEUED_SHARE and may_requeue and "step" not in self.workloads[name]
        if chance.random() < _LATE_SHARE:
            self._after(chance.uniform(*_LATE_SECONDS), self._end, name, requeued)
        else:
            self._end(name, requeued)

    def resize(self, target, remove):
        before, call = self._size(), self._ask("resize", POOL, target)
        for name in remove:
            removal = self._ask("remove", name, None)
            if self.nodes.pop(name, None):
                self._did(removal)
                self._report("node.removed", {"name": name})
        wanted = max(0, target - len(self.nodes) + _FIXED_NODES)
        del self._booting[wanted:]
        while len(self._booting) < wanted:
            self._booting.append(f"{POOL}-{next(self._numbers)}")
            self._after(_BOOT_SECONDS, self._boot, self._booting[-1])
        if self._size() != before:
            self._did(call)
            self.resizes += 1
        self._report_pool()

    def _ask(self, action, name, to):
        self.asked.append({"action": action, "name": name, "to": to, "at": time.time()})
        return self.asked[-1]

    def _did(self, call):
        self.done.append(call)

    def _fails(self, *what):
        return Random(f"{self._seed}/{what}").random() < _FAILURE_RATE

    def _after(self, seconds, work, *arguments):
        heapq.heappush(
            self._timers, (time.monotonic() + seconds, next(self._numbers), partial(work, *arguments))
        )

    def _report(self, kind, data):
        self.version += 1
        data = data | {"version": self.version}
        self.outbox.add(kind, data)
        return data

    def _change(self, name, **fields):
        record = self.workloads.get(name, {"name": name, "uid": name}) | fields
        self.workloads[name] = self._report("workload.observed", record)

    def _arrivals(self, tick):
        self.probes[f"probe-{tick}"] = [time.monotonic(), None]
        self._change(f"probe-{tick}", **_PROBE)
        chance, weights = self._demand, [weight for weight, _ in _KINDS.values()]
        kinds = chance.choices(list(_KINDS), weights, k=chance.random() < _ARRIVAL_CHANCE)
        for number, kind in enumerate(kinds + ["job"] * _SPIKE * (tick % _SPIKE_TICKS == 0)):
            name = f"{kind}-{tick}-{number}"
            self._change(name, **{"migratable": True} | _KINDS[kind][1])
            self._after(_LIFETIME * chance.uniform(0.5, 1.5), self._leave, name)
        if chance.random() < _TRAINING_CHANCE:
            self._add_training(tick)
        if tick % _SHARD_TICKS == 0:
            self._change(name := f"shard-{tick}", **_SHARD)
            self._after(_LIFETIME, self._leave, name)
        if tick % _SPIKE_TICKS == 0:
            self._report_quota("shop", max={"cpu": _SHOP_MAX[tick // _SPIKE_TICKS % len(_SHOP_MAX)]})

    def _add_training(self, tick):
        """A gang's members arrive together and leave together."""
        chance, weights = self._demand, [weight for weight, *_ in _TRAININGS.values()]
        [kind] = chance.choices(list(_TRAININGS), weights)
        _, members, gpus, gang = _TRAININGS[kind]
        fields = {
            "requests": {"cpu": 0.5, "memory": "1Gi", "gpu": gpus},
            "project": ("red", "blue")[(tick // _TURN_TICKS + (chance.random() > _BUSY_SHARE)) % 2],
            "priority": chance.choice(_PRIORITIES),
            "preempts": chance.random() < _PREEMPTING_SHARE,
            "preemptible": chance.random() < _PREEMPTIBLE_SHARE,
            "migratable": chance.random() < 0.5,
        }
        if gang:
            fields["gang"] = gang | {"name": f"{kind}-{tick}"}
        lifetime = _LIFETIME * chance.uniform(0.5, 1.5)
        for number in range(members):
            self._change(name := f"{kind}-{tick}-{number}", **fields)
            self._after(lifetime, self._leave, name)

    def _ask_for_the_node_of(self, shard):
        if self.loaded and shard in self.workloads:
            self._change(name := f"large-{shard}", selector={"host": self.workloads[shard]["node"]}, **_LARGE)
            self._after(_LIFETIME, self._leave, name)

    def _leave(self, name):
        if self.loaded and name in self.workloads and name not in self._victims:
            self._remove(name)

    def _remove(self, name):
        del self.workloads[name]
        self._report("workload.removed", {"name": name, "uid": name})

    def _end(self, name, requeued):
        self._victims.remove(name)
        if requeued:
            self._after(_LIFETIME, self._leave, name)
            waiting = {
                key: value for key, value in self.workloads[name].items() if key not in ("node", "devices")
            }
            self.workloads[name] = self._report("workload.observed", waiting)
        else:
            self._remove(name)

    def _wish(self, name, cpu):
        if self.loaded and name in self.workloads:
            self._change(name, requests=self.workloads[name]["requests"] | {"cpu": cpu})

    def _land(self, name, move_id, to, devices):
        if name not in self.workloads:
            return
        if self._fails(name, to):
            self._failed_moves[name] = {"id": move_id, "outcome": "failed", "reason": "it did not arrive"}
            self.outbox.add("move.finished", self._failed_moves[name])
            self._change(name, migrating=False)
        else:
            self._change(name, migrating=False, node=to, devices=devices)

    def _boot(self, name):
        if name in self._booting:
            self._booting.remove(name)
            self._add_node(name, pool=POOL)

    def _add_node(self, name, **fields):
        self.nodes[name] = self._report("node.observed", {"name": name, **_MACHINE, **fields})

    def _report_quota(self, name, **fields):
        quota = {"name": name, "projects": [name]} | _QUOTAS[name] | fields
        self.quotas[name] = self._report("quota.observed", quota)

    def _size(self):
        return len(self.nodes) - _FIXED_NODES + len(self._booting)

    def _report_pool(self):
        pool = {"name": POOL, "max": 4, "template": _MACHINE, "size": self._size()}
        self._pool = self._report("pool.observed", pool)
