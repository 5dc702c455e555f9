"""A fleet that the released build (commit 1f3d4e8, format 1) left with work in flight opens and goes on.

That build wrote the files under fixtures/format-1/in-flight on its own servers, and they must never change.
`servers.json.gz` has the streams with their settings and headers, the facts that were trimmed from the log,
the Redis hashes, and what `get`, `explain` and `export` printed as JSON. The backup starts at the checkpoint,
and the export at revision 0. When the build was stopped:

- `planned` had a planned move, `running` a running one, and `trainer` one with a GPU;
- `web-1` had departed in a move by replacement, and the successors `api-2` and `job-2` waited for their room;
- room was held for the new workloads `new` and `absent`, and for `waiting`, which had been reported;
- `leaving` had a second hold on another node, and `growing` one for a resize on its own;
- `up` and `down` had unconfirmed grants, two events were unjudged, and one was a dead letter.

Before that, three moves had finished, three holds had been taken up and one had lapsed.
"""

import gzip
import json
from base64 import b64decode
from datetime import datetime
from pathlib import Path

import pytest

from dunnage.files.storage.archive import open_archive
from dunnage.runtime.admin import backup, fleet_export, recovery, views
from dunnage.runtime.admin.verification import verify
from dunnage.runtime.base.tasks import Interrupted, supervise, task_group
from dunnage.runtime.broker.reader import stored
from dunnage.runtime.store import snapshot
from dunnage_schemas.codec import encode, to_builtins
from dunnage_schemas.inbound import GrantConfirmation, MoveFinish, MoveStart, WorkloadRemoval
from dunnage_schemas.quantities import Resources
from tests.support import audit
from tests.support.api import served
from tests.support.fleets import vm, workload
from tests.support.live import eventually
from tests.support.recordings import covers, shown

FOLDER = Path(__file__).parents[1] / "fixtures/format-1/in-flight"
RECORDED = json.loads(gzip.decompress((FOLDER / "servers.json.gz").read_bytes()))
LOG, CHECKPOINTS = "dunnage-log-default", "OBJ_dunnage-checkpoints-default"
FACTS = [*RECORDED["trimmedFacts"], *RECORDED["streams"][LOG]["messages"]]


async def load_stream(live, name, *, trimmed):
    def renamed(text):
        return text.replace("default", live.name)

    config, messages = RECORDED["streams"][name]["config"], RECORDED["streams"][name]["messages"]
    first = messages[0]["sequence"]
    if name != CHECKPOINTS:
        await live.jetstream.delete_stream(renamed(name))
    # The metadata is the server's own.
    settings = renamed(json.dumps(config | {"metadata": {}})).encode()
    assert (
        b'"error"'
        not in (await live.nats.request(f"$JS.API.STREAM.CREATE.{renamed(name)}", settings, 10)).data
    )
    for message in FACTS if name == LOG else [messages[0]] * (first - 1) + messages:
        body = b64decode(message["base64"]) if "base64" in message else message["data"].encode()
        await live.jetstream.publish(renamed(message["subject"]), body, headers=message["headers"] or None)
    if first > 1 and (trimmed or name != LOG):
        await live.jetstream.purge_stream(renamed(name), seq=first)


async def load_redis(live):
    def renamed(key):
        return key.replace("{default}", f"{{{live.name}}}")

    for key, fields in RECORDED["redis"].items():
        await live.redis.hset(renamed(key), mapping={renamed(name): value for name, value in fields.items()})


async def load(live, source="servers"):
    """Give the fleet all that was on the servers, or only one of the copies of its state."""
    if source in ("backup", "export"):
        with open_archive(FOLDER / f"{source}.jsonl.gz") as archive:
            await backup.restore(live.fleet, archive)
        return
    for name in RECORDED["streams"]:
        if name != CHECKPOINTS or source in ("checkpoint", "servers"):
            await load_stream(live, name, trimmed=source != "log")
    if source in ("redis", "servers"):
        await load_redis(live)


async def start(live, *workers, seconds_later=0):
    """Start workers at the time when the released build was stopped, so that nothing has expired."""
    clock = live.fleet.clock
    clock.advance(datetime.fromisoformat(RECORDED["stoppedAt"]).timestamp() + seconds_later - clock.seconds())

    async def tell_the_time(request):
        await request.respond(encode(clock.seconds()))

    subscription = await live.nats.subscribe(f"dunnage.clock.{live.name}.leader", cb=tell_the_time)
    await live.nats.flush()
    stop = await live.start(*workers)
    await subscription.unsubscribe()
    return stop


def assert_it_shows_what_was_recorded(state):
    """The nodes show what they are charged, so this checks the reserved room too."""
    for kind, recorded in RECORDED["get"].items():
        for found, expected in zip(shown(state, kind), recorded, strict=True):
            assert covers(found, expected), kind
    for name, recorded in RECORDED["explain"].items():
        # A departed workload no longer has a record to explain. Its move and its room are compared above.
        if recorded["state"] == "departed":
            continue
        found = to_builtins(views.explanation_view(state, name))
        if state.undecidable and recorded["state"] == "pending":
            recorded = recorded | {"reason": state.undecidable}
        assert covers(found, recorded), name
    assert covers(to_builtins(fleet_export.exported(state)), RECORDED["export"])
    audit.assert_counters_equal_a_recount(state)


def pod(name, cpu, on=None):
    return vm(name, cpu, on, lineage=name.partition("-")[0], uid=f"{name}-uid")


async def finish_the_work(live):
    """Play the platform's part, until only the hold for `absent` is left."""
    stop = await start(live, "ledger", "scheduler")
    await live.publish(pod("web-2", 2))
    successors = {"web-2": "n4", "api-2": "n4", "job-2": "n2"}
    state = await live.until(lambda state: all(state.workloads[name].node for name in successors))
    assert {name: state.workloads[name].node for name in successors} == successors
    moves = {move.workload: move.id for move in state.active_moves()}
    await live.publish(
        MoveStart(id=moves["planned"]),
        [MoveFinish(id=moves[name], outcome="succeeded") for name in ("planned", "running", "trainer")],
        [pod("web-2", 2, "n4"), pod("api-2", 3, "n4"), pod("job-2", 1, "n2"), WorkloadRemoval(name="api-1")],
        workload("new", 2, gpu=1, on="g2", foreign=True),
        workload("waiting", 4, on="n6", foreign=True),
        [vm("leaving", 2, "n6", foreign=True), vm("growing", 5, "n5", foreign=True)],
        workload("up", 4, on="n6", step={"cpu": 1}, reserved={"cpu": 4}),
        GrantConfirmation(workload="down", reserved=Resources.parse({"cpu": 1})),
    )
    state = await live.until(
        lambda state: list(state.reservations) == ["hold/absent"] and not state.active_moves()
    )
    assert [state.moves[move].state for move in moves.values()] == ["succeeded"] * 6
    assert [state.workloads[name].devices for name in ("new", "trainer")] == [{"gpu": (1,)}, {"gpu": (2,)}]
    assert (state.workloads["up"].held, state.workloads["down"].held) == (None, None)
    await stop()


async def assert_verified(live):
    assert (await verify(live.fleet)).differences == []


async def until_redis_is_rewritten(live):
    async def rewritten():
        head = await live.redis.hgetall(live.fleet.snapshot.key("head"))
        return head.get(b"format") == b"2" and int(head[b"revision"]) == await live.fleet.log.last_revision()

    await eventually(rewritten)


@pytest.mark.parametrize("source", ["log", "redis", "checkpoint", "servers", "backup", "export"])
async def test_the_fleet_shows_what_it_did_and_goes_on_working(live, source):
    await load(live, source)
    assert_it_shows_what_was_recorded(await live.state())
    await finish_the_work(live)

    await start(live, "ledger", seconds_later=3600)
    state = await live.until(lambda state: not state.reservations)
    charged = {node["name"]: node["reserved"]["cpu"] for node in shown(state, "nodes")}
    # An export has neither the unjudged events nor the dead letter.
    kept = source != "export"
    if kept:
        charged[state.workloads["wished"].node] -= 1
    assert charged == {"n1": 3, "n2": 8, "n3": 0, "n4": 6, "n5": 6, "n6": 12, "n7": kept, "g1": 0, "g2": 5}
    assert ("absent" in state.workloads, len(await live.fleet.dead.listed())) == (False, kept)
    audit.assert_counters_equal_a_recount(state)
    await until_redis_is_rewritten(live)
    await assert_verified(live)


async def test_commands_read_and_verify_redis_before_and_after_the_ledger_rewrites_it(live):
    await load(live)
    assert covers(await live.get("workloads"), RECORDED["get"]["workloads"])
    assert f"equals the log at revision {len(FACTS)}" in (await live.cli("replay", "--verify")).stdout
    await start(live, "ledger")
    await until_redis_is_rewritten(live)
    await assert_verified(live)
    workloads = await live.redis.hgetall(live.fleet.snapshot.key("workloads"))
    assert not workloads.keys() & {b"web-1", b"leaving/hold"}
    assert "target" not in json.loads(workloads[b"running"])


async def test_nothing_is_added_to_format_1_redis_and_it_is_rewritten_again_if_it_comes_back(live):
    """A fail-over can bring back the same revision in the old format."""
    await load(live)
    keeper = live.fleet.snapshot
    before = await keeper.tip()
    with pytest.raises(Interrupted, match="rolled back"):
        await keeper._write(before, before._replace(revision=before.revision + 1), 0, {})
    async with task_group(
        supervise("the snapshot", lambda: keeper.keep(live.fleet.log, live.fleet.checkpoints))
    ):
        await until_redis_is_rewritten(live)
        await live.redis.delete(*await live.redis.keys(keeper.key("*")))
        await load_redis(live)
        await until_redis_is_rewritten(live)
    await assert_verified(live)


async def test_a_state_is_not_loaded_from_format_1_redis_that_loses_a_hash_meanwhile(live, monkeypatch):
    await load(live)
    read = snapshot.Snapshot._piece

    async def after_an_eviction(self, table, cursor):
        await live.redis.delete(self.key("workloads"))
        return await read(self, table, cursor)

    monkeypatch.setattr(snapshot.Snapshot, "_piece", after_an_eviction)
    assert await live.fleet.snapshot.load(live.fleet.log, live.fleet.checkpoints) is None


async def test_format_1_redis_is_a_copy_to_recover_from(live):
    await load(live, "redis")
    await live.jetstream.delete_stream(live.fleet.log.stream)
    found = await recovery.assess(live.fleet, await recovery.find_damage(live.fleet))
    assert (found.best.source, found.best.tip.revision) == ("Redis", len(FACTS))
    await recovery.recover(live.fleet, found)
    assert_it_shows_what_was_recorded(await live.state())
    await finish_the_work(live)
    await start(live, "ledger")
    await until_redis_is_rewritten(live)
    await assert_verified(live)


async def test_a_backup_of_a_mixed_log_is_restored_with_each_fact_in_its_own_format(live, tmp_path):
    await load(live, "log")
    stop = await start(live, "ledger")
    await live.publish(pod("web-2", 2), vm("running", 3, "n1", memory="4Gi", labels={"seen": "again"}))
    await stop()
    before = await live.state()
    await backup.back_up(live.fleet, path := tmp_path / "mixed.jsonl")
    with open_archive(path) as archive:
        await backup.restore(live.fleet, archive)

    messages = [message async for message in stored(live.nats, live.fleet.log.stream)]
    old, new = messages[: len(FACTS)], messages[len(FACTS) :]
    assert [message.data.decode() for message in old] == [fact["data"] for fact in FACTS]
    assert [{message.headers["Dunnage-Format"] for message in part} for part in (old, new)] == [{"1"}, {"2"}]
    restored = await live.fleet.new_mirror().catch_up()
    assert (restored.workloads, restored.reservations) == (before.workloads, before.reservations)
    await start(live, "ledger")
    await until_redis_is_rewritten(live)
    await assert_verified(live)


async def test_the_past_of_a_mixed_log_is_read_by_the_commands_and_the_api(live):
    await load(live, "log")
    await finish_the_work(live)
    as_it_was = await live.cli("replay", "--until", len(FACTS), "-o", "json")
    assert covers(json.loads(as_it_was.stdout), RECORDED["export"])
    lines = (await live.cli("events", "--workload", "leaving", "--type", "hold")).stdout.splitlines()
    assert [line.split()[2] for line in lines] == ["hold.taken", "hold.released"]
    what_if = json.loads((await live.cli("replay", "--policy", "pack", "-o", "json")).stdout)
    assert what_if["until"]["revision"] == await live.fleet.log.last_revision()
    async with served(live, "api") as client:
        # The second revision is reached by undoing facts.
        for revision, recorded in (len(FACTS), "get"), (RECORDED["checkpoint"], "getAtCheckpoint"):
            for kind in ("nodes", "workloads", "moves"):
                response = await client.get(f"/v1/{kind}", params={"at": revision})
                assert covers(response.json(), RECORDED[recorded][kind]), (revision, kind)


@pytest.mark.parametrize("name", ["backup", "export"])
def test_a_file_of_format_1_is_replayed_listed_and_exported_again(cli, tmp_path, name):
    path, again = FOLDER / f"{name}.jsonl.gz", tmp_path / "again.jsonl"
    cli("replay", path, "--since", 80, "--export", again)
    for file in (path, again):
        assert covers(cli("replay", file, "-o", "json").json, RECORDED["export"])
        assert cli("events", file).revisions[-1] == len(FACTS)
        assert cli("replay", file, "--policy", "pack", "-o", "json").json["until"]["revision"] == len(FACTS)
    assert cli("events", again, "-o", "json").out.splitlines() == [fact["data"] for fact in FACTS[80:]]
