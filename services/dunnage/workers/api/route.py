"""The declaration of a route under `/v1`. Its handler and its part of the OpenAPI document both follow."""

from collections.abc import Awaitable, Callable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, Self

import litestar
from litestar.handlers import HTTPRouteHandler

from dunnage.workers.api.fleets import ServedFleets
from dunnage.workers.api.query import Parameter, Query, Request
from dunnage.workers.api.replies import JSON_TYPE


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
