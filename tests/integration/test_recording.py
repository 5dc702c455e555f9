"""The platform is told of each placement that it has carried out, whichever actuator runs."""

from contextlib import asynccontextmanager
from datetime import timedelta
from types import SimpleNamespace

import pytest

from dunnage.engine.planners import ALONE
from dunnage.runtime.base.backoff import Backoff
from dunnage.runtime.base.tasks import Interrupted, task_group
from dunnage.runtime.store.positions import StoredPosition
from dunnage.workers.actuator import recording
from dunnage.workers.actuator.congestion import Congestion
from tests.support.fleets import node, workload
from tests.support.live import all_decided, eventually


class Recorder:
    def __init__(self, refusals=0):
        self.told, self.refusals = [], refusals

    async def placed(self, record, _revision, _at):
        if self.refusals:
            self.refusals -= 1
            raise Interrupted("the platform is away")
        self.told.append(record.name)


@pytest.fixture
async def actuator(live, monkeypatch):
    """Runs the recording of an actuator, on a fleet in which `a`, `b` and `c` are placed."""

    @asynccontextmanager
    async def running(recorder, congestion=None):
        peers = SimpleNamespace(share=lambda: ALONE)
        async with task_group(
            recording.Recording(live.fleet, recorder, peers, congestion or Congestion()).run()
        ):
            yield recorder

    monkeypatch.setattr(recording, "_SAVE_SECONDS", 0)
    monkeypatch.setattr(recording, "Backoff", lambda *_: Backoff(0.01, 0.01))
    await live.start("ledger", "scheduler")
    await live.publish(node("n1"), [workload(name) for name in "abc"])
    await live.until(all_decided(3))
    async with task_group(live.fleet.mirror.follow()):
        await live.fleet.mirror.until(lambda _: True)
        yield running


async def test_the_next_actuator_records_what_the_last_one_still_owed(live, actuator):
    async def has_stored(revision):
        position = await StoredPosition(live.nats, live.name, "recording", None).load()
        return position and position.done >= revision

    async with actuator(Recorder()) as first:
        verdict = await live.publish(workload("a", on="n1"))
        await eventually(lambda: has_stored(verdict.revision))
    verdict = await live.publish(workload("b", on="n1"))
    await live.fleet.mirror.until(lambda state: state.revision >= verdict.revision)
    async with actuator(Recorder(refusals=2)) as second:
        await live.publish(workload("c", on="n1"))
        await eventually(lambda: len(second.told) == 2)
    assert (first.told, sorted(second.told)) == (["a"], ["b", "c"])


async def test_congestion_that_never_ends_only_delays_the_recording(live, actuator, monkeypatch):
    monkeypatch.setattr(recording, "_GIVES_WAY", timedelta(seconds=0.05))
    monkeypatch.setattr("dunnage.workers.actuator.congestion._LULL_SECONDS", 3600)
    (congestion := Congestion()).note()
    async with actuator(Recorder(), congestion) as recorder:
        await live.publish(workload("a", on="n1"))
        assert await eventually(lambda: recorder.told) == ["a"]
