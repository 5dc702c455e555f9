"""Wraps a plug-in's step, so that it gets plain input, may give plain results, and is named when it fails."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from datetime import datetime
from functools import lru_cache
from pathlib import Path
from traceback import walk_tb
from typing import Any

import numpy as np
from msgspec import defstruct
from numpy.typing import NDArray

from dunnage.engine.model.errors import StepFailed
from dunnage.engine.model.shape import Shape
from dunnage.engine.planners.descheduler.detector import Candidate
from dunnage.engine.scoring.columns import Columns
from dunnage.engine.scoring.node_rows import Mask, RowNumbers, Rows
from dunnage.engine.scoring.plugin_columns import PluginColumns
from dunnage.engine.state import State


@lru_cache
def guarded(kind: Any, what: str) -> Any:
    """Return a subclass of a plug-in's class, whose methods call those of the plug-in."""
    guard = _Guard(kind, what)
    names = [name for name in ("passes", "causes", "scores", "detect") if hasattr(kind, name)]
    names += ["context"] if what != "detector" and kind.has_context() else []
    methods = {name: _as_method(getattr(guard, name)) for name in names}
    return defstruct(kind.__name__, [], bases=(kind,), namespace=methods, frozen=True)


def _as_method(call: Callable[..., object]) -> Callable[..., object]:
    return lambda step, *arguments: call(step, *arguments)


class _Guard:
    def __init__(self, kind: Any, what: str) -> None:
        self._kind, self._what = kind, what

    def passes(self, step: Any, nodes: Columns, shape: Shape, rows: Rows) -> Mask | None:
        with self._naming_failures():
            view, present, numbers = _input(step, nodes, rows)
            return _for_each_row(self._kind.passes(step, view, shape, numbers), present, np.bool_)

    def causes(self, step: Any, nodes: Columns, shape: Shape, rows: Rows) -> list[tuple[str, Mask | None]]:
        with self._naming_failures():
            view, present, numbers = _input(step, nodes, rows)
            causes = self._kind.causes(step, view, shape, numbers)
            return [(str(words), _for_each_row(meant, present, np.bool_)) for words, meant in causes]

    def scores(self, step: Any, nodes: Columns, shape: Shape, rows: Rows) -> NDArray[Any] | None:
        with self._naming_failures():
            view, present, numbers = _input(step, nodes, rows)
            scores = _for_each_row(self._kind.scores(step, view, shape, numbers), present, np.float64)
            # A cached weigher also scores the nodes that the filters remove, whose scores do not matter.
            if scores is not None and not step.cached_by and not np.isfinite(scores).all():
                raise ValueError("it gave a score that is NaN or infinite")
            return scores

    def context(self, step: Any, nodes: Columns, shape: Shape) -> object:
        with self._naming_failures():
            return self._kind.context(step, _view(step, nodes), shape)

    def detect(self, step: Any, state: State, now: datetime) -> Iterator[Candidate]:
        with self._naming_failures():
            for given in self._kind.detect(step, state, now) or ():
                workload, *rest = Candidate(*given)
                record = state.workloads[workload if isinstance(workload, str) else workload.name]
                yield Candidate(record, *rest)  # type: ignore[arg-type]

    @contextmanager
    def _naming_failures(self) -> Iterator[None]:
        try:
            yield
        except StepFailed:
            raise
        except Exception as error:
            frames = walk_tb(error.__traceback__)
            places = [
                f" at line {line} of {Path(frame.f_code.co_filename).name}"
                for frame, line in frames
                if frame.f_globals.get("__name__") == self._kind.__module__
            ]
            step = f"the {self._what} {self._kind.name}"
            raise StepFailed(f"{step} failed{''.join(places[-1:])}: {error!r:.500}") from error


def _view(step: object, nodes: Columns | PluginColumns) -> PluginColumns:
    """A step that calls another of its own methods passes on the view that it was given."""
    return nodes if isinstance(nodes, PluginColumns) else PluginColumns(nodes, step)


def _input(step: object, nodes: Columns, rows: Rows) -> tuple[PluginColumns, Mask, RowNumbers]:
    """Return the step's view, which of the rows have a node, and the numbers of those."""
    present = nodes.present[rows]
    return _view(step, nodes), present, nodes.numbers(rows)[present]


def _for_each_row(result: object, present: Mask, kind: type) -> NDArray[Any] | None:
    """Spread a result for the rows that have a node over all rows. One value stands for all of them."""
    if result is None:
        return None
    given: NDArray[Any] = np.asarray(list(result) if isinstance(result, Iterator) else result, kind)
    wanted = int(present.sum())
    if given.shape not in ((), (wanted,)):
        raise ValueError(f"it gave {given.size} results for {wanted} rows")
    spread: NDArray[Any] = np.zeros(len(present), kind)
    spread[present] = given
    return spread
