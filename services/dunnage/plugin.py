"""The public names for third-party filters, weighers and detectors."""

from dunnage.engine.columns import Columns, Mask, Rows, Scores
from dunnage.engine.planners.descheduler.detector import Candidate, Detector
from dunnage.engine.shape import Shape
from dunnage.engine.state import State
from dunnage.engine.steps import Filter, Weigher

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
