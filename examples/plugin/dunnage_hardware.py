"""A filter, a weigher and a detector, for a fleet whose old hardware is being retired."""

from dunnage.plugin import Candidate, Detector, Filter, Weigher


class NotRetiring(Filter, frozen=True):
    name = "not-retiring"
    label: str = "retiring"

    def passes(self, nodes, shape, rows):
        return nodes.where(self, lambda node: self.label not in node.labels, rows)

    def causes(self, nodes, shape, rows):
        return [("being retired", None)]


class Newer(Weigher, frozen=True):
    """1 for a node whose label `generation` is the `latest`, and less for older ones."""

    name = "newer"
    latest: int

    def __post_init__(self):
        if self.latest < 1:
            raise ValueError("latest must be at least 1")

    def scores(self, nodes, shape, rows):
        def generation(node):
            written = node.labels.get("generation", "")
            return int(written) if written.isdecimal() else 0

        return nodes.of_nodes(self, generation, rows) / self.latest


class Retiring(Detector, frozen=True):
    name = "retiring"
    label: str = "retiring"

    def detect(self, state, now):
        for node in sorted(name for name, node in state.nodes.items() if self.label in node.labels):
            for workload in sorted(state.accounts.of(node).residents):
                yield Candidate(state.workloads[workload], f"{node} is being retired")
