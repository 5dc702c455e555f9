"""Exponential back-off, which every retry loop shares."""


class Backoff:
    """Gives the pauses of one retry loop, and tells the loop which of its failures are worth logging."""

    def __init__(self, first: float, longest: float, *, doubles_after: int = 1) -> None:
        """The first `doubles_after` pauses last `first` seconds. Each later one doubles, up to `longest`."""
        self._first, self._longest, self._doubles_after = first, longest, doubles_after
        self.reset()

    def reset(self) -> None:
        """Start again from the first pause. A loop calls this after a success."""
        self._pause, self._count = self._first, 0
        # The cause of the last failure, or None if there has been none since the reset.
        self.cause: str | None = None

    def next_pause(self) -> float:
        """Return how many seconds to wait before the next try."""
        self._count += 1
        if self._count > self._doubles_after:
            self._pause = min(2 * self._pause, self._longest)
        return self._pause

    def is_new(self, cause: str) -> bool:
        """Remember the cause of a failure, and return whether it differs from the last one."""
        last, self.cause = self.cause, cause
        return cause != last
