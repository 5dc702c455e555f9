"""What a second ledger, a lost write or a running worker may do to checkpoints, Redis and a restore."""

import asyncio

import pytest

from dunnage.files.storage import folds
from dunnage.files.storage.archive import create_archive, open_archive
from dunnage.files.storage.folds import EncodedState
from dunnage.runtime.admin import backup
from dunnage.runtime.base.tasks import Interrupted, supervise, task_group
from dunnage.runtime.broker import streams
from tests.support.fleets import nodes


async def logged(live, count):
    """A log with so many nodes, and no ledger. Returns its last revision."""
    stop = await live.start("ledger")
    revision = (await live.publish(nodes(count))).revision
    await stop()
    return revision


async def save(fleet, revision):
    image = EncodedState()
    return await fleet.checkpoints.save(image, await fleet.history.advance(image, revision))


async def lose_chunks(live, since):
    """As the client does when a write was stored but not acknowledged."""
    stream = live.fleet.checkpoints.stream
    await live.jetstream.purge_stream(stream, subject=(await live.jetstream.get_msg(stream, since)).subject)


async def test_a_checkpoint_that_a_paused_ledger_saves_late_does_not_cost_the_newer_one(live):
    end, checkpoints = await logged(live, 30), live.fleet.checkpoints
    await save(live.fleet, 5)
    await save(live.fleet, end)
    await checkpoints.trim_to(await save(live.fleet, 15))
    assert [one.revision for one in await checkpoints.listed()] == [15, end]
    assert len((await checkpoints.newest(EncodedState()))[0].state().nodes) == 30


async def test_a_failed_second_save_of_a_revision_leaves_the_first(live):
    end, checkpoints = await logged(live, 3), live.fleet.checkpoints
    await checkpoints.trim_to(await save(live.fleet, end))
    image, tip = await checkpoints.newest(EncodedState())
    await lose_chunks(live, (await checkpoints.save(image, tip)).since)
    assert await live.fleet.history.base() == image


async def test_a_checkpoint_without_its_contents_is_passed_over_and_nothing_is_trimmed_to_it(live):
    await logged(live, 30)
    checkpoints, good, bad = live.fleet.checkpoints, await save(live.fleet, 5), await save(live.fleet, 15)
    await lose_chunks(live, bad.since)
    assert await checkpoints.listed() == [good]
    with pytest.raises(Interrupted, match="revision 15 is gone"):
        await checkpoints.trim_to(bad)
    await live.redis.delete(*await live.redis.keys(live.fleet.snapshot.key("*")))
    assert len((await live.fleet.new_mirror().catch_up()).nodes) == 30
    assert (await live.fleet.log.info()).state.first_seq == 1


async def test_a_rebuild_notices_that_redis_lost_one_of_its_writes(live, monkeypatch):
    await save(live.fleet, await logged(live, 10))
    kept, calls = live.fleet.snapshot, []
    await live.redis.delete(*await live.redis.keys(kept.key("*")))

    async def lose_the_third(*arguments, run=kept._run):
        calls.append(arguments)
        if len(calls) != 3:
            await run(*arguments)

    monkeypatch.setattr(folds, "_RECORDS_AT_ONCE", 2)
    monkeypatch.setattr(kept, "_run", lose_the_third)
    async with task_group(
        supervise("the snapshot", lambda: kept.keep(live.fleet.log, live.fleet.checkpoints))
    ):
        await live.assert_redis_equals_the_log()


@pytest.mark.parametrize("worker", ["ledger", "watcher"])
async def test_restore_refuses_while_a_worker_holds_a_lease_though_it_does_not_answer(live, tmp_path, worker):
    await logged(live, 2)
    await backup.back_up(live.fleet, path := tmp_path / "fleet.jsonl")
    leases = await live.jetstream.key_value("dunnage-leases")

    async def renew():
        while await leases.put(f"{live.name}.{worker}", b"stuck"):
            await asyncio.sleep(0.5)

    async with task_group(renew()):
        refusal = await live.cli("restore", path, "--replace", status=1)
    assert f"the {worker} of the fleet" in refusal.stderr


async def test_a_restore_that_a_worker_gets_ahead_of_says_so_and_can_be_run_again(
    live, tmp_path, monkeypatch
):
    await logged(live, 2)
    await backup.back_up(live.fleet, path := tmp_path / "fleet.jsonl")

    async def after_a_worker(*arguments):
        monkeypatch.undo()
        await live.fleet.ensure_streams()
        return await streams.ensure_stream(*arguments)

    monkeypatch.setattr(streams, "ensure_stream", after_a_worker)
    with open_archive(path) as archive, pytest.raises(Interrupted, match="a worker is running"):
        await backup.restore(live.fleet, archive)
    with open_archive(path) as archive:
        await backup.restore(live.fleet, archive)
    assert len((await live.state()).nodes) == 2


async def test_an_export_that_starts_after_the_first_fact_is_restored_with_that_facts_records(live, tmp_path):
    await logged(live, 1)
    await live.fleet.history.advance(image := EncodedState(), 1)
    with create_archive(path := tmp_path / "fleet.jsonl", live.name, image):
        pass
    with open_archive(path) as archive:
        await backup.restore(live.fleet, archive)
    assert await live.fleet.history.base() == image


async def test_a_backup_that_trimming_overtakes_starts_again(live, tmp_path, monkeypatch):
    end = await logged(live, 10)

    async def overtaken(base=live.fleet.history.base):
        monkeypatch.undo()
        image = await base()
        await live.fleet.checkpoints.trim_to(await save(live.fleet, 5))
        return image

    monkeypatch.setattr(live.fleet.history, "base", overtaken)
    await backup.back_up(live.fleet, path := tmp_path / "fleet.jsonl")
    with open_archive(path) as archive:
        assert (archive.base.revision, len(list(archive.facts()))) == (5, end - 5)


async def test_a_half_restored_fleet_is_not_backed_up_over_its_backup(live, tmp_path, monkeypatch):
    await logged(live, 2)
    await live.fleet.inbox.publish(nodes(3))
    await backup.back_up(live.fleet, path := tmp_path / "fleet.jsonl")
    whole = path.read_bytes()

    async def break_off(*_, **__):
        raise Interrupted("broken off")

    monkeypatch.setattr(live.fleet.inbox, "forward", break_off)
    with open_archive(path) as archive, pytest.raises(Interrupted, match="broken off"):
        await backup.restore(live.fleet, archive)
    with pytest.raises(Interrupted, match="being restored"):
        await backup.back_up(live.fleet, path)
    assert path.read_bytes() == whole
