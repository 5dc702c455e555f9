"""`backup`, `restore`, `dead` and `resend`."""

import json

import pytest

from dunnage.files.storage.archive import open_archive
from dunnage.runtime.admin import backup
from dunnage.runtime.base.tasks import Interrupted
from tests.support.fleets import nodes, workload
from tests.support.live import all_decided, eventually


async def history(fleet):
    base = await fleet.history.base()
    return base, [
        event async for _, event in fleet.history.facts(base.revision, await fleet.log.last_revision())
    ]


async def test_a_trimmed_fleet_is_restored_whole_on_other_servers_and_orders_nothing(live, fragile, tmp_path):
    live.configure(retention={"facts": 20, "checkpointEvery": 10})
    stop = await live.start("ledger", "scheduler")
    await live.publish(nodes(30))
    await eventually(live.fleet.checkpoints.listed)
    await live.publish([workload(f"w{n}") for n in range(12)])
    await live.judged([await live.send("node.observed", b"\xff not JSON")])
    state = await live.until(all_decided(12))

    async def trimmed():
        return (await live.fleet.history.base()).revision

    await eventually(trimmed)
    await stop()
    await live.fleet.inbox.publish([workload("unjudged")])
    await live.cli("backup", path := tmp_path / "fleet.jsonl.gz")
    assert path.stat().st_mode & 0o077 == 0

    fragile.configure()
    heard = await fragile.nats.subscribe("dunnage.log.>")
    await fragile.cli("restore", path)
    await fragile.nats.flush()
    assert heard.pending_msgs == 0
    (base, facts), (restored_base, restored_facts) = await history(live.fleet), await history(fragile.fleet)
    assert (restored_base, restored_facts[:-1]) == (base, facts)
    assert await fragile.dead_letters() == await live.dead_letters() != []

    platform = await fragile.jetstream.pull_subscribe(f"dunnage.log.{fragile.name}.>", "platform")
    await fragile.start("ledger", "scheduler")
    restored = await fragile.until(all_decided(13))
    assert (restored.nodes, restored.explanations["w3"]) == (state.nodes, state.explanations["w3"])
    orders = [json.loads(one.data) for one in await platform.fetch(100, 1)]
    assert [one["data"]["workload"] for one in orders if one["type"] == "workload.placed"] == ["unjudged"]
    await fragile.assert_redis_equals_the_log()


async def test_restore_deletes_nothing_unless_told_to_and_the_file_is_whole(live, tmp_path):
    stop = await live.start("ledger")
    await live.publish(nodes(2))
    await backup.back_up(live.fleet, path := tmp_path / "fleet.jsonl")
    await live.publish(workload("later"))
    assert "stop its workers first" in (await live.cli("restore", path, "--replace", status=1)).stderr
    await stop()
    assert "--replace deletes that first" in (await live.cli("restore", path, status=1)).stderr
    (cut := tmp_path / "cut.jsonl").write_text("".join(path.read_text().splitlines(True)[:-1]))
    assert "cut short" in (await live.cli("restore", cut, "--replace", status=2)).stderr
    assert list((await live.state()).workloads) == ["later"]

    with open_archive(cut) as archive, pytest.raises(Exception, match="cut short"):
        await backup.restore(live.fleet, archive)
    with pytest.raises(Interrupted, match="being restored"):
        await live.fleet.ensure_streams()
    await live.cli("restore", path, "--replace")
    await live.start("ledger")
    state = await live.until(lambda state: not state.undecidable)
    assert (sorted(state.nodes), state.workloads) == (["n1", "n2"], {})
    await live.assert_redis_equals_the_log()


async def test_dead_letters_are_listed_and_sent_again_as_they_were_or_mended(live, tmp_path):
    await live.start("ledger")
    typo = {"type": "node.observed", "data": {"name": "n1", "capacity": {"cpu": "lots"}}}
    early = {"type": "policy.changed", "data": {"pipeline": "own"}}
    await live.judged([await live.send(one["type"], one) for one in (typo, early)])
    listed = json.loads((await live.cli("dead", "-o", "json")).stdout)
    assert [(one["number"], json.loads(one["message"])) for one in listed] == [(1, typo), (2, early)]

    own = {"type": "policy.extended", "data": {"source": "test", "pipelines": {"own": {}}}}
    await live.judged([await live.send(own["type"], own)])
    assert "1 of 2 dead letters could not be applied" in (await live.cli("resend", "--all", status=1)).stderr
    assert (await live.state()).policy.pipeline == "own"
    assert [one.number for one in await live.fleet.dead.listed()] == [3]

    (mended := tmp_path / "mended.json").write_text(json.dumps(typo))
    assert "$.data.capacity" in (await live.cli("resend", 3, "--with", mended, status=2)).stderr
    mended.write_text(json.dumps(typo).replace('"lots"', "4"))
    await live.cli("resend", 3, "--with", mended)
    assert (list((await live.state()).nodes), await live.fleet.dead.listed()) == (["n1"], [])
