"""The checker finds each kind of fault that is put into sound evidence, and says where."""

import json
import subprocess
import sys
from copy import deepcopy

import pytest

from tests.chaos import checker
from tests.chaos.checker import Evidence, check, digest, receipt_of


class Story:
    """Sound evidence, which a test goes on from."""

    def __init__(self):
        self.evidence = Evidence([], [], [], [], [], platform={}, least={"start": 2})
        self.revision = 0
        self.tables = {"nodes": {}, "workloads": {}, "reservations": {}, "pools": {}, "receipts": {}}
        for name in ("n1", "n2"):
            self.observe("node", name=name, capacity={"cpu": 4, "memory": "1Gi"}, devices={"gpu": 2})
        for name, node in (("a", "n1"), ("b", "n2")):
            self.arrive(name, cpu=3)
            self.place(name, node)
            self.do("start", name, node)

    def log(self, kind, changes=None, **fields):
        self.revision = revision = self.revision + 1
        data = {"inbox": len(self.evidence.acknowledged), "changes": changes or {}, **fields}
        times = dict.fromkeys(("time", "stored"), "2026-01-01T12:00:00Z")
        self.evidence.log.append({"id": str(revision), "type": kind, "data": deepcopy(data)} | times)
        for table, records in data["changes"].items():
            self.tables[table] = {key: one for key, one in (self.tables[table] | records).items() if one}
        return revision

    def acknowledge(self, kind, data, *, named=True, overtaken=False):
        sequence = len(self.evidence.acknowledged) + 1
        event = {"type": kind, "data": data} | ({"source": "test", "id": str(sequence)} if named else {})
        self.evidence.acknowledged.append({"event": event, "sequence": sequence, "overtaken": overtaken})
        return {"receipts": {receipt_of(event): "now"}} if named else {}

    def observe(self, kind, **data):
        data = {"version": 1} | data
        receipts = self.acknowledge(f"{kind}.observed", data)
        return self.log(f"{kind}.updated", {f"{kind}s": {data["name"]: data}} | receipts)

    def arrive(self, name, **requests):
        return self.observe("workload", name=name, requests=requests)

    def change(self, kind, name, record, **fields):
        changes = {"workloads": {name: self.tables["workloads"][name] | record}}
        return self.log(kind, changes, workload=name, **fields)

    def place(self, name, node, **record):
        return self.change("workload.placed", name, {"node": node} | record, node=node)

    def grant(self, name, cpu):
        return self.change("workload.granted", name, {"reserved": {"cpu": cpu}}, reserved={"cpu": cpu})

    def move(self, kind, name, to):
        workload = self.tables["workloads"][name]
        changes = {
            "workloads": {name: workload | {"move": "m"}},
            "reservations": {f"move/{name}": workload | {"node": to}},
        }
        return self.log(kind, changes, workload=name, id="m", to=to, **{"from": "n1"})

    def resize(self, target, *remove):
        return self.log("pool.resized", pool="p", target=target, remove=remove)

    def do(self, action, name, to):
        self.evidence.asked.append({"action": action, "name": name, "to": to})
        self.evidence.done.append(self.evidence.asked[-1])

    def lose(self, how):
        """A loss of the log that is noticed and recovered from."""
        last, self.revision = self.revision, self.revision + 1000
        loss = {"fault": how, "last": last, "stopped": True, "asked": [2, 2], "redis": [last, last]}
        self.evidence.losses.append(loss | {"resumed": self.log("records.kept")})
        return self.evidence.losses[-1]

    def read_redis(self):
        records = {
            table: {key: json.dumps(one) for key, one in rows.items()} for table, rows in self.tables.items()
        }
        self.evidence.redis.append(records | {"head": {"revision": str(self.revision)}})
        return self.evidence.redis[-1]

    def finished(self):
        self.read_redis()
        self.evidence.platform = deepcopy(self.tables)
        return self.evidence

    def found(self):
        return found(self.finished())


def found(evidence):
    return [(finding.kind, finding.revision) for finding in check(evidence)]


@pytest.fixture
def story():
    return Story()


def test_repeated_calls_deliveries_and_publications_are_no_fault(story):
    story.evidence.asked *= 2
    story.evidence.acknowledged *= 2
    evidence = story.finished()
    evidence.log += reversed(evidence.log)
    assert found(evidence) == []


@pytest.mark.parametrize(
    ("fits", "too_much"),
    [({"cpu": "1000m"}, {"cpu": "1001m"}), ({"memory": "1024Mi"}, {"memory": 2**30 + 1}), ({}, {"disk": 1})],
)
def test_a_double_booking_is_found_though_it_is_gone_by_the_end(story, fits, too_much):
    story.arrive("c", **fits)
    story.place("c", "n1")
    story.arrive("d", **too_much)
    revision = story.place("d", "n2")
    story.log("workload.removed", {"workloads": {"d": None}})
    assert story.found() == [("overbooked", revision)]


def test_a_ratio_raises_the_limit_and_no_further(story):
    story.observe("node", name="n1", version=2, capacity={"cpu": 4}, overcommit={"cpu": 1.25})
    story.grant("a", 5)
    revision = story.grant("a", "5001m")
    assert story.found() == [("overbooked", revision)]


def test_an_unconfirmed_decrease_still_takes_its_room(story):
    story.change("workload.updated", "a", {"reserved": {"cpu": 1}, "held": {"cpu": 3}})
    story.arrive("c", cpu=2)
    revision = story.place("c", "n1")
    assert story.found() == [("overbooked", revision)]


def test_a_move_takes_room_on_its_destination(story):
    revision = story.move("move.planned", "a", "n2")
    assert story.found() == [("overbooked", revision)]


@pytest.mark.parametrize("devices", [[0], [2], []])
def test_a_device_is_overbooked_though_its_node_is_not(story, devices):
    for name, numbers in (("c", [0]), ("d", devices)):
        story.arrive(name, gpu=0.6)
        revision = story.place(name, "n1", devices={"gpu": numbers})
    assert story.found() == [("overbooked", revision)]


def test_a_node_is_not_to_be_removed_under_a_workload(story):
    revision = story.resize(0, "n1")
    assert story.found() == [("overbooked", revision)]


@pytest.mark.parametrize(
    ("kind", "data", "named"),
    [
        ("move.finished", {"id": "m"}, True),
        ("workload.observed", {"name": "a", "version": 2}, False),
        ("workload.removed", {"name": "a", "version": 2}, False),
    ],
)
def test_a_lost_event_is_found_where_the_log_passed_it(story, kind, data, named):
    story.acknowledge(kind, data, named=named)
    revision = story.arrive("c", cpu=1)
    story.arrive("d", cpu=1)
    assert story.found() == [("event lost", revision)]


@pytest.mark.parametrize(
    ("kind", "data"),
    [("cancel.requested", {"workload": "x"}), ("node.observed", {"name": "n1", "version": 2})],
)
def test_a_receipt_does_not_stand_for_the_effect(story, kind, data):
    revision = story.log("records.kept", story.acknowledge(kind, data))
    assert story.found() == [("event lost", revision)]


def test_an_overtaken_observation_needs_only_its_receipt(story):
    story.log(
        "records.kept", story.acknowledge("node.observed", {"name": "n1", "version": 0}, overtaken=True)
    )
    assert story.found() == []


def test_an_event_with_two_receipts_was_applied_twice(story):
    revision = story.log("records.kept", {"receipts": story.evidence.log[0]["data"]["changes"]["receipts"]})
    assert story.found() == [("event applied twice", revision)]


def test_a_request_that_was_answered_twice_was_applied_twice(story):
    story.log("request.refused", story.acknowledge("cancel.requested", {"workload": "x"}), name="x")
    revision = story.log("request.refused", name="x")
    assert story.found() == [("event applied twice", revision)]


def test_an_old_version_must_not_come_back(story):
    story.change("workload.updated", "a", {"version": 2})
    older = story.change("workload.updated", "a", {"version": 1})
    story.log("workload.removed", {"workloads": {"b": None}})
    revived = story.arrive("b", cpu=1)
    assert story.found() == [("event applied twice", older), ("event applied twice", revived)]


def test_a_repeated_action_is_found_at_its_decision(story):
    story.do("start", "a", "n1")
    assert story.found() == [("action done twice", 4)]


def test_an_action_may_be_done_as_often_as_it_was_decided_but_not_late(story):
    revisions = [story.resize(target) for target in (1, 2, 1)]
    for target in (1, 2, 1):
        story.do("resize", "p", target)
    assert story.found() == []
    story.do("resize", "p", 2)
    assert story.found() == [("action done twice", revisions[1])]


@pytest.mark.parametrize(
    "decide",
    [
        lambda story: story.place("c", "n1"),
        lambda story: story.grant("c", 1),
        lambda story: story.move("move.planned", "c", "n2"),
        lambda story: story.move("move.started", "c", "n2"),
        lambda story: story.resize(0, "n9"),
    ],
)
def test_a_repeated_decision_is_found_though_the_platform_refused_it(story, decide):
    story.arrive("c", cpu=1)
    decide(story)
    revision = decide(story)
    assert story.found() == [("action done twice", revision)]


@pytest.mark.parametrize("record", ["asked", "done"])
def test_an_action_needs_a_decision(story, record):
    getattr(story.evidence, record).append({"action": "start", "name": "a", "to": "n2"})
    assert story.found() == [("action never decided", 6)]


@pytest.mark.parametrize(
    "damage",
    [
        lambda redis: redis["workloads"].pop("a"),
        lambda redis: redis["workloads"].update(a=redis["workloads"]["a"].replace("n1", "n2")),
        lambda redis: redis.update(notes={"stray": "{}"}),
        lambda redis: redis["head"].update(revision="7"),
        lambda redis: redis.clear(),
    ],
)
def test_a_differing_redis_is_found(story, damage):
    evidence = story.finished()
    damage(evidence.redis[-1])
    assert found(evidence) == [("Redis differs", 6)]


def test_a_redis_that_was_wrong_for_a_while_is_found(story):
    story.read_redis()["workloads"]["a"] = None
    story.arrive("c", cpu=1)
    assert story.found() == [("Redis differs", 6)]


def test_redis_may_be_empty_or_behind_but_not_at_the_end(story):
    old = story.read_redis()
    story.evidence.redis += [{table: dict.fromkeys(records) for table, records in old.items()}, old]
    story.arrive("c", cpu=1)
    evidence = story.finished()
    assert found(evidence) == []
    evidence.redis.pop()
    assert found(evidence) == [("Redis differs", 7)]


def test_a_differing_platform_is_found(story):
    evidence = story.finished()
    evidence.platform["workloads"]["a"]["node"] = "n2"
    assert found(evidence) == [("platform differs", 6)]


def test_a_gap_and_a_rewritten_revision_break_the_log(story):
    gap = story.log("records.kept")
    rewritten = story.log("records.kept")
    evidence = story.finished()
    del evidence.log[gap - 1]
    evidence.log.append(evidence.log[-1] | {"type": "note.cleared"})
    assert sorted(found(evidence)) == [("broken log", gap), ("broken log", rewritten)]


@pytest.mark.parametrize("how", ["cut short", "delete", "purge"])
@pytest.mark.parametrize(
    "wrong", [{"stopped": False}, {"asked": [2, 3]}, {"redis": [6, 4]}, {"redis": [6, 0]}]
)
def test_a_loss_of_the_log_that_stopped_nothing_is_found(story, how, wrong):
    loss = story.lose(how)
    assert story.found() == []
    loss |= wrong
    assert story.found() == [("damage unnoticed", 6)]


def test_a_log_that_is_written_on_after_it_lost_its_tail_is_found(story):
    story.lose("cut short")
    again, beyond = (story.evidence.log[-1] | {"id": revision} for revision in "67")
    story.evidence.log.append(again)
    assert story.found() == [("broken log", 6)]
    story.evidence.log[-1] = beyond
    assert story.found() == [("broken log", 8), ("damage unnoticed", 6)]


def test_a_recovery_that_forgets_a_placement_is_found(story):
    story.lose("delete")
    del story.tables["workloads"]["a"]["node"]
    story.read_redis()
    revision = story.place("a", "n1")
    assert story.found() == [("action done twice", revision), ("Redis differs", revision - 1)]


def test_an_event_that_a_full_disk_acknowledged_and_dropped_is_found(story):
    story.acknowledge("workload.observed", {"name": "c", "version": 1})
    revision = story.arrive("d", cpu=1)
    assert story.found() == [("event lost", revision)]


def test_an_order_of_a_ledger_behind_a_partition_that_was_heard_but_not_stored_is_found(story):
    last = story.evidence.log[-1]
    story.evidence.heard = [[6, digest(last)]]
    assert story.found() == []
    story.evidence.heard.append([6, digest(last | {"data": last["data"] | {"node": "n1"}})])
    assert story.found() == [("fact never stored", 6)]


def test_both_sides_of_a_partition_between_servers_storing_a_revision_is_found(story):
    story.arrive("c", cpu=1)
    revision = story.place("c", "n1")
    theirs = story.evidence.log[-1]
    story.evidence.log.append(theirs | {"data": theirs["data"] | {"node": "n2"}})
    assert story.found() == [("broken log", revision)]


@pytest.mark.parametrize("time", ["2026-01-01T12:01:30Z", "2026-01-01T11:00:00Z", "2026-01-09T12:00:00Z"])
def test_a_fact_that_is_dated_by_a_skewed_clock_is_found(story, time):
    story.evidence.log[2]["time"] = time
    assert story.found() == [("wrong time", 3)]


@pytest.mark.parametrize("least", [{"start": 3}, {"move": 1}, {"duplicates": 1}, {"overtaken": 1}])
def test_a_run_that_did_too_little_fails(story, least):
    story.evidence.least = least
    assert story.found() == [("too little load", 6)]


def test_the_checker_runs_alone_with_only_the_standard_library(story, tmp_path):
    def run():
        story.finished().write(tmp_path)
        command = [sys.executable, "-I", "-S", checker.__file__, tmp_path]
        ended = subprocess.run(command, capture_output=True, text=True)
        return ended.returncode, ended.stdout

    assert run() == (0, "nothing found\n")
    story.grant("a", 5)
    assert run() == (1, "overbooked at revision 7: n1 holds 5 cpu of 4\n")
