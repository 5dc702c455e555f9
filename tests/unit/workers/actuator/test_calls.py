"""When the actuator makes its calls."""

import asyncio
from contextlib import aclosing
from functools import partial
from types import SimpleNamespace
from unittest.mock import AsyncMock

from dunnage.engine.state import State
from dunnage.workers.actuator import calls, congestion
from dunnage.workers.actuator.calls import Calls, PlatformAction
from dunnage.workers.actuator.congestion import Congestion
from tests.support.live import eventually
from tests.support.refuser import Refuser


async def test_a_failing_call_backs_off_however_often_the_state_changes(monkeypatch):
    api = Refuser(monkeypatch)
    mirror = SimpleNamespace(state=State(), live=True)
    fleet = SimpleNamespace(name="f", mirror=mirror, inbox=SimpleNamespace(publish=None))
    async with aclosing(Calls(fleet)) as making:
        pauses = await api.pauses(lambda: making.want([PlatformAction("n1", "mark", api.patch)]))
    assert (pauses[:5], pauses[-2:]) == ([2, 2, 2, 4, 8], [30, 30])


async def test_a_call_that_only_informs_waits_for_congested_urgent_calls_but_not_for_ever(monkeypatch):
    clock, made, answered = SimpleNamespace(now=0.0), [], asyncio.Event()
    for module in (calls, congestion):
        monkeypatch.setattr(module, "monotonic", lambda: clock.now)
    monkeypatch.setattr(calls, "_LOOK_AGAIN_SECONDS", 0)

    async def call(name):
        made.append(name)
        await answered.wait()

    def action(name, **fields):
        return PlatformAction(name, name, partial(call, name), **fields)

    mirror = SimpleNamespace(state=State(), live=True)
    fleet, shared = SimpleNamespace(name="f", mirror=mirror, inbox=AsyncMock()), Congestion()
    async with aclosing(Calls(fleet, shared, urgent=True)) as urgent, aclosing(Calls(fleet, shared)) as other:
        urgent.want(action(f"w{number}") for number in range(100))
        patient = action("patient", gives_way=20)
        other.want(
            [action("mark"), action("prompt", gives_way=0.5), action("overtaken", gives_way=20), patient]
        )
        assert list(other.running) == ["mark"]
        clock.now = 0.6
        await eventually(lambda: "prompt" in made)
        other.want([patient])
        assert "patient" not in other.running
        clock.now = 2
        await eventually(lambda: "patient" in made)
    assert "overtaken" not in made
