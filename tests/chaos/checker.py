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
TOO_LITTLE = "too little load"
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
    """What a workload or a reservation takes up, by node and then by resource or single device."""
    has = workload.get("held") or workload.get("reserved") or workload["requests"]
    if node := workload.get("node"):
        for resource, written in has.items():
            yield node, resource, amount(written)
            for number in workload.get("devices", {}).get(resource, ()):
                yield node, (resource, number), min(amount(written), 1)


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
        case "move.started":
            yield _action("move", fact["workload"], [fact["id"], fact["from"], fact["to"]])
        case "pool.resized":
            yield _action("resize", fact["pool"], fact["target"])
            yield from (_action("remove", node, None) for node in fact["remove"])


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
        self._reserved = defaultdict(Counter)

    def apply(self, kind, fact, revision):
        self.revision = revision
        self.positions[revision] = fact.get("inbox", 0)
        changes = fact.get("changes", {})
        yield from self._decide(kind, fact)
        touched = set(changes.get("nodes", ()))
        for table, records in changes.items():
            for key, record in records.items():
                if table in ("workloads", "reservations"):
                    touched |= self._charge(self.tables[table].get(key), -1) | self._charge(record, 1)
                    yield from self._check_devices(record)
                if table in ("workloads", "nodes", "pools"):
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
            if subject[0] == "remove" and +self._reserved[subject[1]]:
                yield self._found(OVERBOOKED, f"{subject[1]} is removed while it is in use")
            self.decided[subject].append((to, self.revision))

    def _charge(self, workload, sign):
        charged = list(charges(workload)) if workload else []
        for node, resource, taken in charged:
            self._reserved[node][resource] += sign * taken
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


def _check_times(log):
    for event in log:
        off = (
            datetime.fromisoformat(event["time"]) - datetime.fromisoformat(event["stored"])
        ).total_seconds()
        if abs(off) > _MOST_SECONDS_OFF:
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
        yield f"the reservation {key} is still logged"
    for table, compared in (("nodes", ("version",)), ("workloads", ("version", "node", "held"))):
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
        *_check_times(evidence.log),
        *_check_events(fold, evidence.acknowledged),
        *_check_actions(fold, evidence.asked, evidence.done),
        *_check_redis(sorted(_by_revision(evidence.log).items()), evidence.redis),
    ]
    for difference in platform_differences(fold.tables, evidence.platform):
        findings.append(Finding(PLATFORM_DIFFERS, fold.revision, difference))
    counts = activity(evidence.acknowledged, evidence.done)
    for what, least in evidence.least.items():
        if counts[what] < least:
            findings.append(Finding(TOO_LITTLE, fold.revision, f"{what}: {counts[what]} of at least {least}"))
    return findings


if __name__ == "__main__":
    found = check(Evidence.read(Path(sys.argv[1])))
    print(*found or ["nothing found"], sep="\n")
    sys.exit(bool(found))
