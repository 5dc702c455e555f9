"""Stored data of other versions. The files under fixtures/format-1 are recordings, and must never change.

`servers.json.gz` is a simulated fleet's streams and Redis hashes, with what `get -o json` then printed.
`backup.jsonl.gz` is a backup of that fleet, from a checkpoint at revision 280. `checkpoint.jsonl.gz` is
such a checkpoint's object, and `checkpoint.json` its description.
"""

import gzip
import json
from pathlib import Path

import pytest
from msgspec import Raw
from nats.js.api import ObjectMeta

from dunnage.files.errors import BadFile
from dunnage.files.storage.archive import open_archive
from dunnage.files.storage.formats import NewerFormat
from dunnage.runtime.admin import backup, views
from dunnage.runtime.broker.tail import Tip
from dunnage.runtime.store.log import Entry
from dunnage_schemas.codec import decode, to_builtins
from dunnage_schemas.facts import FACTS, Event
from tests.support.fleets import workload

FOLDER = Path(__file__).parents[1] / "fixtures/format-1"
RECORDED = json.loads(gzip.decompress((FOLDER / "servers.json.gz").read_bytes()))


def covers(found, recorded):
    """Whether all that was recorded is still there."""
    if isinstance(recorded, dict):
        return all(key in found and covers(found[key], one) for key, one in recorded.items())
    if isinstance(recorded, list):
        return len(found) == len(recorded) and all(map(covers, found, recorded))
    return found == recorded


def assert_it_is_the_recorded_fleet(state):
    shown = {
        "nodes": [views.node_view(state, one) for _, one in sorted(state.nodes.items())],
        "workloads": [
            views.workload_view(state, one) for one in views.listed_workloads(state.workloads.values())
        ],
        "moves": list(map(views.move_view, views.listing(state, views.Kind.moves).records)),
        "pools": [views.pool_view(state, one) for one in state.pools.values()],
    }
    assert [kind for kind in shown if not covers(to_builtins(shown[kind]), RECORDED["get"][kind])] == []


async def load_streams(live):
    for one in (*RECORDED["streams"]["log"], *RECORDED["streams"]["dead"]):
        subject = one["subject"].replace("default", live.name)
        await live.jetstream.publish(subject, one["data"].encode(), headers=one["headers"])


def test_every_recorded_fact_is_read_whole():
    for one in RECORDED["streams"]["log"]:
        event = decode(one["data"].encode(), Event[Raw])
        assert covers(to_builtins(decode(event.data, FACTS[event.type])), json.loads(one["data"])["data"])


@pytest.mark.parametrize("source", ["log", "redis"])
async def test_a_recorded_fleet_opens_and_goes_on(live, source):
    await load_streams(live)
    if source == "redis":
        for key, fields in RECORDED["redis"].items():
            renamed = {name.replace("{default}", f"{{{live.name}}}"): one for name, one in fields.items()}
            await live.redis.hset(key.replace("default", live.name), mapping=renamed)
        await live.jetstream.purge_stream(f"dunnage-log-{live.name}", seq=len(RECORDED["streams"]["log"]))
    assert_it_is_the_recorded_fleet(await live.state())
    assert [one.event_type for one in await live.fleet.dead.listed()] == ["node.observed"]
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
    await live.redis.hset(live.fleet.snapshot.key("head"), mapping={"revision": 1, "format": 2})
    assert (
        "format 2 and this Dunnage reads 1: upgrade it" in (await live.cli("get", "nodes", status=1)).stderr
    )
    (path := tmp_path / "later.jsonl").write_text('{"type": "archive.started", "data": {"format": 2}}')
    with pytest.raises(BadFile, match="format 2"), open_archive(path):
        pass
