"""Judges the evidence of a chaos run. It reads plain JSON, and shares no code with Dunnage.

Run it alone with `python tests/chaos/checker.py FOLDER/FLEET`. docs/chaos.md describes the files.
"""

import json
import re
import sys
from collections import Counter, defaultdict
from dataclasses import dataclass, field, fields
from datetime import datetime
from fractions import Fraction
from functools import cache
from hashlib import sha256
from math import ceil, floor, inf
from pathlib import Path
from typing import NamedTuple

OVERBOOKED, LOST, APPLIED_TWICE = "overbooked", "event lost", "event applied twice"
DONE_TWICE, UNDECIDED = "action done twice", "action never decided"
BROKEN_LOG, REDIS_DIFFERS, PLATFORM_DIFFERS = "broken log", "Redis differs", "platform differs"
UNNOTICED, PHANTOM, WRONG_TIME = "damage unnoticed", "fact never stored", "wrong time"
BROKEN_GANG, OVER_QUOTA = "broken gang", "over quota"
IN_VAIN, WRONG_VICTIM, GUARANTEE_TAKEN = "eviction in vain", "wrong victim", "guarantee taken"
TOO_LITTLE = "too little load"
# The facts that give a workload room which it did not have.
_ADMISSIONS = ("workload.placed", "workload.granted", "hold.taken", "move.planned")
# From this priority on, a workload may take guaranteed room.
_CRITICAL = 2_000_000_000
# A fact is stored late if its ledger is paused or cut off meanwhile. The least skew of a clock is 90 s.
_MOST_SECONDS_OFF = 45

_UNITS = {"": 1, "m": Fraction(1, 1000)} | {f"{one}i": 1024**power for power, one in enumerate("KMGTPE", 1)}


class Finding(NamedTuple):
    kind: str
    revision: int
    detail: str

    def __str__(self):
        return f"{self.kind} at revision {self.revision}: {self.detail}"


@dataclass
class Evidence:
    """One fleet's. Each list is a JSON Lines file in the order of happening, and each dict a JSON file."""

    log: list
    acknowledged: list
    asked: list
    done: list
    # Readings of Redis, each with the fields that differ from the one before. The last is of the end.
    redis: list
    platform: dict
    # How many of each action the platform must have carried out, and of each trouble must have been met.
    least: dict
    # The revision and the digest of each event that a plain subscriber heard.
    heard: list = field(default_factory=list)
    # Each loss of the log: its `last` revision, whether `status` said that the fleet had `stopped`, how many
    # calls were `asked` and where `redis` stood before and after a wait, and where the log was `resumed`.
    losses: list = field(default_factory=list)

    def write(self, folder):
        folder.mkdir(exist_ok=True)
        for name, value in vars(self).items():
            if isinstance(value, list):
                (folder / f"{name}.jsonl").write_text("".join(json.dumps(line) + "\n" for line in value))
            else:
                (folder / f"{name}.json").write_text(json.dumps(value))

    @classmethod
    def read(cls, folder):
        return cls(
            *(
                [json.loads(line) for line in (folder / f"{one.name}.jsonl").read_text().splitlines()]
                if one.type is list
                else json.loads((folder / f"{one.name}.json").read_text())
                for one in fields(cls)
            )
        )


@cache
def amount(written):
    number, unit = re.fullmatch(r"([0-9.]+)([A-Za-z]*)", str(written)).groups()
    return Fraction(number) * _UNITS[unit]


def receipt_of(event):
    named = json.dumps([event["source"], event["id"]], separators=(",", ":"), ensure_ascii=False)
    return sha256(named.encode()).hexdigest()[:32]


def digest(event):
    return sha256(json.dumps([event["type"], event["data"]], sort_keys=True).encode()).hexdigest()[:16]


def charges(workload):
    """What a workload or a reservation takes up, by node and then by resource or single device.

    An expected workload takes up nothing, since its hold does.
    """
    has = workload.get("held") or workload.get("reserved") or workload["requests"]
    if (node := workload.get("node")) and workload.get("state") != "expected":
        for resource, written in has.items():
            yield node, resource, amount(written)
            for number in workload.get("devices", {}).get(resource, ()):
                yield node, (resource, number), min(amount(written), 1)


def total(occupants):
    """What workloads and reservations take up together, by resource or single device."""
    summed = Counter()
    for occupant in occupants:
        for _, resource, taken in charges(occupant):
            summed[resource] += taken
    return summed


def limit(node, resource):
    devices = node.get("devices", {})
    if isinstance(resource, tuple):
        return int(resource[1] < devices.get(resource[0], 0))
    if resource in devices:
        return devices[resource]
    ratio = amount(node.get("overcommit", {}).get(resource, 1))
    return Fraction(floor(amount(node["capacity"].get(resource, 0)) * ratio * 1000), 1000)


def _action(action, name, to):
    """What is done, to which object, and a comparable form of the outcome."""
    if action == "grant":
        to = {resource: str(amount(written)) for resource, written in to.items()}
    return (action, name), json.dumps(to, sort_keys=True)


def _decisions(kind, fact):
    match kind:
        case "workload.placed":
            yield _action("start", fact["workload"], fact["node"])
        case "workload.granted":
            yield _action("grant", fact["workload"], fact["reserved"])
        case "workload.evicted":
            yield _action("evict", fact["workload"], fact["node"])
        case "move.started":
            yield _action("move", fact["workload"], [fact["id"], fact["from"], fact["to"]])
        case "pool.resized":
            yield _action("resize", fact["pool"], fact["target"])
            yield from (_action("remove", node, None) for node in fact["remove"])


def _gang(workload):
    return (workload.get("project"), workload["gang"]["name"]) if workload.get("gang") else None


def _cause(reservation):
    """Why room is being freed, or None for any other reservation."""
    return reservation.get("freeing", {}).get("cause")


def _is_leaving(workload):
    """Whether its room may be counted on. An overdue workload has been ending for too long."""
    return workload.get("ending") and not workload.get("overdue")


class Eviction(NamedTuple):
    revision: int
    # The record as it was before the eviction.
    victim: dict
    # The room that was reserved for the taker.
    room: dict
    # What the victim's quota had before the eviction, leaving out what was ending.
    used: Counter


class Contention:
    """Checks the rules of gangs, quotas and evictions on the tables that a fold keeps.

    A plan or a preemption takes several facts, so each is judged once the last of those is logged.
    """

    def __init__(self, tables):
        self._tables = tables
        # The evictions, and a member of each gang with its placement's revision, that are not judged yet.
        self._evictions, self._starting = [], {}
        # What the workload of the present fact had before it.
        self._had = None
        self._counts, self._started_gangs, self._waiting_gangs = Counter(), set(), set()

    def counts(self):
        gangs = {"gangs started": len(self._started_gangs), "gangs kept waiting": len(self._waiting_gangs)}
        counted = ("evictions", "reclaims", "gangs evicted", "victims given up on", "waits for a quota")
        counted += tuple(f"{cause} rooms" for cause in ("eviction", "move", "queue"))
        counted += ("moves aside", "starts after moves")
        return Counter({what: self._counts[what] for what in counted} | gangs)

    def before(self, kind, fact, revision):
        """Take note of a fact while the tables do not show it yet."""
        name, changes = fact.get("workload"), fact.get("changes", {})
        for key, record in changes.get("workloads", {}).items():
            if record and record.get("overdue") and not self._tables["workloads"].get(key, {}).get("overdue"):
                self._counts["victims given up on"] += 1
        if kind == "workload.evicted":
            yield from self._note_eviction(self._tables["workloads"][name], fact.get("for"), revision)
        if kind == "room.reserved":
            causes = {_cause(room) for room in changes["reservations"].values() if room}
            self._counts.update(f"{cause} rooms" for cause in causes)
        rooms = self._tables["reservations"].values()
        if kind == "move.planned":
            self._counts["moves aside"] += any(
                name in room.get("freeing", {}).get("movers", ()) for room in rooms
            )
        if kind == "workload.placed":
            own = (room for room in rooms if room["name"] == name and room.get("node") == fact["node"])
            self._counts["starts after moves"] += "move" in map(_cause, own)
        if kind == "workload.unschedulable":
            self._counts["waits for a quota"] += "over its max" in fact["reason"]
        self._had = total(self._of_name(name)) if kind in _ADMISSIONS else None

    def after(self, kind, fact, revision):
        workload = self._tables["workloads"].get(fact.get("workload"), {})
        if kind in _ADMISSIONS:
            yield from self._check_admission(kind, fact, revision)
        if gang := _gang(workload):
            if kind == "workload.placed":
                self._starting[gang] = workload, revision
            elif kind == "workload.unschedulable" and len(self._members(gang)) >= workload["gang"]["min"]:
                self._waiting_gangs.update([] if self._running(gang) else [gang])
        reservations = self._tables["reservations"].values()
        if self._starting and not any(room.get("purpose") == "plan" for room in reservations):
            while self._starting:
                yield from self._check_start(*self._starting.popitem()[1])
        if self._evictions:
            named = {name for room in reservations for name in room.get("freeing", {}).get("victims", ())}
            victims = filter(None, map(self._tables["workloads"].get, named))
            if all(victim.get("eviction") for victim in victims):
                yield from self._check_preemption(revision)
                self._evictions = []

    def _occupants(self):
        return (*self._tables["workloads"].values(), *self._tables["reservations"].values())

    def _of_name(self, name):
        """A workload's record and its hold, which are what it has as far as a quota's max goes."""
        rooms = (room for room in self._tables["reservations"].values() if room["name"] == name)
        return [
            each
            for each in (self._tables["workloads"].get(name), *rooms)
            if each and _counts_toward_max(each)
        ]

    def _members(self, gang):
        return [workload for workload in self._tables["workloads"].values() if _gang(workload) == gang]

    def _running(self, gang):
        return [member for member in self._members(gang) if member.get("node") and not member.get("ending")]

    def _quotas(self, workload):
        """Every quota that names a project limits it. The first by name gives it its guarantee."""
        quotas = (quota for _, quota in sorted(self._tables["quotas"].items()))
        return [quota for quota in quotas if workload.get("project") in quota["projects"]]

    def _quota(self, workload):
        return next(iter(self._quotas(workload)), {})

    def _in_quota(self, quota):
        return [each for each in self._occupants() if each.get("project") in quota.get("projects", ())]

    def _lacks(self, node, resources, is_counted):
        """Yield each of the resources of which a node has too little for the occupants that are counted."""
        taken = total(each for each in self._occupants() if each.get("node") == node and is_counted(each))
        record = self._tables["nodes"].get(node, {"capacity": {}})
        return (resource for resource in resources if taken[resource] > limit(record, resource))

    def _check_admission(self, kind, fact, revision):
        """Only an increase counts, since a max may have been lowered below what is used."""
        name, own = fact["workload"], self._of_name(fact["workload"])
        more = total(own) - self._had
        for quota in self._quotas(own[0]) if more else ():
            used = total(filter(_counts_toward_max, self._in_quota(quota)))
            for resource, most in quota.get("max", {}).items():
                if more[resource] and used[resource] > amount(most):
                    detail = f"{name} takes {quota['name']} to {float(used[resource]):g} {resource} of {most}"
                    yield Finding(OVER_QUOTA, revision, detail)
        node = fact.get("to") or fact.get("node")
        rooms = self._tables["reservations"].values()
        kept = total(room for room in rooms if room.get("node") == node and _cause(room) == "eviction")
        if kind == "move.planned":
            more = total(room for room in rooms if room["name"] == name)
        for resource in self._lacks(node, kept & more, _is_staying) if kept else ():
            yield Finding(IN_VAIN, revision, f"{name} takes {resource} that was freed on {node} for another")

    def _check_start(self, member, revision):
        gang, running = member["gang"], self._running(_gang(member))
        self._started_gangs.add(_gang(member))
        if len(running) < gang["min"]:
            yield Finding(
                BROKEN_GANG, revision, f"{gang['name']} starts with {len(running)} of {gang['min']}"
            )
        if key := gang.get("topologyKey"):
            domains = {self._tables["nodes"][each["node"]].get("labels", {}).get(key) for each in running}
            if len(domains) > 1 or None in domains:
                yield Finding(BROKEN_GANG, revision, f"{gang['name']} does not start in one {key}")

    def _note_eviction(self, victim, taker, revision):
        name, rooms = victim["name"], self._tables["reservations"].values()
        self._counts["evictions"] += 1
        if victim.get("eviction"):
            yield Finding(DONE_TWICE, revision, f"{name} is evicted while it is ending")
        if victim.get("daemon") or not victim.get("preemptible", True):
            yield Finding(WRONG_VICTIM, revision, f"{name} is not preemptible")
        if taker is None:
            if not _gang(victim) or len(self._running(_gang(victim))) >= victim["gang"]["min"]:
                yield Finding(IN_VAIN, revision, f"{name} is evicted for nobody, and has no gang that failed")
        elif room := next((room for room in rooms if room["name"] == taker and _cause(room)), None):
            if not self._tables["workloads"][taker].get("preempts"):
                yield Finding(
                    WRONG_VICTIM, revision, f"{name} is evicted for {taker}, which does not preempt"
                )
            used = total(filter(_counts_toward_guarantee, self._in_quota(self._quota(victim))))
            self._evictions.append(Eviction(revision, victim, room, used))
        else:
            yield Finding(IN_VAIN, revision, f"{name} is evicted for {taker}, for which no room is reserved")

    def _check_preemption(self, revision):
        rooms = {eviction.room["name"]: eviction.room for eviction in self._evictions}
        if gang := _gang(taker := self._evictions[0].room):
            reservations = self._tables["reservations"].values()
            rooms |= {room["name"]: room for room in reservations if _cause(room) and _gang(room) == gang}
            if len(rooms) + len(self._running(gang)) < taker["gang"]["min"]:
                yield Finding(IN_VAIN, revision, f"too few of the gang {gang[1]} have room")
        for name, room in rooms.items():
            for resource in self._lacks(room["node"], total([room]), lambda each: not _is_leaving(each)):
                yield Finding(IN_VAIN, revision, f"{name} would still lack {resource} on {room['node']}")
        # A gang's members go together, so they are all judged by what their quota had before the first.
        first_of_gang = {}
        for eviction in self._evictions:
            gang = _gang(eviction.victim)
            first = first_of_gang.setdefault(gang, eviction) if gang else eviction
            yield from self._check_victim(eviction, first.used, rooms)
        for gang, first in first_of_gang.items():
            left, least = len(self._running(gang)), first.victim["gang"]["min"]
            self._counts["gangs evicted"] += not left
            if 0 < left < least:
                yield Finding(BROKEN_GANG, revision, f"{gang[1]} is left with {left} of {least}")

    def _check_victim(self, eviction, used, rooms):
        revision, victim, taker, _ = eviction
        ours, theirs = taker.get("priority", 0), victim.get("priority", 0)
        quota, about = self._quota(victim), f"{victim['name']} is evicted for {taker['name']}"
        if quota == self._quota(taker) or max(ours, theirs) >= _CRITICAL:
            if theirs >= ours:
                yield Finding(WRONG_VICTIM, revision, f"{about}, whose priority is no higher")
            return
        freed, is_owed = total([victim]), self._is_within_guarantee(list(rooms.values()))
        guaranteed = {name: amount(each) for name, each in quota.get("guaranteed", {}).items() if freed[name]}
        left = eviction.used - freed
        if guaranteed and all(used[name] <= owed for name, owed in guaranteed.items()):
            yield Finding(GUARANTEE_TAKEN, revision, f"{about}, though {quota['name']} borrows nothing")
        elif guaranteed and not is_owed and all(left[name] < owed for name, owed in guaranteed.items()):
            detail = f"{about}, which borrows, and {quota['name']} is left with less than its guarantee"
            yield Finding(GUARANTEE_TAKEN, revision, detail)
        elif not is_owed and (theirs > ours or (theirs == ours and not (quota and self._quota(taker)))):
            yield Finding(WRONG_VICTIM, revision, f"{about}, which neither outranks it nor is owed the room")
        else:
            self._counts["reclaims"] += bool(quota) and theirs >= ours

    def _is_within_guarantee(self, rooms):
        """Whether some takers ask for something guaranteed, and their quota then borrows none of it."""
        quota, asked = self._quota(rooms[0]), total(rooms)
        running = (each for each in self._in_quota(quota) if "purpose" not in each and not each.get("ending"))
        used = total(running) + asked
        within = [
            used[name] <= amount(owed) for name, owed in quota.get("guaranteed", {}).items() if asked[name]
        ]
        return bool(within) and all(within)


def _counts_toward_max(occupant):
    """A victim counts until it is gone, and a workload that moves counts once."""
    return occupant.get("purpose") in (None, "hold")


def _counts_toward_guarantee(occupant):
    """Room that is on its way counts. Room that the queue keeps may never come, so it does not."""
    return not _is_leaving(occupant) and occupant.get("purpose") != "move" and _cause(occupant) != "queue"


def _is_staying(occupant):
    """Whether it is to share its node with the workloads for which victims were evicted there."""
    return not occupant.get("ending") and _cause(occupant) in (None, "eviction")


class Fold:
    """The state after each fact, and what the log has said on the way."""

    def __init__(self):
        self.revision = 0
        self.tables = defaultdict(dict)
        # For each action on an object, its outcomes with their revisions, oldest first.
        self.decided = defaultdict(list)
        # The revisions that applied each event, by its receipt or by the name that it had refused.
        self.applied = defaultdict(list)
        # Every version that each object has had. A removed one ends in None, since no name is used again.
        self.versions = defaultdict(list)
        # The inbox position of each fact, by its revision.
        self.positions = {}
        # Room that is being freed is charged on top of its victims, so it is kept apart from the rest.
        self._reserved, self._being_freed = defaultdict(Counter), defaultdict(Counter)
        self._contention = Contention(self.tables)

    def contention(self):
        """How often each thing has happened that takes a fleet with too little room."""
        return self._contention.counts()

    def apply(self, kind, fact, revision):
        self.revision = revision
        self.positions[revision] = fact.get("inbox", 0)
        changes = fact.get("changes", {})
        yield from self._decide(kind, fact)
        yield from self._contention.before(kind, fact, revision)
        touched = set(changes.get("nodes", ()))
        for table, records in changes.items():
            for key, record in records.items():
                if table in ("workloads", "reservations"):
                    touched |= self._charge(self.tables[table].get(key), -1) | self._charge(record, 1)
                    yield from self._check_devices(record)
                if table in ("workloads", "nodes", "pools", "quotas"):
                    yield from self._check_version(table, key, record)
                if table == "receipts" and record is not None:
                    self.applied[key].append(self.revision)
                if record is None:
                    self.tables[table].pop(key, None)
                else:
                    self.tables[table][key] = record
        if explanation := fact.get("explanation"):
            self.tables["explanations"][explanation["workload"]] = explanation
        if kind == "request.refused":
            self.applied[fact["name"]].append(self.revision)
        for name in sorted(touched):
            yield from self._check_room(name)
        yield from self._contention.after(kind, fact, revision)

    def _found(self, kind, detail):
        return Finding(kind, self.revision, detail)

    def _decide(self, kind, fact):
        before = self.tables["workloads"].get(fact.get("workload"), {})
        if kind == "workload.placed" and before.get("node"):
            yield self._found(DONE_TWICE, f"{before['name']} is placed while it is on {before['node']}")
        if kind == "move.planned" and before.get("move"):
            yield self._found(DONE_TWICE, f"{before['name']} is moved during its move {before['move']}")
        if kind == "workload.granted" and before.get("reserved") == fact["reserved"]:
            yield self._found(DONE_TWICE, f"{before['name']} is granted what it has")
        for subject, to in _decisions(kind, fact):
            if subject[0] in ("move", "remove") and any(to == was for was, _ in self.decided[subject]):
                yield self._found(DONE_TWICE, f"{' '.join(subject)} is decided again")
            if subject[0] == "remove" and self._reserved[subject[1]] + self._being_freed[subject[1]]:
                yield self._found(OVERBOOKED, f"{subject[1]} is removed while it is in use")
            self.decided[subject].append((to, self.revision))

    def _charge(self, workload, sign):
        charged = list(charges(workload)) if workload else []
        for node, resource, taken in charged:
            (self._being_freed if _cause(workload) else self._reserved)[node][resource] += sign * taken
        return {node for node, _, _ in charged}

    def _check_devices(self, workload):
        node = self.tables["nodes"].get((workload or {}).get("node"), {})
        for resource in node.get("devices", ()):
            wanted = ceil(amount(workload["requests"].get(resource, 0)))
            if len(workload.get("devices", {}).get(resource, ())) != wanted:
                yield self._found(OVERBOOKED, f"{workload['name']} does not hold {wanted} of {resource}")

    def _check_room(self, name):
        """The platform runs only what it is told to, so not even an observation may overload a node."""
        node = self.tables["nodes"].get(name, {"capacity": {}})
        for resource, taken in self._reserved[name].items():
            if taken > (most := limit(node, resource)):
                yield self._found(OVERBOOKED, f"{name} holds {float(taken):g} {resource} of {float(most):g}")

    def _check_version(self, table, name, record):
        had, version = self.versions[table, name], record and record.get("version", 0)
        if had and record and (had[-1] is None or version < had[-1]):
            was = "its removal" if had[-1] is None else f"version {had[-1]}"
            yield self._found(APPLIED_TWICE, f"{name} goes back to version {version} after {was}")
        had.append(version)


def _by_revision(log):
    return {int(event["id"]): event for event in reversed(log)}


def _fold_log(fold, log, losses):
    """A revision may have been delivered several times, but never with another content.

    A recovered log goes on from a later revision, and from the same state.
    """
    events, skips = _by_revision(log), {(loss["last"], loss.get("resumed")) for loss in losses}
    for event in log:
        if events[int(event["id"])] != event:
            yield Finding(BROKEN_LOG, int(event["id"]), "two different facts have this revision")
    for revision, event in sorted(events.items()):
        if revision != fold.revision + 1 and (fold.revision, revision) not in skips:
            yield Finding(BROKEN_LOG, fold.revision + 1, "the log lacks it")
        yield from fold.apply(event["type"], event["data"], revision)


def _check_losses(log, losses):
    """From a loss until the recovery, nothing may be decided, carried out or overwritten."""
    for loss in losses:
        last, resumed = loss["last"], loss.get("resumed", inf)
        (redis_before, redis_after), (asked_before, asked_after) = loss["redis"], loss["asked"]
        for wrong, detail in (
            (not loss["stopped"], "`status` did not say that the fleet is stopped"),
            (any(last < int(event["id"]) < resumed for event in log), "facts were logged"),
            (asked_after > asked_before, "the platform was called"),
            ((redis_after or 0) < (redis_before or 0), f"Redis went back to revision {redis_after}"),
            (resumed <= last, f"the log went on from revision {resumed}"),
        ):
            if wrong:
                yield Finding(UNNOTICED, last, f"after the fault `{loss['fault']} log`, {detail}")


def _check_heard(log, heard):
    stored = {(int(event["id"]), digest(event)) for event in log}
    for revision, _ in sorted(set(map(tuple, heard)) - stored):
        yield Finding(PHANTOM, revision, "a plain subscriber heard a fact that the log does not have")


def _check_times(log, losses):
    """A recovered log opens with a fact that has the time of the last one before the loss."""
    openings = {loss.get("resumed") for loss in losses}
    for event in log:
        off = (
            datetime.fromisoformat(event["time"]) - datetime.fromisoformat(event["stored"])
        ).total_seconds()
        if (off if int(event["id"]) in openings else abs(off)) > _MOST_SECONDS_OFF:
            yield Finding(WRONG_TIME, int(event["id"]), f"its time is {off:+.0f} s from the true one")


def _check_events(fold, acknowledged):
    for ack in acknowledged:
        event, data = ack["event"], ack["event"]["data"]
        kind, _, verb = event["type"].partition(".")
        marks = [receipt_of(event)] if "id" in event else []
        # Each time that it is applied, a request about an unknown workload is refused by name.
        marks += [data["workload"]] if event["type"] == "cancel.requested" else []
        missing = not all(fold.applied.get(mark) for mark in marks)
        if verb == "observed" and not ack["overtaken"]:
            missing |= data["version"] not in fold.versions.get((f"{kind}s", data["name"]), ())
        if verb == "removed":
            missing |= data["name"] in fold.tables[f"{kind}s"]
        if missing:
            passed = (at for at, inbox in fold.positions.items() if inbox >= ack.get("sequence", 1e99))
            yield Finding(LOST, next(passed, fold.revision), f"the log lacks {json.dumps(event)}")
    for mark, revisions in fold.applied.items():
        if len(revisions) > 1:
            yield Finding(APPLIED_TWICE, revisions[1], f"{mark} was already applied at {revisions[0]}")


def _check_actions(fold, asked, done):
    """A call may be repeated. But each effect needs a decision of its own, later than the last effect's."""
    for call in asked:
        subject, to = _action(call["action"], call["name"], call["to"])
        if all(to != decided for decided, _ in fold.decided.get(subject, ())):
            yield Finding(UNDECIDED, fold.revision, f"the log lacks what was asked: {json.dumps(call)}")
    reached = Counter()
    for effect in done:
        subject, to = _action(effect["action"], effect["name"], effect["to"])
        revisions = [revision for decided, revision in fold.decided.get(subject, ()) if decided == to]
        if not revisions:
            yield Finding(UNDECIDED, fold.revision, f"the log lacks what was done: {json.dumps(effect)}")
        elif revisions[-1] <= reached[subject]:
            yield Finding(
                DONE_TWICE, revisions[-1], f"done again, or after a later one: {json.dumps(effect)}"
            )
        else:
            reached[subject] = next(revision for revision in revisions if revision > reached[subject])


def _differences(one, other):
    keys = () if one == other else one.keys() | other.keys()
    return sorted(key for key in keys if one.get(key) != other.get(key))


def _check_redis(log, readings):
    """Whenever Redis claims a revision it must be the log's fold up to there, and in the end of all of it."""
    stored, claims = defaultdict(dict), defaultdict(list)
    for reading in readings:
        for table, changed in reading.items():
            parsed = {
                key: one if table == "head" else one and json.loads(one) for key, one in changed.items()
            }
            stored[table] = {key: one for key, one in (stored[table] | parsed).items() if one is not None}
        claims[int(stored["head"].get("revision", 0))].append(dict(stored))
    fold = Fold()
    for revision, event in log:
        list(fold.apply(event["type"], event["data"], revision))
        for tables in claims.pop(revision, ()):
            for table in sorted((tables.keys() | fold.tables.keys()) - {"head"}):
                for key in _differences(has := tables.get(table, {}), due := fold.tables[table]):
                    detail = f"{table} {key} is {has.get(key)} and not {due.get(key)}"
                    yield Finding(REDIS_DIFFERS, revision, detail)
    end = log[-1][0] if log else 0
    for revision in sorted((claims.keys() - {0}) | ({int(stored["head"].get("revision", 0))} - {end})):
        yield Finding(REDIS_DIFFERS, end, f"Redis is at revision {revision}")


def platform_differences(tables, platform):
    """Where the log and a platform that has come to rest disagree."""
    for key in _differences(tables["reservations"], platform.get("reservations", {})):
        room = tables["reservations"].get(key, {})
        # The queue keeps room for as long as its taker waits.
        if _cause(room) != "queue" or platform["workloads"].get(room["name"], {"node": True}).get("node"):
            yield f"the reservation {key} is still logged"
    for table in ("nodes", "workloads", "quotas"):
        compared = ("version", "node", "held") if table == "workloads" else ("version",)
        logged, real = (
            {name: [record.get(key) for key in compared] for name, record in side[table].items()}
            for side in (tables, platform)
        )
        for name in _differences(logged, real):
            yield f"{name}'s {', '.join(compared)} are {real.get(name)}, but logged as {logged.get(name)}"


def activity(acknowledged, done):
    """How often each action was done, and how often an event was repeated or overtaken."""
    counts = Counter(effect["action"] for effect in done)
    counts["duplicates"] = len(acknowledged) - len({json.dumps(ack["event"]) for ack in acknowledged})
    counts["overtaken"] = len({json.dumps(ack["event"]) for ack in acknowledged if ack["overtaken"]})
    return counts


def check(evidence):
    fold = Fold()
    findings = [
        *_fold_log(fold, evidence.log, evidence.losses),
        *_check_losses(evidence.log, evidence.losses),
        *_check_heard(evidence.log, evidence.heard),
        *_check_times(evidence.log, evidence.losses),
        *_check_events(fold, evidence.acknowledged),
        *_check_actions(fold, evidence.asked, evidence.done),
        *_check_redis(sorted(_by_revision(evidence.log).items()), evidence.redis),
    ]
    for difference in platform_differences(fold.tables, evidence.platform):
        findings.append(Finding(PLATFORM_DIFFERS, fold.revision, difference))
    counts = activity(evidence.acknowledged, evidence.done) + fold.contention()
    for what, least in evidence.least.items():
        if counts[what] < least:
            findings.append(Finding(TOO_LITTLE, fold.revision, f"{what}: {counts[what]} of at least {least}"))
    return findings


if __name__ == "__main__":
    found = check(Evidence.read(Path(sys.argv[1])))
    print(*found or ["nothing found"], sep="\n")
    sys.exit(bool(found))
