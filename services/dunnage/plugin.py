"""The public names for third-party filters, weighers and detectors."""

from dunnage.engine.model.shape import Shape
from dunnage.engine.planners.descheduler.detector import Candidate, Detector
from dunnage.engine.scoring.node_rows import Mask, Rows, Scores
from dunnage.engine.scoring.plugin_columns import PluginColumns as Columns
from dunnage.engine.scoring.steps import Filter, Weigher
from dunnage.engine.state import State

__all__ = [
    "Candidate",
    "Columns",
    "Detector",
    "Filter",
    "Mask",
    "Rows",
    "Scores",
    "Shape",
    "State",
    "Weigher",
]
