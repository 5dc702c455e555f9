"""Answers Nova for one fleet.

Ordered: a request is decided on a mirror that has reached the log's end as it was when the request came, and
one process decides one request at a time, each after the hold of the one before. In parallel: replicas. They
may choose the same room, and then the ledger refuses all but one, which the others decide anew.
"""

import asyncio
from contextlib import suppress
from uuid import uuid4

from dunnage.engine.offers import answer
from dunnage.engine.state import State
from dunnage.platforms.openstack.cortex.request import Request
from dunnage.platforms.openstack.cortex.settings import CortexSettings
from dunnage.platforms.openstack.cortex.translate import offer_of, wanted_pipeline
from dunnage.runtime.context import FleetContext
from dunnage.runtime.tasks import Interrupted, now
from dunnage.runtime.telemetry import PLANNING, PROPOSALS
from dunnage.workers.api.pipelines import Pipelines

# A short sync is waited for, rather than making Nova do without an answer.
_PATIENCE_SECONDS = 1.0


class Advisor:
    def __init__(self, context: FleetContext, settings: CortexSettings, pipelines: Pipelines) -> None:
        self.mode = context.fleet.settings.modes.scheduler
        self._context, self._settings, self._pipelines = context, settings, pipelines
        self._turn = asyncio.Lock()

    async def hosts(self, request: Request) -> list[str]:
        """Raises `Malformed`, and any of `OUTAGES` if there is no answer now."""
        fleet, seed = self._context.fleet, uuid4().hex
        if self.mode == "off":
            return list(request.offered())
        if not fleet.nats.is_connected:
            raise Interrupted("not connected to NATS")
        try:
            async with self._context.requests.answering(fleet.settings.request_timeout.total_seconds()):
                await self._reach(await fleet.log.last_revision())
                while True:
                    await self._decidable(request)
                    async with self._turn:
                        if (hosts := await self._attempt(request, seed)) is not None:
                            return hosts
        except TimeoutError:
            raise Interrupted("no decision in time: the ledger is away, or many requests wait") from None

    async def _reach(self, revision: int) -> None:
        await self._context.mirror.until(lambda state: state.revision >= revision)

    def _obstacle(self, state: State, request: Request) -> str | None:
        if obstacle := state.undecidable or self._pipelines.awaited(state, wanted_pipeline(request)):
            return obstacle
        return None if state.nodes else "the fleet has no nodes yet"

    async def _decidable(self, request: Request) -> None:
        mirror = self._context.mirror
        with suppress(TimeoutError):
            async with asyncio.timeout(_PATIENCE_SECONDS):
                await mirror.until(lambda state: not self._obstacle(state, request))
        if obstacle := self._obstacle(mirror.state, request):
            raise Interrupted(obstacle)

    async def _attempt(self, request: Request, seed: str) -> list[str] | None:
        """None if the request is to be decided again."""
        fleet, worker = self._context.fleet, self._context.worker
        state = await fleet.mirror.until(lambda _: True)
        if self._obstacle(state, request):
            return None
        revision = state.revision
        with PLANNING.labels(fleet.name, worker).time():
            offer = offer_of(request, state, self._settings, seed)
            hosts, proposal = answer(state, offer, now(), acting=self.mode == "act")
        if proposal is None:
            return hosts
        verdict = await fleet.ledger.propose([proposal])
        if verdict is None:
            return None
        PROPOSALS.labels(fleet.name, worker, "refused" if verdict.refused else "accepted").inc()
        if verdict.refused and verdict.revision == revision:
            raise Interrupted(f"the ledger refused the answer: {verdict.refused[0]}")
        await self._reach(verdict.revision)
        return None if verdict.refused else hosts
