"""Reads the selection of a maintenance, for `plan` and `maintain`."""

from msgspec import ValidationError

from dunnage.cli.base.errors import BadInput
from dunnage_schemas.codec import convert
from dunnage_schemas.inbound import MaintenanceRequest


def maintenance_request(selection: str, at_once: int | None, cold: bool | None) -> MaintenanceRequest:
    key, equals, value = selection.partition("=")
    if not (key and equals):
        raise BadInput(f"give the nodes as KEY=VALUE, such as rack=a, and not as {selection!r}")
    try:
        return convert({"key": key, "value": value, "atOnce": at_once, "cold": cold}, MaintenanceRequest)
    except ValidationError as error:
        raise BadInput(f"the selection is too long: {error}") from None
