"""The commands that talk to a running fleet."""

import asyncio
import csv
import json
import sys

from dunnage.cli.commands import operate
from dunnage_schemas.inbound import DrainRequest, MoveStart, NodeRemoval
from tests.support.fleets import node, nodes, vm, workload
from tests.support.live import ALL_ACTING, EXAMPLES, all_decided


async def test_apply_get_explain_and_export(live, tmp_path):
    await live.start()
    applied = await live.cli("apply", EXAMPLES / "fleet.yaml", "--wait")
    assert "Applied 3 nodes, 6 workloads, 1 pool, a policy" in applied.stdout
    assert "5 on a node, 1 unschedulable" in applied.stdout
    workloads = {one["name"]: one for one in await live.get("workloads")}
    assert (workloads["model"]["node"], workloads["model"]["devices"]) == ("gpu1", {"gpu": [0]})
    assert ("node" in workloads["db-3"], workloads["db-3"]["state"]) == (False, "unschedulable")
    table = (await live.cli("get", "nodes")).stdout.splitlines()
    assert table[1].split() == ["gpu1", "ready", "1", "2/16", "8Gi/32Gi", "0.5/2", "-"]
    await live.publish(node("=1+1", cpu=0))
    sheet = csv.DictReader((await live.cli("get", "nodes", "-o", "csv")).stdout.lstrip("\ufeff").splitlines())
    assert [(row["name"], row["reserved.cpu"]) for row in sheet][:2] == [("'=1+1", "0"), ("gpu1", "2")]
    await live.publish(NodeRemoval(name="=1+1"))

    explained = (await live.cli("explain", "db-3")).stdout
    assert "2 at the limit of the anti-affinity group db" in explained
    assert "Nearest miss: gpu1, which lacks 8Gi memory" in explained
    decision = json.loads((await live.cli("explain", "db-2", "-o", "json")).stdout)["decision"]
    assert (decision["winner"]["node"], decision["nodes"]) == ("n2", 3)
    assert "did you mean 'model'" in (await live.cli("explain", "modle", status=1)).stderr

    exported = tmp_path / "export.yaml"
    exported.write_text((await live.cli("export")).stdout)
    plan = json.loads(
        (await live.run(sys.executable, "-m", "dunnage", "plan", exported, "-o", "json")).stdout
    )
    assert (plan["placements"], plan["scale"]) == ([], [{"pool": "general", "add": 1, "remove": []}])


async def test_nothing_of_a_bad_file_is_applied(live, tmp_path):
    await live.start("ledger")
    bad = tmp_path / "bad.yaml"
    bad.write_text("nodes:\n  - {name: good, capacity: {cpu: 1}}\n  - {name: bad, capacity: {cpu: many}}\n")
    assert "bad.yaml:3: nodes[1].capacity" in (await live.cli("apply", bad, status=2)).stderr
    assert (await live.fleet.inbox.info()).state.last_seq == 0


async def test_apply_sends_nothing_while_no_ledger_answers(live):
    assert (
        "no ledger answers"
        in (await live.cli("apply", EXAMPLES / "fleet.yaml", "--timeout", 0.5, status=1)).stderr
    )
    assert (await live.fleet.inbox.info()).state.last_seq == 0


async def test_an_apply_that_is_killed_does_not_leave_the_fleet_paused(live, tmp_path):
    await live.start("ledger", "scheduler")
    many = tmp_path / "nodes.csv"
    many.write_text("name,cpu\n" + "".join(f"n{number},4\n" for number in range(20_000)))
    started = await live.nats.subscribe(f"dunnage.log.{live.name}.node.updated", max_msgs=1)
    process = live.spawn("apply", "--nodes", many)
    await started.next_msg(40)
    process.kill()
    await live.publish(workload("w"))
    assert (await live.state()).undecidable
    assert (await live.until(all_decided(1))).workloads["w"].node


async def test_control_characters_in_names_cannot_act_on_the_terminal(live):
    await live.start("ledger")
    await live.publish(node("\x1b[2J[bold]节点\n"))
    assert "\\x1b[2J[bold]节点\\n  ready" in (await live.cli("get", "nodes")).stdout


async def test_drain_waits_names_what_cannot_move_and_holds_until_undrain(live):
    live.configure(platform="simulated", simulated={"nodes": 0, "arrivalsPerSecond": 0})
    await live.start()
    await live.until(lambda state: not state.undecidable and state.revision)
    await live.publish(
        nodes(3), [vm(name, 2, "n1") for name in "abc"], vm("d", 1, "n2"), workload("pinned", on="n2")
    )
    assert "n1 is empty" in (await live.cli("drain", "n1", "--wait")).stdout
    stuck = await live.cli("drain", "n2", "--wait", status=1)
    assert "1 workload cannot leave n2" in stuck.stderr
    assert "pinned should move because n2 is being drained, but it is not migratable" in stuck.stderr
    assert "n1 is being drained" in (await live.cli("move", "d", "--to", "n1", status=1)).stderr
    await live.cli("undrain", "n1")
    assert "It succeeded" in (await live.cli("move", "d", "--wait")).stdout
    assert (await live.state()).workloads["d"].node == "n1"


async def test_move_cancel_pause_and_resume(live):
    await live.start("ledger")
    await live.publish(nodes(2), vm("a", 1, "n1"), vm("b", 1, "n1"))
    assert "from n1 to n2" in (await live.cli("move", "a")).stdout
    await live.cli("cancel", "a")
    await live.cli("move", "b")
    await live.publish(MoveStart(id=(await live.state()).workloads["b"].move))
    assert "1 move still running" in (await live.cli("pause")).stdout
    assert "the fleet is paused" in (await live.cli("move", "a", status=1)).stderr
    await live.cli("resume")
    moves = [[one[key] for key in ("workload", "from", "to", "state")] for one in await live.get("moves")]
    assert moves == [["a", "n1", "n2", "cancelled"], ["b", "n1", "n2", "running"]]
    assert not (await live.state()).status.paused


async def test_a_move_is_told_though_a_successor_has_taken_it_over_by_then(live, cli, monkeypatch):
    request = operate.request

    async def slowly(fleet, *arguments):
        begun = MoveStart(id=(await request(fleet, *arguments)).workloads["old"].move)
        replaced = [vm("old", 1, "n1", lineage="web", ending=True), vm("new", 1, None, lineage="web")]
        await fleet.ledger.judged(await fleet.inbox.publish([begun, *replaced]))
        return await fleet.mirror.catch_up()

    monkeypatch.setattr(operate, "request", slowly)
    monkeypatch.setenv("DUNNAGE_NATS_URL", live.servers.nats.url)
    monkeypatch.setenv("DUNNAGE_REDIS_URL", live.servers.redis.url)
    await live.start("ledger")
    await live.publish(nodes(2), vm("old", 1, "n1", lineage="web"))
    assert "takes old from n1 to n2" in (await asyncio.to_thread(cli, "move", "old", "-c", live.settings)).out
    assert [move.successor for move in (await live.state()).moves.values()] == ["new"]


async def test_the_placement_example_needs_only_nats(live):
    await live.start("ledger", "scheduler")
    done = await live.run(sys.executable, EXAMPLES / "place.py", live.name)
    assert "dunnage" not in "".join(
        line for line in (EXAMPLES / "place.py").read_text().splitlines() if "import " in line
    )
    assert [line.strip() for line in done.stdout.splitlines()] == [
        "web is placed on small",
        "model is placed on large {'gpu': [0]}",
        "giant is not placed: 0 of 2 nodes fit: 2 short of memory; the nearest, large, lacks 44Gi memory",
        "batch is placed on large",
    ], done.stderr


async def test_the_platform_example_carries_out_a_grant_a_move_a_resize_and_an_eviction(live):
    live.configure(modes=ALL_ACTING)
    await live.start()
    done = await live.run(sys.executable, EXAMPLES / "own_platform.py", live.name)
    assert done.returncode == 0, done.stderr
    state = await live.until(lambda state: all(one.state == "running" for one in state.workloads.values()))
    assert {name: one.node for name, one in state.workloads.items()} == {
        "web": "n2",
        "db": "n1",
        "urgent": "steady-1",
    }
    assert [(fact.workload, fact.taker) for fact in await live.facts("workload.evicted")] == [
        ("batch", "urgent")
    ]
    assert (state.workloads["db"].reserved, state.workloads["db"].held) == ({"cpu": 6000}, None)
    assert [(fact.pool, fact.target) for fact in await live.facts("pool.resized")] == [
        ("spot", 1),
        ("spot", 0),
        ("steady", 1),
    ]
    assert [(one["name"], one["size"], one.get("error")) for one in await live.get("pools")] == [
        ("spot", 0, "out of capacity"),
        ("steady", 1, None),
    ]
    assert await live.dead_letters() == []


async def test_an_export_keeps_a_drained_node_and_all_that_a_workload_may_hold(live):
    await live.start("ledger", "scheduler")
    await live.publish(
        nodes(1), workload("w", 2, on="n1", reserved={"cpu": 8}, step={"cpu": 1}), DrainRequest(node="n1")
    )
    await live.until(lambda state: state.workloads["w"].held)
    exported = json.loads((await live.cli("export", "-o", "json")).stdout)
    assert exported["workloads"][0]["reserved"] == {"cpu": 8}
    assert exported["nodes"] == [{"name": "n1", "capacity": {"cpu": 10}, "cordoned": True, "keep": True}]


async def test_simulated_platform_ends_a_victim_so_that_a_gang_starts(live):
    live.configure(platform="simulated", simulated={"nodes": 0, "arrivalsPerSecond": 0})
    await live.start()
    await live.until(lambda state: not state.undecidable)
    await live.cli("apply", EXAMPLES / "tenants.yaml", "--wait")
    await live.until(
        lambda state: state.workloads["train-1"].state == state.workloads["train-0"].state == "running"
    )
    assert [(gang["name"], gang["state"]) for gang in await live.get("gangs")] == [("train", "running")]
    assert [quota["used"] for quota in await live.get("quotas")] == [{"gpu": 8}, {"gpu": 16}]
    assert (
        "sweep is gone: it was evicted from n1, since train-" in (await live.cli("explain", "sweep")).stdout
    )
