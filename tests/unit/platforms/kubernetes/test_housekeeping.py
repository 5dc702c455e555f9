"""A write that the cluster keeps refusing is tried less and less often, however busy the cluster is."""

from dunnage.platforms.kubernetes.base.kinds import GROUPS
from dunnage.platforms.kubernetes.base.settings import ClusterOptions
from dunnage.platforms.kubernetes.watch.cluster_state import ClusterState
from dunnage.platforms.kubernetes.watch.housekeeping import Housekeeper
from dunnage.runtime.base.tasks import task_group
from tests.support.refuser import Refuser


async def test_the_housekeeping_backs_off(monkeypatch):
    api = Refuser(monkeypatch)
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
