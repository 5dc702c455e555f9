"""The filters that run only where a pipeline names them."""

from collections.abc import Hashable

from dunnage.engine.model.shape import Shape
from dunnage.engine.scoring.columns import Columns
from dunnage.engine.scoring.node_rows import Mask, Rows
from dunnage.engine.scoring.steps import Filter, QuickFilter
from dunnage.engine.scoring.steps.filters import Causes
from dunnage_schemas.base import Name
from dunnage_schemas.records import NodeRecord


def _listed(node: NodeRecord, label: str) -> frozenset[str]:
    return frozenset(item.strip() for item in node.labels.get(label, "").split(",")) - {""}


class ExcludedNodes(QuickFilter, frozen=True):
    name = "excluded-nodes"
    nodes: tuple[str, ...] = ()

    def passes(self, nodes: Columns, shape: Shape, rows: Rows) -> Mask | None:
        return ~nodes.named(self.nodes)[rows] if self.nodes else None

    def causes(self, nodes: Columns, shape: Shape, rows: Rows) -> Causes:
        return [("excluded by the pipeline", None)]

    def trusts(self, node_name: str) -> bool:
        return node_name not in self.nodes


class ListedProjects(QuickFilter, frozen=True):
    """A node whose `label` lists projects, with commas between them, takes only their workloads."""

    name = "listed-projects"
    label: Name

    def passes(self, nodes: Columns, shape: Shape, rows: Rows) -> Mask:
        def admits(node: NodeRecord) -> bool:
            projects = _listed(node, self.label)
            return not projects or shape.tags.project in projects

        return nodes.where(("projects", self.label, shape.tags.project), admits, rows)

    def causes(self, nodes: Columns, shape: Shape, rows: Rows) -> Causes:
        return [("kept for other projects", None)]

    def trusts(self, node_name: str) -> bool:
        return False


class LabelNeedsTrait(QuickFilter, frozen=True):
    """A workload whose `label` starts with one of the prefixes, and is not exempt, needs the trait.

    An empty label says that the platform could not read its value. Such a workload may go nowhere.
    """

    name = "label-needs-trait"
    label: Name
    prefixes: tuple[str, ...]
    trait: Name
    exempt: tuple[str, ...] = ()

    def passes(self, nodes: Columns, shape: Shape, rows: Rows) -> Mask | None:
        value = dict(shape.tags.labels).get(self.label)
        if value == "":
            return ~nodes.present[rows]
        if value is None or value in self.exempt or not value.startswith(self.prefixes):
            return None
        return nodes.where(("trait", self.trait), lambda node: self.trait in node.traits, rows)

    def causes(self, nodes: Columns, shape: Shape, rows: Rows) -> Causes:
        if dict(shape.tags.labels).get(self.label) == "":
            return [(f"ruled out, since its {self.label} could not be read", None)]
        return [(f"without the trait {self.trait}", None)]

    def trusts(self, node_name: str) -> bool:
        return False


class LikeSource(QuickFilter, frozen=True):
    """A running workload moves only to a node with the `same` labels as its own, and with at least the
    items that its own lists under the `covering` labels."""

    name = "like-source"
    same: tuple[str, ...] = ()
    covering: tuple[str, ...] = ()

    def passes(self, nodes: Columns, shape: Shape, rows: Rows) -> Mask | None:
        if shape.source is None:
            return None
        needed = self._likeness(_source(nodes, shape))
        if needed is None:
            return ~nodes.present[rows]
        values, lists = needed

        def alike(node: NodeRecord) -> bool:
            return values == tuple(map(node.labels.get, self.same)) and all(
                items <= _listed(node, label) for label, items in zip(self.covering, lists, strict=True)
            )

        return nodes.where((self, needed), alike, rows)

    def context(self, nodes: Columns, shape: Shape) -> Hashable:
        return self._likeness(_source(nodes, shape))

    def causes(self, nodes: Columns, shape: Shape, rows: Rows) -> Causes:
        relation = "unlike" if _source(nodes, shape) else "not comparable with the unknown"
        return [(f"{relation} {shape.source}", None)]

    def _likeness(
        self, node: NodeRecord | None
    ) -> tuple[tuple[str | None, ...], tuple[frozenset[str], ...]] | None:
        if node is None:
            return None
        return tuple(map(node.labels.get, self.same)), tuple(_listed(node, key) for key in self.covering)


def _source(nodes: Columns, shape: Shape) -> NodeRecord | None:
    return nodes.nodes[nodes.row_of[shape.source]] if shape.source in nodes.row_of else None


BUILT_IN: tuple[type[Filter], ...] = (ExcludedNodes, ListedProjects, LabelNeedsTrait, LikeSource)
