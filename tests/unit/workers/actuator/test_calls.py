"""A call that keeps failing is made less and less often, however often the state changes."""

from contextlib import aclosing
from types import SimpleNamespace

from dunnage.engine.state import State
from dunnage.workers.actuator.calls import Calls, PlatformAction
from tests.support.refuser import Refuser


async def test_the_actuator_backs_off(monkeypatch):
    api = Refuser(monkeypatch)
    mirror = SimpleNamespace(state=State(), live=True)
    fleet = SimpleNamespace(name="f", mirror=mirror, inbox=SimpleNamespace(publish=None))
    async with aclosing(Calls(fleet)) as calls:
        pauses = await api.pauses(lambda: calls.want([PlatformAction("n1", "mark", api.patch)]))
    assert (pauses[:5], pauses[-2:]) == ([2, 2, 2, 4, 8], [30, 30])
