"""One fault of each kind, on real processes and servers."""

import json
import subprocess
import sys
from pathlib import Path

import pytest

from tests.chaos.checker import Evidence, Fold, check
from tests.chaos.faults import KINDS, plan


def test_the_seed_decides_the_faults():
    assert plan(1, 50) == plan(1, 50) != plan(2, 50)


@pytest.mark.timeout(400)
def test_the_promises_hold_under_each_kind_of_fault(tmp_path):
    folder = tmp_path / "run"
    command = ["-m", "tests.chaos", "--faults", str(len(KINDS)), "--gap", "0.4", "--keep", folder]
    ended = subprocess.run(
        [sys.executable, *command], cwd=Path(__file__).parents[2], capture_output=True, text=True
    )
    assert ended.returncode == 0, ended.stdout + ended.stderr
    faults = [json.loads(line)["fault"] for line in (folder / "faults.jsonl").read_text().splitlines()]
    assert sorted(faults) == sorted(" ".join(kind) for kind in KINDS)
    for fleet in ("direct", "actuated"):
        the_fleet_had_too_little_room(Evidence.read(folder / fleet))
        the_checker_finds_faults_that_are_put_into(Evidence.read(folder / fleet))
        the_checker_finds_broken_rules_that_are_put_into(Evidence.read(folder / fleet))


def the_fleet_had_too_little_room(evidence):
    """The load goes on until each of these has happened, so none is left to chance."""
    fold = Fold()
    for revision, event in sorted({int(event["id"]): event for event in evidence.log}.items()):
        list(fold.apply(event["type"], event["data"], revision))
    assert (+fold.contention()).keys() >= {"evictions", "reclaims", "gangs started", "gangs kept waiting"}
    assert (+fold.contention()).keys() >= {"move rooms", "moves aside", "starts after moves"}


def the_checker_finds_broken_rules_that_are_put_into(evidence):
    """The log is made to say that the limits were other than those by which the fleet was run."""
    for event in evidence.log:
        changes = event["data"].get("changes", {})
        for quota in changes.get("quotas", {}).values():
            quota |= {"guaranteed": {"gpu": 99, "cpu": 999}, "max": {"gpu": 1}}
        for table in ("workloads", "reservations"):
            for record in filter(None, changes.get(table, {}).values()):
                record["preempts"] = False
                record.get("gang", {})["min"] = 99
                if record.get("freeing"):
                    record["requests"]["cpu"] = 99
    kinds = {"over quota", "guarantee taken", "wrong victim", "broken gang", "eviction in vain"}
    assert {finding.kind for finding in check(evidence)} >= kinds


def the_checker_finds_faults_that_are_put_into(evidence):
    """So the checker reads the facts as Dunnage really writes them."""
    first = next(event for event in evidence.log if event["type"] == "workload.placed")
    name, revision = first["data"]["workload"], int(first["id"])
    first["data"]["changes"]["workloads"][name] |= {"requests": {"cpu": 21}, "reserved": {"cpu": 21}}
    evidence.done.append(next(effect for effect in evidence.done if effect["action"] == "move"))
    ack = next(ack for ack in evidence.acknowledged if ack["event"]["type"] == "node.observed")
    ack["event"]["data"]["version"], ack["overtaken"] = -1, False
    evidence.redis[-1]["nodes"] = {"node-0": None}

    found = check(evidence)
    kinds = {"overbooked", "fact never stored", "action done twice", "event lost", "Redis differs"}
    assert {one.kind for one in found} == kinds
    assert (found[0].kind, found[0].revision) == ("overbooked", revision)
