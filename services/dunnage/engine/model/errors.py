"""What the engine raises to its callers. It imports nothing, so catching one costs no start-up time."""


class UnknownStep(ValueError):
    """A policy names a pipeline or step that this process lacks, or gives it wrong parameters."""
