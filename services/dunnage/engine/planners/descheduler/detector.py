"""The base class of detectors, which name the workloads that should move. Plug-ins use it too."""

from collections.abc import Iterator
from datetime import datetime
from typing import NamedTuple

from dunnage.engine.scoring.steps import Named
from dunnage.engine.state import State
from dunnage_schemas.records import WorkloadRecord


class Candidate(NamedTuple):
    workload: WorkloadRecord
    # Words that can follow "because".
    reason: str
    # The only destination that would help, if there is just one.
    to: str | None = None


class Detector(Named, frozen=True):
    def detect(self, state: State, now: datetime) -> Iterator[Candidate]:
        """Workloads that should leave their nodes, most pressing first.

        A candidate's move, if one is found, is in the state by the time that the next is asked for.
        """
        raise NotImplementedError
