"""What a platform adds to the api worker. Neither imports the other, so the command line joins them."""

from collections.abc import Callable, Sequence
from typing import NamedTuple, Protocol

from litestar.handlers import HTTPRouteHandler
from litestar.types import Guard

from dunnage.runtime.fleet.context import FleetContext


class ApiHost(NamedTuple):
    """What the api offers to a platform's routes."""

    # A route that reads or changes a fleet must have these. They ask for the token and refuse other sites.
    guards: Sequence[Guard]
    # Takes the parameter `fleet` and returns the name of a served fleet, or raises the api's own refusal.
    choose_fleet: Callable[[str | None], str]


class ApiExtension(Protocol):
    def routes(self, host: ApiHost) -> Sequence[HTTPRouteHandler]:
        """Returns one set of routes for all of the process's fleets."""

    async def run(self, context: FleetContext) -> None:
        """Does the background work for one fleet. After an error it is called again."""
