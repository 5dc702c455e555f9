"""Loads third-party filters, weighers and detectors from their entry points."""

from importlib.metadata import entry_points
from typing import Any

from dunnage.cli.base.errors import Failure
from dunnage.cli.config.plugin_guards import guarded
from dunnage.engine.planners.descheduler.detector import Detector
from dunnage.engine.scoring.steps import Filter, Weigher
from dunnage.engine.scoring.steps.catalog import DETECTORS, FILTERS, WEIGHERS, Catalog

_GROUPS: dict[str, tuple[Catalog[Any], type]] = {
    "dunnage.filters": (FILTERS, Filter),
    "dunnage.weighers": (WEIGHERS, Weigher),
    "dunnage.detectors": (DETECTORS, Detector),
}


def load_plugins() -> None:
    installed = entry_points()
    for group, (catalog, base) in _GROUPS.items():
        for entry in installed.select(group=group):
            try:
                kind = entry.load()
                _check(kind, base)
                catalog.register(guarded(kind, catalog.what))
            except Exception as error:
                raise Failure(f"the plug-in {entry.value} in {group} cannot be loaded: {error}") from error


def _check(kind: object, base: type) -> None:
    if not (isinstance(kind, type) and issubclass(kind, base)):
        raise TypeError(f"it is not a subclass of {base.__name__}")
    if not isinstance(getattr(kind, "name", None), str):
        raise TypeError('it needs a line such as name = "my-step", with no type annotation')
