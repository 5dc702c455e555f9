"""Decodes the answers of Prometheus' query API."""

from http import HTTPStatus
from typing import Literal, NamedTuple

from msgspec import DecodeError, Raw, Struct
from msgspec.json import decode

_MAX_MESSAGE = 500


class QueryFailed(Exception):
    """A query got no usable answer. The message holds no secret.

    `kind` stays the same for as long as the problem does, though `detail` may change.
    """

    def __init__(self, kind: str, detail: str = "") -> None:
        super().__init__(f"{kind}: {detail[:_MAX_MESSAGE]}" if detail else kind)
        self.kind = kind


class BadQuery(QueryFailed):
    """The server is well, and the fault is in the PromQL."""


class Series(Struct, frozen=True, rename={"labels": "metric"}):
    labels: dict[str, str]
    # The time of evaluation, and a number as text. A native histogram has none.
    value: tuple[float, str] | None = None


class Vector(NamedTuple):
    series: list[Series]
    warnings: tuple[str, ...] = ()


class _Data(Struct, rename="camel"):
    result_type: str
    result: Raw


class _Envelope(Struct, rename="camel"):
    status: Literal["success", "error"]
    data: Raw = Raw(b"null")
    error_type: str = "error"
    error: str = ""
    warnings: tuple[str, ...] | None = None


def read_vector(status: int, body: bytes) -> Vector:
    """Decode an answer, or raise `QueryFailed`. A foreign body is never quoted: it may echo the request."""
    if HTTPStatus.MULTIPLE_CHOICES <= status < HTTPStatus.BAD_REQUEST:
        raise QueryFailed(f"HTTP {status}", "redirects are not followed; set url to the final address")
    try:
        envelope = decode(body, type=_Envelope)
        if envelope.status == "error":
            ours = status in (HTTPStatus.BAD_REQUEST, HTTPStatus.UNPROCESSABLE_ENTITY)
            kind = f"HTTP {status} {envelope.error_type:.50}"
            raise (BadQuery if ours else QueryFailed)(kind, envelope.error)
        data = decode(envelope.data, type=_Data)
        if data.result_type != "vector":
            advice = (
                "reduce the range with a function such as avg_over_time"
                if data.result_type == "matrix"
                else "it has no labels to say what it is about"
            )
            raise BadQuery(f"the result is a {data.result_type:.50}, not an instant vector", advice)
        warnings = tuple(warning[:_MAX_MESSAGE] for warning in envelope.warnings or ())
        return Vector(decode(data.result, type=list[Series] | None) or [], warnings)
    except (DecodeError, UnicodeDecodeError):
        raise QueryFailed(f"HTTP {status}", "the answer is not from Prometheus' query API") from None
