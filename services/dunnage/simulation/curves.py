"""Records a figure over time, and sums it up for a whole run or for each slice of it."""

import numpy as np
from numpy.typing import NDArray

# A run is reported in this many equal slices.
SLICES = 240


class Curve:
    """A step function that starts at 0. Of several values set for one moment, the last counts."""

    def __init__(self, until: float) -> None:
        self.until = until
        self._times, self._values = [0.0], [0.0]

    def set(self, seconds: float, value: float) -> None:
        if seconds == self._times[-1]:
            self._values[-1] = value
        elif value != self._values[-1]:
            self._times.append(seconds)
            self._values.append(value)

    def peak(self) -> float:
        return max(self._values)

    def hours(self) -> float:
        """Returns the area under the curve."""
        return float(self._areas()[-1]) / 3600

    def means(self) -> NDArray[np.float64]:
        """Returns each slice's mean."""
        edges = self._edges()
        return np.diff(np.interp(edges, [*self._times, self.until], self._areas())) / np.diff(edges)

    def peaks(self) -> NDArray[np.float64]:
        """Returns each slice's highest value."""
        edges, values = self._edges(), np.array(self._values, np.float64)
        firsts = np.searchsorted(self._times, edges[:-1], side="right") - 1
        ends = [*np.searchsorted(self._times, edges[1:-1]), len(values)]
        return np.array([values[first:end].max() for first, end in zip(firsts, ends, strict=True)])

    def _edges(self) -> NDArray[np.float64]:
        return np.linspace(0, self.until, SLICES + 1)

    def _areas(self) -> NDArray[np.float64]:
        """Returns the area up to each step, and up to the end."""
        steps = np.diff([*self._times, self.until]) * np.array(self._values, np.float64)
        return np.concatenate(([0.0], np.cumsum(steps)))
