"""Declares a route under `/v1`. Its handler and its part of the OpenAPI document both follow from that."""

from collections import defaultdict
from collections.abc import Awaitable, Callable, Mapping, Sequence
from dataclasses import dataclass, field
from importlib.metadata import version
from inspect import getdoc
from types import UnionType
from typing import Any, Self, get_args

import litestar
from litestar.handlers import HTTPRouteHandler
from msgspec import Struct

from dunnage.workers.api.fleets import ServedFleets
from dunnage.workers.api.query import JsonSchema, Parameter, Query, Request
from dunnage.workers.api.replies import JSON_TYPE, Failure
from dunnage_schemas.facts import FACTS
from dunnage_schemas.generate import components, envelope
from dunnage_schemas.inbound import INBOUND

_ABOUT = "Read a fleet, and publish CloudEvents to it. Fields may be added, so ignore unknown ones."
_TOKEN = {"type": "http", "scheme": "bearer", "description": "Needed if the api has a token"}


class InboundEvent(Struct):
    """In a route's declaration, it stands for any of the inbound events."""


class LoggedEvent(Struct):
    """In a route's declaration, it stands for the event of any fact."""


@dataclass
class Route:
    """Decorates the function that answers, whose docstring is the route's summary and description."""

    # Generated clients name their methods after it, so it never changes.
    operation_id: str
    path: str
    # The type of a successful reply's body.
    reply: Any
    parameters: Sequence[Parameter] = ()
    media_type: str = JSON_TYPE
    statuses: Mapping[int, str] = field(default_factory=lambda: {200: "What was asked for"})
    # The request body's possible types, by media type. A route that has a body is a POST.
    body: Mapping[str, Sequence[Any]] = field(default_factory=dict)
    # It stands in for the docstring of a function that answers several routes.
    summary: str = ""

    def __call__(self, answer: Callable[[ServedFleets, Query], Awaitable[litestar.Response[Any]]]) -> Self:
        self._answer, self.summary = answer, self.summary or answer.__doc__ or ""
        return self

    def handler(self, fleets: ServedFleets) -> HTTPRouteHandler:
        @litestar.route(self.path, http_method="POST" if self.body else "GET")
        async def handle(request: Request) -> litestar.Response[Any]:
            return await self._answer(fleets, Query(request, self.parameters))

        return handle


def document(routes: Sequence[Route]) -> dict[str, Any]:
    types: list[Any] = [Failure, *INBOUND.values(), *FACTS.values()]
    types += [choice for route in routes for choice in _choices(route.reply)]
    types += [body for route in routes for bodies in route.body.values() for body in bodies]
    references, schemas = components(types, "#/components/schemas/")
    schema_of = dict(zip(types, references, strict=True))
    for stand_in, events in ((InboundEvent, INBOUND), (LoggedEvent, FACTS)):
        envelopes = [
            envelope(name, schema_of[data], inbound=events is INBOUND) | {"title": name}
            for name, data in events.items()
        ]
        schemas[stand_in.__name__] = {"oneOf": envelopes}
    paths = defaultdict[str, dict[str, object]](dict)
    for route in routes:
        paths[route.path]["post" if route.body else "get"] = _operation(route, schema_of)
    failure = {"description": getdoc(Failure), "content": {JSON_TYPE: {"schema": schema_of[Failure]}}}
    shared = {"securitySchemes": {"token": _TOKEN}, "responses": {"Failure": failure}, "schemas": schemas}
    return {
        "openapi": "3.1.0",
        "info": {"title": "Dunnage", "description": _ABOUT, "version": version("dunnage")},
        "security": [{"token": []}, {}],
        "paths": paths,
        "components": shared,
    }


def _choices(reply: Any) -> Sequence[Any]:
    return get_args(reply) if isinstance(reply, UnionType) else [reply]


def _any_of(types: Sequence[Any], schema_of: Mapping[Any, JsonSchema]) -> JsonSchema:
    choices = [schema_of[choice] for choice in types]
    return {"schema": {"anyOf": choices} if len(choices) > 1 else choices[0]}


def _operation(route: Route, schema_of: Mapping[Any, JsonSchema]) -> dict[str, object]:
    parameters, headers, body = [], {}, {}
    for name, meaning, schema, place, required in route.parameters:
        described = {"description": meaning, "required": required, "schema": schema}
        if place == "reply":
            headers[name] = described
        else:
            parameters.append({"name": name, "in": place, **described})
    for media_type, types in route.body.items():
        body[media_type] = _any_of(types, schema_of)
    reply = {"headers": headers, "content": {route.media_type: _any_of(_choices(route.reply), schema_of)}}
    replies = {str(status): {"description": meaning, **reply} for status, meaning in route.statuses.items()}
    summary, _, description = route.summary.partition("\n\n")
    operation = {
        "operationId": route.operation_id,
        "summary": summary,
        "description": description.strip(),
        "parameters": parameters,
        "requestBody": {"content": body} if body else None,
        "responses": replies | {"default": {"$ref": "#/components/responses/Failure"}},
    }
    return {key: value for key, value in operation.items() if value}
