"""JSON replies, and the status that each kind of failure gets."""

from collections.abc import Mapping

from litestar import Response
from litestar.types import ExceptionHandlersMap

from dunnage.files.errors import BadValue
from dunnage.runtime.base.tasks import OUTAGES, describe
from dunnage.workers.api.fleets import FleetNotNamed
from dunnage_schemas.codec import encode

Reply = Response[bytes]


def reply(value: object, status: int = 200, headers: Mapping[str, str] | None = None) -> Reply:
    """Bytes are taken to be JSON already."""
    body = value if isinstance(value, bytes) else encode(value)
    return Response(body, status_code=status, media_type="application/json", headers=headers)


def unavailable(error: BaseException, **more: object) -> Reply:
    return reply({"error": describe(error), **more}, 503, {"Retry-After": "1"})


FAILURES: ExceptionHandlersMap = {
    FleetNotNamed: lambda _, error: reply({"error": str(error), "field": "fleet"}, 400),
    BadValue: lambda _, error: reply({"error": str(error)}, 400),
    **dict.fromkeys(OUTAGES, lambda _, error: unavailable(error)),
}
