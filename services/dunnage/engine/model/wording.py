"""Counts in sentences. This module imports nothing, so it is quick to load."""


def counted(count: int, noun: str) -> str:
    return f"{count:,} {noun}{'' if count == 1 else 's'}"
