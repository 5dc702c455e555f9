"""The samples of CPU steal that call for action."""

from datetime import datetime

from dunnage.engine.planners.memory.news import Follower
from dunnage.engine.state import State
from dunnage_schemas.model import Metric


class Stealing:
    def __init__(self) -> None:
        self._follower = Follower()
        self._high: dict[str, Metric] = {}

    def samples(self, state: State, now: datetime) -> list[Metric]:
        """The fresh ones that are above the policy's limit, worst first."""
        news, steal = self._follower.news(state, now), state.policy.steal
        if news is None:
            self._high = {}
        if steal is None:
            return []
        for key in state.metrics if news is None else news.metrics:
            one = state.metrics.get(key)
            if one and one.name == steal.metric and one.value > steal.above:
                self._high[key] = one
            else:
                self._high.pop(key, None)
        self._high = {key: one for key, one in self._high.items() if one.at and now - one.at <= steal.max_age}
        return [one for _, one in sorted(self._high.items(), key=lambda item: (-item[1].value, item[0]))]
