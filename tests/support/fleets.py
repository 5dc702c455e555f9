"""Short ways to write nodes, workloads and pools, and a fleet that runs without servers."""

from datetime import UTC, datetime, timedelta

from msgspec.structs import asdict, replace

from dunnage.engine.planners import Plan
from dunnage.engine.planners.autoscaler import Autoscaler
from dunnage.engine.planners.descheduler import Descheduler, plan_drains
from dunnage.engine.planners.maintenance import plan_maintenance
from dunnage.engine.planners.overcommit import plan_overcommit
from dunnage.engine.planners.packleft import plan_pack_left
from dunnage.engine.planners.scheduler import Scheduler
from dunnage.engine.rules import Refused, judge
from dunnage.engine.rules.ledger import Ledger
from dunnage.engine.rules.pool_size import size_of
from dunnage.engine.state import State
from dunnage_schemas.base import as_reported
from dunnage_schemas.claims import Volume
from dunnage_schemas.codec import convert
from dunnage_schemas.constraints import NAME_KEY
from dunnage_schemas.inbound import MoveFinish, MoveStart, NodeRemoval, PoolConfirmation, WorkloadRemoval
from dunnage_schemas.model import CapacityReservation, Metric, Node, Pool, Quota, Workload
from dunnage_schemas.policy import Policy
from dunnage_schemas.proposals import AtomicPlan, Place, PlanMove

START = datetime(2026, 1, 1, tzinfo=UTC)
GI = 2**30
USE = "cpu_used_pct"


def _amounts(**amounts):
    return {name: amount for name, amount in amounts.items() if amount is not None}


def node(name, cpu=10, memory=None, gpu=None, **fields):
    capacity = _amounts(cpu=cpu, memory=memory)
    return convert({"name": name, "capacity": capacity, "devices": _amounts(gpu=gpu), **fields}, Node)


def nodes(count, **fields):
    return [node(f"n{number + 1}", **fields) for number in range(count)]


def workload(name, cpu=1, memory=None, gpu=None, on=None, **fields):
    requests = _amounts(cpu=cpu, memory=memory, gpu=gpu)
    return convert({"name": name, "requests": requests, "node": on, **fields}, Workload)


def vm(name, cpu, on, **fields):
    return workload(name, cpu, on=on, migratable=True, **fields)


def pool(name="general", cpu=10, template=None, **fields):
    return convert(
        {"name": name, "max": 10, "template": template or {"capacity": {"cpu": cpu}}, **fields}, Pool
    )


def volume(name, size="100Gi", on=None, **fields):
    """`on` is a node's name, or the labels of the nodes that can use it."""
    labels = {NAME_KEY: on} if isinstance(on, str) else on or {}
    term = [{"key": key, "values": [value]} for key, value in labels.items()]
    rules = [{"anyOf": [term]}] if term else []
    return convert({"name": name, "capacity": {"storage": size}, "nodeAffinity": rules, **fields}, Volume)


def volume_claim(name, size="10Gi", **fields):
    return {"name": name, "requests": {"storage": size}, **fields}


def device_claim(name, *selectors, count=1, **fields):
    return {"name": name, "requests": [{"name": "gpu", "selectors": selectors, "count": count}], **fields}


def quota(name, **fields):
    """Its one project has its name."""
    return convert({"name": name, "projects": [name], **fields}, Quota)


def reservation(name="launch", cpu=1, memory=None, gpu=None, project="shop", **fields):
    requests = _amounts(cpu=cpu, memory=memory, gpu=gpu)
    return convert({"name": name, "project": project, "requests": requests, **fields}, CapacityReservation)


def gang(name, size, cpu=1, *, least=None, key=None, **fields):
    """The members NAME0, NAME1 and so on."""
    spec = {"name": name, "min": least or size, "topologyKey": key}
    return [workload(f"{name}{number}", cpu, gang=spec, **fields) for number in range(size)]


def policy(**fields):
    return convert(fields, Policy)


def anti(name="g", most=1):
    return {"name": name, "policy": "anti-affinity", "maxPerNode": most}


def flat(things):
    return [one for thing in things for one in (flat(thing) if isinstance(thing, list) else [thing])]


def moved(plan):
    return [(one.workload, one.source, one.to) for one in plan.actions if isinstance(one, PlanMove)]


class Fleet:
    """A state, its log, a clock, every planner, and a platform that does as it is told."""

    def __init__(self, *events):
        self.state, self.now, self.facts = State(), START, []
        self.scheduler, self.autoscaler = Scheduler(), Autoscaler(overcommitting=True)
        self.descheduler, self.ledger = Descheduler(), Ledger(START, expire_every=timedelta())
        self._booted = 0
        self.see(*events)

    def see(self, *events, **envelope):
        """Judge events as the ledger does, and return the types of their facts."""
        before = len(self.facts)
        if envelope:
            self.facts += [
                fact
                for event in flat(events)
                for fact in judge.observe(self.state, event, self.now, **envelope)
            ]
        self.facts += self.ledger.judge(self.state, self.now, [] if envelope else flat(events)).facts
        return [fact.TYPE for fact in self.facts[before:]]

    def accept(self, *proposals):
        facts, refusals = self.ledger.judge(self.state, self.now, proposals=flat(proposals))
        self.facts += facts
        if refusals:
            raise Refused(refusals[0])

    def carry_out(self, plan):
        self.accept(plan.actions)
        self.see()
        return plan

    def wait(self, **duration):
        self.now += timedelta(**duration)
        return self.see()

    def schedule(self):
        actions = []
        while planned := self.carry_out(self.scheduler.plan(self.state, self.now)).actions:
            actions += planned
        return actions

    def schedule_at_once(self):
        """Propose all placements that the scheduler would make as one atomic plan."""
        planned = self.scheduler.plan(self.state, self.now).actions
        if planned and all(isinstance(action, Place) for action in planned):
            self.accept(AtomicPlan(actions=tuple(planned), reason="they belong together"))

    def deschedule(self):
        return self.carry_out(self.descheduler.plan(self.state, self.now))

    def drain(self):
        return self.carry_out(plan_drains(self.state, self.now))

    def maintain(self):
        """One pass of the drains and of the maintenance, as the descheduler takes it."""
        drains = plan_drains(self.state, self.now)
        turns = plan_maintenance(self.state, self.now, drains)
        return self.carry_out(Plan(drains.actions + turns.actions, drains.obstacles | turns.obstacles))

    def scale(self):
        return self.carry_out(self.autoscaler.plan(self.state, self.now))

    def overcommit(self):
        return self.carry_out(plan_overcommit(self.state, self.now))

    def pack_left(self):
        return self.carry_out(plan_pack_left(self.state))

    def confirm(self):
        """Report each placement and grant as done."""
        for name in sorted(self.state.flagged.of("placed") | self.state.flagged.of("granted")):
            self.see(as_reported(self.state.workloads[name], Workload))

    def start_moves(self):
        self.see([MoveStart(id=move.id) for move in self.state.active_moves()])

    def replace_movers(self):
        """For each running move by replacement, end the workload and report a new one like it."""
        for move in self.state.active_moves():
            old = self.state.workloads.get(move.workload)
            if move.state == "running" and old and old.lineage and old.node and not move.successor:
                new = replace(as_reported(old, Workload), name=f"after-{move.id}", node=None, ending=False)
                self.see(WorkloadRemoval(name=old.name), new)

    def end_victims(self, *, requeue=False):
        """Remove the evicted workloads, or report them as waiting again. Returns their names."""
        names = sorted(self.state.flagged.of("evicted"))
        for victim in [as_reported(self.state.workloads[name], Workload) for name in names]:
            waiting = replace(victim, node=None, devices={}, ending=False)
            self.see(waiting if requeue else WorkloadRemoval(name=victim.name))
        return names

    def finish_moves(self, outcome="succeeded"):
        for move in self.state.active_moves():
            self.see(MoveFinish(id=move.id, outcome=outcome))

    def measure(self, use, **nodes):
        """Report each workload's CPU use in percent, and each node's as their sum unless it is given."""
        used = dict.fromkeys(self.state.nodes, 0.0)
        for name, one in self.state.workloads.items():
            if one.node in used and name in use:
                used[one.node] += use[name] * one.requests["cpu"] / self.state.nodes[one.node].capacity["cpu"]
        self.see(
            [Metric(name=USE, value=value, workload=name) for name, value in use.items()],
            [
                Metric(name=USE, value=value, node=name)
                for name, value in (used | nodes).items()
                if value is not None
            ],
        )

    def provide(self, **fields):
        """Bring up the nodes that pools were asked for, and take away those that they were told to remove."""
        self.see([NodeRemoval(name=name) for name, one in sorted(self.state.nodes.items()) if one.removing])
        for name, record in sorted(self.state.pools.items()):
            for _ in record.launches:
                self._booted += 1
                self.see(
                    replace(
                        Node(**asdict(record.template), name=f"{name}-{self._booted}", pool=name), **fields
                    )
                )
            self.see(PoolConfirmation(pool=name, size=self.size(name)))

    def cycle(self, minutes=1):
        """Let every worker act once and the platform finish everything. Returns the actions."""
        actions = self.overcommit().actions + self.schedule()
        self.confirm()
        self.end_victims(requeue=True)
        for step in (self.drain, self.deschedule, self.scale, self.pack_left):
            actions += step().actions
        self.finish_moves()
        self.provide()
        self.wait(minutes=minutes)
        return actions

    def where(self, name=None):
        placed = {name: one.node for name, one in self.state.workloads.items()}
        return placed if name is None else placed[name]

    def reserved(self, name, resource="cpu"):
        """In cores, devices or Gi."""
        return self.state.accounts.of(name).reserved.get(resource, 0) / (GI if resource == "memory" else 1000)

    def size(self, name="general"):
        return size_of(self.state, self.state.pools[name])

    def logged(self, event_type):
        return [fact for fact in self.facts if event_type == fact.TYPE]
