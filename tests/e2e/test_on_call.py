"""The commands that an operator reaches for on call."""

import json

import yaml

from dunnage_schemas.inbound import MoveFinish, WorkloadRemoval
from tests.support.api import served
from tests.support.fleets import node, nodes, policy, vm, workload
from tests.support.live import all_decided, eventually


async def test_get_takes_names_filters_and_formats_and_http_takes_the_same(live):
    async with served(live) as api:
        await live.publish(
            policy(watermark=0.8), node("n1", labels={"zone": "a"}), node("n2", fault="a bad pod")
        )
        await live.publish(vm("web", 1, "n1", labels={"app": "web"}), workload("no", on="n2"))
        assert json.loads((await live.cli("get", "node", "n1", "-o", "json")).stdout)["name"] == "n1"
        as_yaml = yaml.safe_load((await live.cli("get", "Workloads", "-o", "yaml")).stdout)
        assert as_yaml == await live.get("workloads")
        wide = (await live.cli("get", "nodes", "--state", "faulty", "-o", "wide")).stdout.splitlines()
        assert wide[1].split() == ["n2", "faulty", "1", "1/10", "a", "bad", "pod"]
        chosen = await live.cli("get", "workloads", "-l", "app in (web)", "--node", "n1", "-o", "json")
        over_http = await api.get("/v1/workloads", params={"selector": "app in (web)", "node": "n1"})
        assert [each["name"] for each in json.loads(chosen.stdout)] == ["web"]
        assert over_http.json() == json.loads(chosen.stdout)
        assert [each["name"] for each in (await api.get("/v1/nodes?state=faulty")).json()] == ["n2"]
        assert (await api.get("/v1/nodes?state=sleepy")).status_code == 400
        assert "give it once" in (await api.get("/v1/workloads?project=a&project=b")).text
        assert yaml.safe_load((await live.cli("get", "policy")).stdout) == {"watermark": 0.8}
        assert "did you mean 'web'" in (await live.cli("get", "workload", "wep", status=1)).stderr
        assert "did you mean 'nodes'" in (await live.cli("get", "nodse", status=2)).stderr


async def test_watch_shows_what_comes_changes_and_goes(live):
    await live.start("ledger")
    await live.publish(nodes(1), workload("a", on="n1"))
    watch = live.spawn("get", "workloads", "--watch")

    def rows():
        return [line.split()[:4] for line in watch.output.read_text().splitlines() if "EVENT" not in line]

    for count, event in enumerate([workload("a", 2, on="n1"), WorkloadRemoval(name="a")], 1):
        await eventually(lambda count=count: len(rows()) == count)
        await live.publish(event)
    await eventually(lambda: len(rows()) == 3)
    assert rows() == [[change, "a", "running", "n1"] for change in ("ADDED", "MODIFIED", "DELETED")]


async def test_a_node_is_cordoned_described_and_drained_past_a_blocker(live):
    await live.start("ledger", "descheduler")
    tainted = node("n1", taints=[{"key": "old", "effect": "PreferNoSchedule"}])
    await live.publish(tainted, node("n2"), vm("web", 1, "n1"), workload("job", on="n1"))
    await live.cli("cordon", "n1", "--reason", "a fan is loud")
    described = " ".join((await live.cli("describe", "node", "n1")).stdout.split())
    for words in (
        "Status: ready, cordoned by operator",
        "Closed: by the operator, because a fan is loud",
        "Taints: old:PreferNoSchedule",
        "Cannot move: job: it is not migratable",
        "web running n1",
    ):
        assert words in described

    revision = (await live.state()).revision
    preview = await live.cli("drain", "n1", "--dry-run", status=1)
    assert ["web", "n1", "n2", "live"] in [line.split() for line in preview.stdout.splitlines()]
    assert "job: it is not migratable" in preview.stderr
    assert "job would be evicted" in (await live.cli("drain", "n1", "--dry-run", "--evict", "job")).stdout
    assert (await live.state()).revision == revision

    drain = live.spawn("drain", "n1", "--wait")
    await eventually(lambda: "job cannot leave: it is not migratable" in drain.output.read_text())
    (move,) = (await live.until(lambda state: state.moves)).moves
    await live.publish(MoveFinish(id=move, outcome="succeeded"))
    assert await drain.exited() == 1
    drain = live.spawn("drain", "n1", "--wait", "--evict", "job")
    await eventually(lambda: "job is being evicted" in drain.output.read_text())
    await live.publish(WorkloadRemoval(name="job"))
    assert await drain.exited() == 0
    await live.cli("uncordon", "n1")
    assert (await live.state()).nodes["n1"].drain is None


async def test_a_removed_workload_has_a_history_and_an_unknown_name_has_none(live):
    await live.start("ledger", "scheduler")
    await live.publish(nodes(1), workload("job"))
    await live.until(all_decided(1))
    await live.publish(WorkloadRemoval(name="job"))
    told = (await live.cli("explain", "job")).stdout
    assert told.startswith("job is gone")
    assert "workload.placed" in told
    view = json.loads((await live.cli("explain", "job", "-o", "json")).stdout)
    assert (view["state"], view["history"][-1]["type"]) == ("removed", "workload.removed")
    assert (await live.cli("events", "--workload", "job", "--type", "move")).stderr == ""
    assert "no fact that is kept names the node 'n9'" in (await live.cli("events", "--node", "n9")).stderr
