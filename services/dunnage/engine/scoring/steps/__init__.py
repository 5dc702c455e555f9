"""The base classes of filters and weighers, for plug-ins too. Steps may import `scoring` and what it may.

A step that declares nothing may depend on anything, and is run anew for every decision. One that sets
`cached_by` promises that its result for a node depends only on that node's record, account and metrics, the
shape, the policy and the step's `context`. Its results are then recomputed only for the nodes that change.
A step's fields are its parameters. `rows` may include spare rows, whose results are ignored.
"""

from collections.abc import Hashable, Iterable
from typing import ClassVar, Literal

from msgspec import Struct

from dunnage.engine.model.shape import Shape
from dunnage.engine.scoring.columns import Columns
from dunnage.engine.scoring.node_rows import Mask, Rows, Scores

# The part of a shape that a step reads: its size (with `migratable`, `alone`, `is_spread`, `urgent`), its
# group, or all of it.
Basis = Literal["size", "group", "shape"]


class Named(Struct, frozen=True, rename="camel", forbid_unknown_fields=True):
    """Something that a policy names, with its parameters as fields."""

    name: ClassVar[str]


class PipelineStep(Named, frozen=True):
    cached_by: ClassVar[Basis | None] = None

    def context(self, nodes: Columns, shape: Shape) -> Hashable:
        """Whatever else in the fleet the result depends on. When it changes, every row is judged again."""
        return None

    @classmethod
    def has_context(cls) -> bool:
        return cls.context is not PipelineStep.context


class Filter(PipelineStep, frozen=True):
    """A hard constraint."""

    def passes(self, nodes: Columns, shape: Shape, rows: Rows) -> Mask | None:
        """Which of the rows may take the workload. None means all."""
        raise NotImplementedError

    def causes(self, nodes: Columns, shape: Shape, rows: Rows) -> Iterable[tuple[str, Mask | None]]:
        """Why these rows failed: words to follow a count of nodes, and the rows meant (None for all)."""
        return [(f"refused by {self.name}", None)]

    def trusts(self, node_name: str) -> bool:
        """Whether a node that another scheduler offers, and of which only the name is known, may pass."""
        return True

    def is_local(self) -> bool:
        """Whether a node that it refused stays refused until that node or the `context` changes."""
        return self.cached_by is not None


class QuickFilter(Filter, frozen=True):
    """A filter that keeps the promise of `cached_by`, but is too quick to be worth caching."""

    def is_local(self) -> bool:
        return True


class Weigher(PipelineStep, frozen=True):
    """A preference. Higher is better, and a range of about one sits well beside the built-in ones."""

    # Its scores compare the nodes that passed the filters, so `rows` are always exactly those.
    relative: ClassVar[bool] = False
    # Its scores are whole levels, of any number. A level outweighs the other weighers where their totals
    # differ by less than its multiplier, and all levels together give way to any greater difference.
    yielding: ClassVar[bool] = False

    def scores(self, nodes: Columns, shape: Shape, rows: Rows) -> Scores | None:
        """A score for each of the rows. None means zero for all."""
        raise NotImplementedError
