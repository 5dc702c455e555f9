"""Keeps moving the workloads marked `alwaysMigrate`, to exercise a platform's migrations."""

from collections.abc import Iterator
from datetime import datetime, timedelta

from dunnage.engine.planners.descheduler.detector import Candidate, Detector
from dunnage.engine.planners.mover import ALWAYS_MIGRATE
from dunnage.engine.rules.mobility import history
from dunnage.engine.state import State

_REST = timedelta(seconds=1)


class AlwaysMigrate(Detector, frozen=True):
    name = ALWAYS_MIGRATE

    def detect(self, state: State, now: datetime) -> Iterator[Candidate]:
        for name in sorted(state.flagged.of("always-migrate")):
            last = history(state, name)[-1:]
            if all(move.finished_at and now - move.finished_at >= _REST for move in last):
                yield Candidate(state.workloads[name], "it is marked to be always migrated")
