"""The interface through which a caller with a clock times decisions. No decision depends on it."""

from collections.abc import Callable
from typing import Protocol

# Called when a step has run, with its name, and with None after work that belongs to no step.
Lap = Callable[[str | None], None]


class Stopwatch(Protocol):
    def start(self) -> bool:
        """A decision begins. Returns whether its steps are to be timed too."""

    def lap(self, step: str | None) -> None: ...

    def stop(self) -> None: ...
