"""JSON replies, and the status that each kind of failure gets."""

from collections.abc import Mapping

from litestar import Response
from litestar.types import ExceptionHandlersMap
from msgspec import UNSET, Struct, UnsetType

from dunnage.files.errors import BadValue
from dunnage.runtime.base.tasks import OUTAGES, describe
from dunnage.workers.api.fleets import FleetNotNamed
from dunnage_schemas.codec import encode

Reply = Response[bytes]

JSON_TYPE = "application/json"
EVENT_TYPE = "application/cloudevents+json"
BATCH_TYPE = "application/cloudevents-batch+json"


class Failure(Struct):
    """400 bad input, 401 no valid token, 403 another origin or host, 404 no such fleet or workload,
    413 too large, 415 another content type, 503 try again.

    `field` is the parameter at fault, and `index` the place of the event at fault, from 0.
    `stored` says how many of the first events are known to be stored.
    """

    error: str
    field: str | UnsetType = UNSET
    index: int | UnsetType = UNSET
    stored: int | UnsetType = UNSET


def reply(value: object, status: int = 200, headers: Mapping[str, str] | None = None) -> Reply:
    """A `value` that is bytes is taken to be JSON already."""
    body = value if isinstance(value, bytes) else encode(value)
    return Response(body, status_code=status, media_type=JSON_TYPE, headers=headers)


def unavailable(error: BaseException, stored: int | UnsetType = UNSET) -> Reply:
    return reply(Failure(describe(error), stored=stored), 503, {"Retry-After": "1"})


FAILURES: ExceptionHandlersMap = {
    FleetNotNamed: lambda _, error: reply(Failure(str(error), field="fleet"), 400),
    BadValue: lambda _, error: reply(Failure(str(error)), 400),
    **dict.fromkeys(OUTAGES, lambda _, error: unavailable(error)),
}
