"""A write that the cluster keeps refusing is tried less and less often, however busy the cluster is."""

import asyncio
from itertools import pairwise
from types import SimpleNamespace

import pytest

from dunnage.engine.state import State
from dunnage.platforms.kubernetes.base.kinds import GROUPS
from dunnage.platforms.kubernetes.client.api import ApiError
from dunnage.platforms.kubernetes.watch.cluster_state import ClusterOptions, ClusterState
from dunnage.platforms.kubernetes.watch.housekeeping import Housekeeper
from dunnage.runtime.base.tasks import task_group
from dunnage.workers.actuator.calls import PlatformAction, calling


class Refuser:
    """Refuses every call, on a clock of its own."""

    def __init__(self):
        self.now, self.calls = 0, []

    async def patch(self, *_):
        self.calls.append(self.now)
        raise ApiError(403, "forbidden")

    async def pauses(self, prod):
        """Between the calls of ten minutes, with a prod each second."""
        for second in range(600):
            self.now = second
            prod()
            for _ in range(5):
                await asyncio.sleep(0)
        return [later - earlier for earlier, later in pairwise(self.calls)]


@pytest.fixture
async def api(monkeypatch):
    refuser = Refuser()
    monkeypatch.setattr(asyncio.get_running_loop(), "time", lambda: refuser.now)
    return refuser


async def test_the_actuator_backs_off(api):
    mirror = SimpleNamespace(state=State(), live=True)
    fleet = SimpleNamespace(name="f", mirror=mirror, inbox=SimpleNamespace(publish=None))
    async with calling(fleet) as calls:
        pauses = await api.pauses(lambda: calls.want([PlatformAction("n1", "mark", api.patch)]))
    assert (pauses[:5], pauses[-2:]) == ([2, 2, 2, 4, 8], [30, 30])


async def test_the_housekeeping_backs_off(api):
    cluster_state = ClusterState(ClusterOptions(marking=True), print)
    group = (
        b'{"metadata": {"name": "g"}, "status": {"numMatched": 0, "state": "Satisfied", "assignments": []}}'
    )
    cluster_state.store.put(GROUPS, "g", GROUPS.decode(group))
    cluster_state.events()
    keeper = Housekeeper(api, cluster_state)
    async with task_group(keeper.run()):
        pauses = await api.pauses(lambda: keeper.update(groups=True))
    assert (pauses[:3], pauses[-2:]) == ([2, 4, 8], [30, 30])
