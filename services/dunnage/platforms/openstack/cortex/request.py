"""Reads the body of Nova's call, `POST /scheduler/nova/external`.

Fields that are not declared here are never decoded. One of them is `context`, which holds the user's token.
"""

import re
from typing import Annotated, Any, Generic, TypeVar

import msgspec
from msgspec import Meta, Struct, field

from dunnage_schemas.codec import decode
from dunnage_schemas.limits import TOO_DEEP, is_too_deep

ROUTE = "/scheduler/nova/external"

T = TypeVar("T")
Word = Annotated[str, Meta(max_length=255)]
Size = Annotated[int, Meta(ge=0, lt=2**31)]

_PLACE = re.compile(r"(?P<cause>.*?)(?: - at (?:`key` in )?`\$\.?(?P<field>.*)`)?", re.DOTALL)
_MISSING = re.compile(r"Object missing required field `(.*)`")


class Malformed(Exception):
    """`field` is the path of what is wrong in a request, or empty if that is the body as a whole."""

    def __init__(self, field: str, cause: str) -> None:
        super().__init__(f"{field}: {cause}" if field else cause)
        self.field = field


class HintNeeded(Malformed):
    """The request lacks a hint that its caller has offered to supply."""


class Wrapped(Struct, Generic[T]):
    data: T = field(name="nova_object.data")


class MaybeWrapped(Struct, Generic[T]):
    data: T | None = field(name="nova_object.data", default=None)


def unwrapped(wrapped: MaybeWrapped[T] | None) -> T | None:
    return wrapped.data if wrapped else None


class FlavorSpec(Struct):
    vcpus: Size
    memory_mb: Size
    name: str | None = None
    root_gb: Size | None = None
    ephemeral_gb: Size | None = None
    swap: Size | None = None
    extra_specs: dict[Word, str | None] | None = None

    def specs(self) -> dict[str, str]:
        return {key: value for key, value in (self.extra_specs or {}).items() if value is not None}


class Image(Struct):
    properties: MaybeWrapped[dict[str, Any]] | None = None


class ServerGroup(Struct):
    uuid: Word | None = None
    name: Word | None = None
    policy: str | None = None
    policies: list[str] | None = None
    rules: dict[str, Any] | None = field(name="_rules", default=None)
    members: list[Word] | None = None
    hosts: list[Word] | None = None


class Destination(Struct):
    host: Word | None = None
    # A host must be in one aggregate of each entry, which has commas between its uuids.
    aggregates: list[str] | None = None
    forbidden_aggregates: list[Word] | None = None


class Spec(Struct):
    flavor: Wrapped[FlavorSpec]
    instance_uuid: Word | None = None
    project_id: Word | None = None
    availability_zone: Word | None = None
    num_instances: Size | None = None
    is_bfv: bool | None = None
    scheduler_hints: dict[str, Any] | None = None
    ignore_hosts: list[Word] | None = None
    force_hosts: list[Word] | None = None
    image: MaybeWrapped[Image] | None = None
    instance_group: MaybeWrapped[ServerGroup] | None = None
    requested_destination: MaybeWrapped[Destination] | None = None

    def image_properties(self) -> dict[str, Any]:
        return unwrapped((unwrapped(self.image) or Image()).properties) or {}

    def hint(self, key: str) -> str | None:
        value = (self.scheduler_hints or {}).get(key)
        value = value[0] if isinstance(value, list) and value else value
        return value[:255] or None if isinstance(value, str) else None


class Host(Struct):
    host: Annotated[str, Meta(min_length=1, max_length=255)]


class Options(Struct):
    read_only: bool | None = None
    max_candidates: Size | None = None
    assume_empty_hosts: bool | None = None
    skip_history: bool | None = None
    skip_inflight: bool | None = None


class Request(Struct):
    spec: Wrapped[Spec]
    hosts: list[Host] | None = None
    weights: dict[str, float] | None = None
    pipeline: Word | None = None
    options: Options | None = None

    def offered(self) -> dict[str, float]:
        """Returns each host once, in Nova's order, with its weight."""
        return {entry.host: (self.weights or {})[entry.host] for entry in self.hosts or ()}


def check_depth(body: bytes) -> None:
    if is_too_deep(body):
        raise Malformed("", f"the body is {TOO_DEEP}")


def read_request(body: bytes) -> Request:
    """Raises `Malformed`."""
    check_depth(body)
    try:
        request = decode(body, Request)
    except msgspec.ValidationError as error:
        raise _malformed(str(error)) from None
    except msgspec.DecodeError as error:
        raise Malformed("", f"the body is not JSON: {error}") from None
    hosts, weighed = {entry.host for entry in request.hosts or ()}, (request.weights or {}).keys()
    if unweighed := hosts - weighed:
        raise Malformed("weights", f"there is no weight for the host {min(unweighed)!r}")
    if unlisted := weighed - hosts:
        raise Malformed("weights", f"there is a weight for {min(unlisted)!r:.260}, which is not in hosts")
    return request


def _malformed(message: str) -> Malformed:
    parts = _PLACE.fullmatch(message)
    assert parts is not None
    if missing := _MISSING.fullmatch(parts["cause"]):
        return Malformed(".".join(filter(None, (parts["field"], missing[1]))), "it is missing")
    return Malformed(parts["field"] or "", parts["cause"])


def probe(hosts: list[str], pipeline: str | None) -> dict[str, Any]:
    """Returns the body of a read-only request for the smallest of servers."""
    flavor = {"nova_object.data": {"vcpus": 1, "memory_mb": 1}}
    return {
        "spec": {"nova_object.data": {"flavor": flavor}},
        "hosts": [{"host": host} for host in hosts],
        "weights": dict.fromkeys(hosts, 0),
        "pipeline": pipeline,
        "options": {"read_only": True},
    }
