"""The errors that the engine raises to its callers. This module imports nothing, so it is quick to load."""


class UnknownStep(ValueError):
    """A policy names a pipeline or step that this process lacks, or gives it wrong parameters."""


class StepFailed(Exception):
    """A plug-in's filter, weigher or detector has raised an error, or has given an unusable result."""
