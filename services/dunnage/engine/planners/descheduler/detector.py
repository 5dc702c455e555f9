"""What a detector is. This is the interface for plug-ins too."""

from collections.abc import Collection, Iterable, Iterator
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


class NodeDetector(Named, frozen=True):
    """A built-in detector that judges node by node, so that only nodes which changed are judged again."""

    def suspects(self, state: State) -> Iterable[str]:
        """Every node that may have a candidate."""
        raise NotImplementedError

    def detect_on(self, state: State, node: str) -> Iterator[Candidate]:
        """As `Detector.detect`. It may read only that node, its workloads, the policy and its `groups`."""
        raise NotImplementedError

    def groups(self, state: State, node: str) -> Collection[str]:
        """The groups whose members on other nodes have a say."""
        return ()
