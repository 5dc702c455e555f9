"""`replay` and `events` on logs that the engine wrote on a virtual clock. tests/e2e has them on servers."""

import gzip
import json
from datetime import timedelta

import pytest

from dunnage.engine.planners.descheduler import Descheduler
from dunnage.engine.planners.notes import note_changes
from dunnage.files.fleet import read_fleet
from dunnage.files.storage import archive
from dunnage.files.storage.formats import cloud_event
from dunnage.runtime.admin.fleet_export import exported
from dunnage_schemas import inbound
from dunnage_schemas.codec import convert
from dunnage_schemas.facts import FACTS
from dunnage_schemas.model import Metric
from dunnage_schemas.policy import PolicyExtension
from tests.support.fleets import Fleet, node, nodes, policy, pool, quota, reservation, vm, workload


class LoggingFleet(Fleet):
    def __init__(self, folder, *events):
        self.lines, self._folder = [], folder
        super().__init__(*events)

    def after(self, minutes, *events):
        """Let time pass, see events, and place what waits."""
        self._stamp()
        self.wait(minutes=minutes)
        self.see(*events)
        self.schedule()
        self.confirm()

    def log(self):
        self._stamp()
        (path := self._folder / "log.jsonl").write_bytes(b"\n".join(self.lines) + b"\n")
        return path

    def end(self, minutes):
        self.after(minutes, Metric(name="end", value=0, project="p"))
        return self.log()

    def _stamp(self):
        fresh = self.facts[len(self.lines) :]
        self.lines += [cloud_event("eu", str(fact.revision), fact.TYPE, fact, self.now) for fact in fresh]


@pytest.fixture
def fleet(tmp_path):
    def started(*events):
        made = LoggingFleet(tmp_path, *events)
        made.after(0)
        return made

    return started


@pytest.fixture
def what_if(cli, tmp_path):
    def compare(log, *options, **fields):
        """The actual figures, those of the log's own policy, and those of the one given."""
        (other := tmp_path / "other.json").write_text(json.dumps(fields))
        policies = "--policy", "logged", "--policy", other
        told = cli("replay", log, *policies, "--interval", "5m", "-o", "json", *options).json
        return told["actual"], *told["policies"], told

    return compare


def gone(name):
    return inbound.WorkloadRemoval(name=name)


def alike(one, other):
    return one | {"policy": None} == other | {"policy": None}


def spread_for_an_hour(fleet):
    real = fleet(policy(pipeline="spread"), nodes(3), [vm(name, 3, None) for name in "abc"])
    real.after(30, gone("c"))
    return real


def test_logged_policy_repeats_what_happened_and_another_shows_its_difference(fleet, what_if):
    actual, logged, packed, told = what_if(spread_for_an_hour(fleet).end(30), pipeline="pack")
    assert alike(actual, logged)
    assert (actual["nodeHours"], actual["busyNodeHours"], packed["busyNodeHours"]) == (3, 2.5, 1)
    assert [(one["policy"], one["busyNodeHours"]) for one in told["differences"]] == [
        ("logged", 0),
        ("other", -1.5),
    ]
    assert (told["fleet"], told["workloads"], told["until"]["time"]) == ("eu", 3, "2026-01-01T01:00:00Z")


def test_table_has_each_difference_beside_its_policy(fleet, cli):
    rows = [
        row.split()
        for row in cli(
            "replay", spread_for_an_hour(fleet).end(30), "--policy", "pack", "--interval", "5m"
        ).out.splitlines()
    ]
    assert ["POLICY", "ACTUAL", "PACK", "DIFFERENCE"] in rows
    assert ["busy", "node-hours", "2.5", "1.0", "-1.5"] in rows


def test_window_starts_from_where_workloads_really_were(fleet, what_if):
    window = "--since", "2026-01-01T00:15Z", "--until", "2026-01-01 00:45"
    actual, logged, packed, told = what_if(spread_for_an_hour(fleet).end(30), *window, pipeline="pack")
    assert (told["timing"]["until"], actual["busyNodeHours"], packed["busyNodeHours"]) == (1800, 1.25, 1.25)
    assert alike(actual, logged)


def test_pool_keeps_its_first_nodes_and_is_otherwise_the_policys_with_the_logged_boot_time(fleet, what_if):
    template = {"capacity": {"cpu": 10}, "labels": {"host": "@name"}}
    defaults = convert({"source": "cluster", "templateDefaults": {"pods": 9}}, PolicyExtension)
    first = node("first", pool="general", capacity={"cpu": 10, "pods": 9})
    real = fleet(defaults, pool(template=template, cost=2), first, workload("a", 6))
    real.after(10, workload("b", requests={"cpu": 6, "pods": 1}))
    real.scale()
    real.after(5)
    real.provide(capacity=first.capacity)
    real.after(0)
    doubled = [{"hasntTrait": "X", "overcommit": {"cpu": 2}}]
    actual, logged, denser, told = what_if(real.end(45), overcommit=doubled)
    assert (told["timing"]["bootTime"], actual["waiting"]["max"], actual["cost"]) == (300, 300, 3.6667)
    assert (logged["waiting"], logged["cost"]) == (actual["waiting"], actual["cost"])
    assert (denser["peakNodes"], denser["waiting"]["max"], told["differences"][1]["cost"]) == (1, 0, -1.6667)


def test_nodes_that_someone_else_added_to_a_pool_are_not_given_to_the_policy(fleet, what_if):
    real = fleet(pool(), node("first", pool="general"), workload("a"))
    real.after(30, node("labelled", pool="general"), node("matched-later"), node("outside"))
    real.see(inbound.NodeMatch(node="matched-later", machine="m", pool="general"))
    actual, logged, other, _ = what_if(real.end(30))
    assert (actual["nodeHours"], logged["nodeHours"], other["nodeHours"]) == (2.5, 2.5, 1.5)


def sparse(fleet, rules):
    return fleet(rules, nodes(2), vm("a", 1, "n1"), vm("b", 2, "n2"))


def consolidate(real):
    real.deschedule()
    real.start_moves()
    real.after(1)
    real.finish_moves()


def test_logged_run_takes_each_policy_from_when_it_was_given(fleet, what_if):
    real = sparse(fleet, policy())
    real.after(29, policy(consolidate=True))
    consolidate(real)
    actual, logged, throughout, _ = what_if(real.end(30), consolidate=True)
    assert (
        (actual["moves"], actual["busyNodeHours"]) == (logged["moves"], logged["busyNodeHours"]) == (1, 1.5)
    )
    assert throughout["busyNodeHours"] < 1.1


@pytest.mark.parametrize("acts_later", [False, True])
def test_logged_run_moves_nothing_while_the_descheduler_only_observed(fleet, what_if, acts_later):
    real = sparse(fleet, policy(consolidate=True))
    real.accept(
        *note_changes(real.state, "descheduler", {}, Descheduler().plan(real.state, real.now).actions)
    )
    real.after(29)
    if acts_later:
        consolidate(real)
    actual, logged, acting, _ = what_if(real.end(30), consolidate=True)
    assert (logged["moves"], logged["busyNodeHours"]) == (int(acts_later), actual["busyNodeHours"])
    assert acting["busyNodeHours"] < 1.1


def test_logged_run_sets_no_ratio_that_the_real_fleet_never_got(fleet, what_if):
    doubled = [{"hasntTrait": "X", "overcommit": {"cpu": 2}}]
    real = fleet(policy(overcommit=doubled), node("n"), workload("a", 8), workload("b", 8))
    actual, logged, acting, _ = what_if(real.end(60), overcommit=doubled)
    assert [each["waiting"]["neverRan"] for each in (actual, logged, acting)] == [1, 1, 0]


def test_logged_run_fails_as_many_moves_as_really_failed(fleet, what_if):
    real = sparse(fleet, policy(consolidate=True))
    real.deschedule()
    real.start_moves()
    real.after(1)
    real.finish_moves("failed")
    actual, logged, ideal, _ = what_if(real.end(59), consolidate=True)
    assert [each["moves"] for each in (actual, logged, ideal)] == [0, 0, 1]


def test_ratios_of_the_real_policy_are_taken_out(fleet, what_if):
    real = fleet(policy(overcommit=[{"hasntTrait": "X", "overcommit": {"cpu": 2}}]), node("n"))
    real.overcommit()
    real.after(0, workload("a", 8))
    real.after(30, node("n", labels={"changed": "yes"}), workload("b", 8))
    actual, logged, plain, _ = what_if(real.end(30))
    assert alike(actual, logged)
    assert (actual["waiting"]["neverRan"], plain["waiting"]["example"][:18]) == (0, "b: 0 of 1 nodes fi")


def test_workloads_of_a_node_that_left_find_another_and_its_daemons_go(fleet, what_if):
    real = fleet(policy(pipeline="spread"), node("small", 4), node("large", 20), workload("a", 4))
    real.see(workload("agent", 0, on="small", daemon=True))
    real.after(30, inbound.NodeRemoval(name="small"))
    actual, _, packed, _ = what_if(real.end(30), pipeline="pack")
    assert (real.where("a"), actual["waiting"]["count"]) == ("large", 1)
    assert (packed["nodeHours"], packed["busyNodeHours"], packed["waiting"]["count"], packed["served"]) == (
        1.5,
        1,
        1,
        1,
    )


def test_workload_first_seen_on_a_node_stays_there_unless_the_policy_has_used_the_room(fleet, what_if):
    real = fleet(
        policy(pipeline="spread"), nodes(3), workload("huge", 15, on="n3"), workload("a", 4), workload("b", 4)
    )
    real.after(30, workload("theirs", 6, on="n1"))
    actual, logged, packed, _ = what_if(real.end(30), pipeline="pack")
    assert alike(actual, logged)
    assert (packed["waiting"]["count"], packed["busyNodeHours"], packed["served"]) == (3, 2.5, 1)


def test_nothing_is_decided_while_the_real_fleet_was_syncing(fleet, what_if):
    real = fleet(node("n"), inbound.SyncStart(), workload("low", 10))
    real.after(1, workload("high", 10, priority=1))
    real.after(1, inbound.SyncFinish())
    actual, logged, *_ = what_if(real.end(58))
    assert alike(actual, logged)
    assert logged["waiting"]["example"].startswith("low: ")


def test_resizes_namesakes_and_other_schedulers_workloads_are_followed(fleet, what_if):
    real = fleet(node("n"), workload("a", 2, uid="1", version=9))
    real.after(15, workload("a", 6, on="n", uid="1", version=10))
    real.after(15, workload("a", 4, uid="2", version=1), workload("theirs", 2, foreign=True))
    real.after(15, workload("theirs", 2, on="n", foreign=True))
    actual, logged, _, told = what_if(real.end(15))
    assert (told["workloads"], actual["use"], logged["use"]) == (3, {"cpu": 0.45}, {"cpu": 0.5})


@pytest.mark.parametrize("successor", ["old", "new"])
@pytest.mark.parametrize("leaves_first", [True, False])
def test_move_by_replacement_is_no_departure_and_no_arrival(fleet, what_if, successor, leaves_first):
    real = fleet(nodes(2), vm("old", 5, "n1", lineage="web", uid="1"), inbound.MoveRequest(workload="old"))
    real.start_moves()
    if leaves_first:
        real.after(1, gone("old"))
    else:
        real.after(1, vm("old", 5, "n1", lineage="web", uid="1", ending=True))
    real.after(1, vm(successor, 5, None, lineage="web", uid="2"))
    real.after(1, inbound.WorkloadRemoval(name="old", uid="1"))
    real.after(27, gone(successor))
    actual, logged, _, told = what_if(real.end(30))
    assert (actual["moves"], actual["waiting"]["neverRan"]) == (1, 0)
    assert (told["workloads"], logged["moves"], logged["busyNodeHours"]) == (1, 0, 0.5)


def test_operators_drain_is_carried_out_in_the_logged_move_time(fleet, what_if):
    real = fleet(nodes(2), vm("a", 5, "n1"))
    real.after(30, inbound.DrainRequest(node="n1"))
    real.drain()
    real.after(3)
    real.finish_moves()
    actual, logged, _, told = what_if(real.end(27))
    assert (told["timing"]["moveTime"], logged["moves"], logged["busyNodeHours"]) == (
        180,
        1,
        actual["busyNodeHours"],
    )


def test_fleet_at_any_revision_or_time_is_what_export_gave_then(fleet, cli, tmp_path):
    real, seen = fleet(policy(watermark=0.5), nodes(2), pool()), {}
    for event in vm("a", 4, "n1"), vm("b", 4, "n1"), workload("c", 99), gone("a"):
        real.after(10, event)
        real.deschedule()
        seen[real.state.revision] = seen[real.now.isoformat()] = exported(real.state)
    for moment, then in seen.items():
        (file := tmp_path / "then.yaml").write_text(cli("replay", real.log(), "--until", moment).out)
        assert read_fleet(file, warn=print) == then
    assert cli("replay", real.log()).out == file.read_text()
    assert [one["workload"] for one in cli("plan", file, "-o", "json").json["unschedulable"]] == ["c"]


def test_part_of_a_log_is_exported_with_the_state_before_it(fleet, cli, tmp_path):
    log, part = spread_for_an_hour(fleet).end(30), tmp_path / "part.jsonl.gz"
    assert cli("replay", log, "--export", part, "--since", 8, "--until", 12).out.startswith(
        "Exported 4 facts"
    )
    assert cli("events", part).revisions == [9, 10, 11, 12]
    for moment in 8, 12:
        assert cli("replay", part, "--until", moment).out == cli("replay", log, "--until", moment).out
    assert "nothing is kept from before revision 8" in cli("replay", part, "--until", 7, status=2).err


def test_events_are_chosen_by_type_name_and_moment(fleet, cli):
    real = fleet(nodes(2), pool(), vm("a", 1, None))
    real.after(10, inbound.MoveRequest(workload="a"), workload("b\x1b[2J", 99))
    real.after(10, inbound.MoveFinish(id="m7", outcome="succeeded"), inbound.DrainRequest(node="a"))
    for options, revisions in [
        ("-t move -t pool.updated", [3, 7, 10]),
        ("--workload a", [4, 5, 6, 7, 10]),
        ("--node n2", [2, 7, 10]),
        ("--node n1 --workload a --last 2", [7, 10]),
        ("--pool general", [3]),
        ("--since 9 --until 10", [9, 10]),
        ("--since 2026-01-01T01:10+01:00 --until 2026-01-01T00:19:59", [7, 8, 9]),
        ("--since 10m", []),
    ]:
        assert cli("events", real.log(), *options.split()).revisions == revisions, options
    assert cli("events", real.log(), "-o", "json").out == real.log().read_text()
    lines = cli("events", real.log()).out.splitlines()
    assert lines[4].split(maxsplit=3) == ["2026-01-01T00:00:00.000000Z", "5", "workload.placed", "a on n1"]
    assert lines[7].endswith(r"b\x1b[2J is pending, and asks for 99 cpu")


def test_facts_of_a_later_version_are_folded_and_listed(fleet, cli):
    log = spread_for_an_hour(fleet).end(30)
    before = cli("replay", log).out
    log.write_text(log.read_text().replace('"workload.removed"', '"workload.retired","more":1'))
    assert "workload.retired" not in FACTS
    assert cli("replay", log).out == before
    assert "workload.retired" in cli("events", log, "--workload", "c").out
    assert (
        cli("replay", log, "--policy", "pack", "--interval", "5m", "-o", "json").json["actual"][
            "busyNodeHours"
        ]
        == 2.5
    )


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ("replay", "give --verify, --until, --policy or --export"),
        ("replay LOG --verify", "takes no file"),
        ("replay LOG --policy pack --export x", "give only one of --export and --policy"),
        ("replay LOG --export LOG", "would overwrite the log"),
        ("replay LOG --until 99", "--until: the log ends at revision 15"),
        ("replay LOG --until 2025-12-31", "the log starts later, at 2026-01-01T00:00:00"),
        ("replay LOG --until 01/02/2026", "is not a revision, a time such as"),
        ("replay LOG --since 3", "--since is for --export and --policy"),
        ("replay LOG --policy pack --since 9 --until 3", "--since is later than --until"),
        ("replay LOG --export - --since 14 --until 2026-01-01T00:10", "--until: this is before the start"),
        ("replay LOG --policy pack -o yaml", "write table or json"),
        ("replay LOG --policy pack --interval 0", "--interval must be more than 0"),
        ("replay LOG --fleet us", "this is the log of the fleet 'eu', not of 'us'"),
        ("events LOG --type workload.plced", "did you mean 'workload.placed'?"),
        ("events LOG --follow", "--follow is for a running fleet"),
        ("events nowhere.jsonl", "cannot be read: No such file"),
    ],
)
def test_bad_options_name_the_cause(fleet, cli, options, message):
    log = spread_for_an_hour(fleet).end(30)
    assert message in cli(*(log if word == "LOG" else word for word in options.split()), status=2).err


def test_damaged_record_is_named_and_not_blamed_on_the_last_line(fleet, cli):
    log = spread_for_an_hour(fleet).end(30)
    log.write_text(log.read_text().replace('"cpu":10', '"cpu":"x"', 1))
    assert "log.jsonl: the record 'n1' of nodes is damaged: cpu: 'x'" in cli("replay", log, status=2).err


@pytest.mark.parametrize(
    ("damage", "message"),
    [
        (lambda lines: lines[:-1], ":16: the file is cut short"),
        (lambda lines: lines[:3] + lines[4:], ":4: expected revision 3, and found 4"),
        (lambda lines: [*lines[:3], lines[3][:40]], ":4: this is not a line of an exported log"),
        (
            lambda lines: [*lines[:2], lines[2].replace(b'"cpu":10', b'"cpu":"x"'), *lines[3:]],
            "not a quantity",
        ),
        (lambda lines: [lines[0].replace(b'"format":2', b'"format":3')], "upgrade it"),
        (lambda _: [gzip.compress(b" " * 5000)], ":1: this line is longer than the limit of 4,096 bytes"),
    ],
)
@pytest.mark.parametrize("command", ["replay", "events", "replay --policy pack"])
def test_damaged_export_is_refused(fleet, cli, tmp_path, monkeypatch, damage, message, command):
    monkeypatch.setattr(archive, "MAX_LINE", 4096)
    cli("replay", spread_for_an_hour(fleet).end(30), "--export", file := tmp_path / "export.jsonl")
    file.write_bytes(b"".join(damage(file.read_bytes().splitlines(keepends=True))))
    assert message in cli(*command.split(), file, status=2).err


def evicting(fleet, **fields):
    """After 10 minutes `owed` reclaims the only node, and its victim is yet to end."""
    borrower = workload("borrower", 10, project="b", **fields)
    real = fleet(nodes(1), quota("a", guaranteed={"cpu": 10}), borrower)
    real.after(10, workload("owed", 10, project="a", preempts=True))
    return real


def test_victim_that_was_removed_runs_on_under_a_policy_that_does_not_evict_it(fleet, what_if):
    real = evicting(fleet)
    real.after(0, gone("borrower"))
    actual, logged, gentle, _ = what_if(real.end(50), preemption=False)
    assert (actual["evictions"], logged["evictions"], gentle["evictions"]) == (1, 1, 0)
    assert logged["waiting"] == actual["waiting"]
    assert (gentle["tenants"]["a"]["waiting"]["max"], gentle["waiting"]["neverRan"]) == (3000, 1)


@pytest.mark.parametrize("name", ["borrower", "replacement"])
@pytest.mark.parametrize("overlapping", [False, True])
def test_victim_and_its_replacement_are_one_workload(fleet, what_if, name, overlapping):
    real, events = evicting(fleet, lineage="set"), [gone("borrower")]
    events.insert(not (overlapping and name != "borrower"), workload(name, 10, project="b", lineage="set"))
    real.after(0, *events)
    real.after(20, gone("owed"))
    actual, logged, gentle, told = what_if(real.end(30), preemption=False)
    waits = [run["tenants"]["b"]["waiting"]["max"] for run in (actual, logged, gentle)]
    assert (told["workloads"], waits) == (2, [1200, 1200, 0])


def test_a_reservation_begins_and_ends_in_the_run_when_it_really_did(fleet, what_if):
    real = fleet(node("n"))
    dates = {"from": str(real.now + timedelta(minutes=10)), "until": str(real.now + timedelta(minutes=40))}
    real.after(0, reservation(cpu=10, **dates))
    real.after(10)
    real.after(10, workload("other", 10))
    real.after(20)
    actual, logged, *_ = what_if(real.end(20))
    assert actual["waiting"]["max"] == logged["waiting"]["max"] == 1200
