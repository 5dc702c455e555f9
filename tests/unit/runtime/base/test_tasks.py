import asyncio
from contextlib import suppress
from unittest.mock import Mock

import pytest

from dunnage.runtime.base import tasks
from dunnage.runtime.base.tasks import Interrupted, end, supervise, task_group


async def stubborn(ended):
    """Swallows its first cancellation, as nats-py can."""
    try:
        with suppress(asyncio.CancelledError):
            await asyncio.Event().wait()
        await asyncio.Event().wait()
    finally:
        ended.append(True)


async def fail():
    raise Interrupted("lost")


async def test_a_failure_ends_even_a_block_that_swallows_a_cancellation():
    ended = []
    with pytest.raises(Interrupted, match="lost"):
        async with task_group(fail()):
            await stubborn(ended)
    assert (ended, asyncio.current_task().cancelling()) == ([True], 0)


async def test_cancelling_a_block_ends_its_stubborn_tasks_too():
    ended, entered = [], asyncio.Event()

    async def block():
        async with task_group(stubborn(ended)):
            await asyncio.sleep(0)
            entered.set()
            await asyncio.Event().wait()

    task = asyncio.create_task(block())
    await entered.wait()
    await end(task)
    assert (ended, task.cancelled()) == ([True], True)


async def test_work_is_started_again_after_outages_and_faults_alike():
    errors = [Interrupted("away"), KeyError("fault")]

    async def work():
        if errors:
            raise errors.pop()

    await supervise("the work", work)
    assert errors == []


async def test_an_outage_that_goes_on_is_logged_once_for_each_cause(monkeypatch):
    monkeypatch.setattr(tasks, "log", log := Mock())
    causes = ["full", "away", "away", "away"]

    async def work():
        if causes:
            raise Interrupted(causes.pop())

    await supervise("the work", work)
    assert [call.kwargs["cause"] for call in log.warning.call_args_list] == ["away", "full"]
