"""Stored data of other versions. The files under fixtures/format-1 are recordings, and must never change.

`servers.json.gz` is a simulated fleet's streams and Redis hashes, with what `get -o json` then printed.
`backup.jsonl.gz` is a backup of that fleet, from a checkpoint at revision 280. `checkpoint.jsonl.gz` is
such a checkpoint's object, and `checkpoint.json` its description.
"""

import gzip
import json
import os
import shutil
from pathlib import Path

import pytest
from nats.js.api import ObjectMeta

import dunnage_schemas
from dunnage.files.errors import BadFile
from dunnage.files.storage.archive import open_archive
from dunnage.files.storage.formats import NewerFormat, read_fact
from dunnage.runtime.admin import backup
from dunnage.runtime.base.tasks import now
from dunnage.runtime.broker.tail import Tip
from dunnage.runtime.store.log import Entry
from dunnage_schemas.codec import encode, to_builtins
from dunnage_schemas.facts import FORMAT
from tests.support.fleets import nodes, workload
from tests.support.live import eventually
from tests.support.recordings import covers, shown

FOLDER = Path(__file__).parents[1] / "fixtures/format-1"
RECORDED = json.loads(gzip.decompress((FOLDER / "servers.json.gz").read_bytes()))


def assert_it_is_the_recorded_fleet(state):
    for kind in ("nodes", "workloads", "moves", "pools"):
        assert covers(shown(state, kind), RECORDED["get"][kind]), kind


async def load_streams(live):
    for message in (*RECORDED["streams"]["log"], *RECORDED["streams"]["dead"]):
        subject = message["subject"].replace("default", live.name)
        await live.jetstream.publish(subject, message["data"].encode(), headers=message["headers"])


def test_every_recorded_fact_is_read_whole():
    for message in RECORDED["streams"]["log"]:
        found, recorded = (
            to_builtins(read_fact(message["data"].encode())[1]),
            json.loads(message["data"])["data"],
        )
        for name, record in recorded.get("changes", {}).get("workloads", {}).items():
            if record and "target" in record:
                assert found["changes"]["reservations"][f"move/{name}"]["node"] == record.pop("target")
        assert covers(found, recorded)


@pytest.mark.parametrize("source", ["log", "redis"])
async def test_a_recorded_fleet_opens_and_goes_on(live, source):
    await load_streams(live)
    if source == "redis":
        for key, fields in RECORDED["redis"].items():
            renamed = {name.replace("{default}", f"{{{live.name}}}"): value for name, value in fields.items()}
            await live.redis.hset(key.replace("default", live.name), mapping=renamed)
        await live.jetstream.purge_stream(f"dunnage-log-{live.name}", seq=len(RECORDED["streams"]["log"]))
    assert_it_is_the_recorded_fleet(await live.state())
    assert [letter.event_type for letter in await live.fleet.dead.listed()] == ["node.observed"]
    await live.start("ledger", "scheduler")
    assert (await live.place(workload("new", "1m")))["type"] == "workload.placed"


async def test_a_recorded_backup_is_restored(live):
    with open_archive(FOLDER / "backup.jsonl.gz") as archive:
        assert await backup.restore(live.fleet, archive) == len(RECORDED["streams"]["log"])
    assert_it_is_the_recorded_fleet(await live.state())
    await live.start("ledger")
    await live.until(lambda state: "unjudged" in state.workloads)
    assert len(await live.fleet.dead.listed()) == 1


async def test_a_recorded_checkpoint_is_loaded(live):
    await load_streams(live)
    packed, about = (FOLDER / "checkpoint.jsonl.gz").read_bytes(), (FOLDER / "checkpoint.json").read_text()
    store = await live.jetstream.create_object_store(f"dunnage-checkpoints-{live.name}")
    name = json.loads(about)["name"]
    await store.put(name, packed, ObjectMeta(name=name, description=about))
    await live.jetstream.purge_stream(f"dunnage-log-{live.name}", seq=280)
    assert_it_is_the_recorded_fleet(await live.state())


async def test_an_unknown_table_is_refused_in_the_log_in_redis_and_in_a_file(live, tmp_path):
    refusal = "a table 'unheard' that this Dunnage lacks: upgrade it"
    event = json.dumps(
        {
            "type": "x",
            "time": "2027-01-01T00:00:00Z",
            "data": {"revision": 1, "changes": {"unheard": {"key": {}}}},
        }
    )
    (path := tmp_path / "later.jsonl").write_text(event)
    assert refusal in (await live.cli("replay", path, status=2)).stderr

    await live.redis.hset(live.fleet.snapshot.key("head"), live.fleet.snapshot.key("unheard"), 1)
    with pytest.raises(NewerFormat, match=refusal):
        await live.state()
    await live.redis.hset(live.fleet.snapshot.key("head"), live.fleet.snapshot.key("unheard"), 0)
    await live.state()

    await live.fleet.log.append(Tip(), [Entry("x", event.encode())])
    assert refusal in (await live.cli("get", "nodes", status=1)).stderr
    with pytest.raises(NewerFormat, match=refusal):
        await live.fleet.snapshot.keep(live.fleet.log, live.fleet.checkpoints)


async def test_a_later_format_is_refused_in_redis_and_in_a_file(live, tmp_path):
    await live.redis.hset(live.fleet.snapshot.key("head"), mapping={"revision": 1, "format": 3})
    assert (
        "format 3 and this Dunnage reads 2: upgrade it" in (await live.cli("get", "nodes", status=1)).stderr
    )
    (path := tmp_path / "later.jsonl").write_text('{"type": "archive.started", "data": {"format": 3}}')
    with pytest.raises(BadFile, match="format 3"), open_archive(path):
        pass


async def test_a_field_of_changes_is_all_that_a_new_table_needs(live, tmp_path, monkeypatch):
    stop = await live.start("ledger")
    await live.publish(nodes(1))
    await live.assert_redis_equals_the_log()
    await stop()

    later = shutil.copytree(Path(dunnage_schemas.__file__).parent, tmp_path / "later/dunnage_schemas")
    source, field = (later / "facts.py").read_text(), "    status: dict[str, Status | None] = {}\n"
    (later / "facts.py").write_text(
        source.replace(field, f"{field}    added: dict[str, int | None] = {{}}\n")
    )
    monkeypatch.setenv("PYTHONPATH", str(later.parent), prepend=os.pathsep)
    assert "Redis equals the log" in (await live.cli("replay", "--verify")).stdout

    state = await live.state()
    fact = {"revision": state.revision + 1, "inbox": state.inbox, "changes": {"added": {"key": 7}}}
    event = {"id": "", "source": "", "type": "x", "time": now(), "dunnageformat": FORMAT, "data": fact}
    await live.fleet.log.append(live.fleet.mirror.tip, [Entry("x", encode(event))])
    await live.cli("replay", "--since", fact["revision"], "--export", path := tmp_path / "fleet.jsonl")
    await live.cli("restore", path, "--replace")
    await live.spawn_ready("ledger")
    await eventually(lambda: live.redis.hget(live.fleet.snapshot.key("added"), "key"))
    assert "Redis equals the log" in (await live.cli("replay", "--verify")).stdout
