"""A fleet's NATS subjects. They hold only its name and an event's type, never an object's name."""

import re

FLEET_NAME = r"[A-Za-z0-9][A-Za-z0-9_-]{0,62}"
# This stands for the type in the subject of a batch whose events have several types.
BATCH = "batch"


def check_fleet_name(fleet: str) -> None:
    if not re.fullmatch(FLEET_NAME, fleet):
        raise ValueError(
            f"{fleet!r} cannot name a fleet, because publishers write that name in subjects: "
            "use up to 63 ASCII letters, digits, '-' and '_', starting with a letter or digit"
        )


def inbox(fleet: str, event_type: str = ">") -> str:
    return f"dunnage.in.{fleet}.{event_type}"


def log(fleet: str, event_type: str = ">") -> str:
    return f"dunnage.log.{fleet}.{event_type}"


def dead(fleet: str) -> str:
    return f"dunnage.dead.{fleet}"


def place(fleet: str) -> str:
    return f"dunnage.rpc.{fleet}.place"


def orders(fleet: str) -> str:
    return f"dunnage.rpc.{fleet}.orders"
