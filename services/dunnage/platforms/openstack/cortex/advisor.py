"""Answers Nova for one fleet.

Ordered: a request is decided on a mirror that has reached the log's end as it was when the request came, and
one process decides one request at a time, each after the hold of the one before. In parallel: replicas. They
may choose the same room, and then the ledger refuses all but one, which the others decide anew.
"""

import asyncio
from contextlib import suppress
from uuid import uuid4

from dunnage.engine.planners.offers import answer
from dunnage.engine.state import State
from dunnage.platforms.openstack.base.keys import DOMAIN
from dunnage.platforms.openstack.cortex.pipelines import Pipelines
from dunnage.platforms.openstack.cortex.request import HintNeeded, Request
from dunnage.platforms.openstack.cortex.settings import CortexSettings
from dunnage.platforms.openstack.cortex.tenancy import DOMAINS, PROJECTS, fence_kinds
from dunnage.platforms.openstack.cortex.translate import offer_of, wanted_pipeline
from dunnage.runtime.base.tasks import Interrupted, now
from dunnage.runtime.base.telemetry import PLANNING, PROPOSALS, log
from dunnage.runtime.fleet.context import FleetContext

# A short sync is waited for, rather than making Nova do without an answer.
_PATIENCE_SECONDS = 1.0


class Advisor:
    def __init__(self, context: FleetContext, settings: CortexSettings, pipelines: Pipelines) -> None:
        self.mode = context.fleet.settings.modes.scheduler
        self._context, self._settings, self._pipelines = context, settings, pipelines
        self._turn = asyncio.Lock()

    def fences(self) -> set[str]:
        """The kinds of fence that the fleet has, or is about to have, as far as this process knows."""
        state = self._context.mirror.state
        return fence_kinds(state.policy) or (
            {PROJECTS} if self._pipelines.fence_not_in_force(state) else set()
        )

    async def hosts(self, request: Request, *, supplies_domain: bool = False) -> list[str]:
        """Raises `Malformed`, and any of `OUTAGES` if there is no answer now.

        A caller that `supplies_domain` is told when that hint is needed, and then asks again.
        """
        fleet, seed = self._context.fleet, uuid4().hex
        fleet.clock.use()
        if not fleet.nats.is_connected:
            raise Interrupted("not connected to NATS")
        try:
            async with self._context.requests.answering(fleet.settings.request_timeout.total_seconds()):
                await self._reach(await fleet.log.last_revision())
                while True:
                    await self._decidable(request)
                    async with self._turn:
                        if (hosts := await self._attempt(request, seed, supplies_domain)) is not None:
                            return hosts
        except TimeoutError:
            raise Interrupted("no decision in time: the ledger is away, or many requests wait") from None

    async def _reach(self, revision: int) -> None:
        await self._context.mirror.until(lambda state: state.revision >= revision)

    def _stands_aside(self, state: State) -> bool:
        return (
            self.mode == "off" and not fence_kinds(state.policy) and not self._pipelines.fences_unsure(state)
        )

    def _obstacle(self, state: State, request: Request) -> str | None:
        if self._stands_aside(state):
            return None
        pipelines, wanted = self._pipelines, wanted_pipeline(request)
        if (
            obstacle := state.undecidable
            or pipelines.fences_unsure(state)
            or pipelines.awaited(state, wanted)
        ):
            return obstacle
        return None if state.nodes else "the fleet has no nodes yet"

    async def _decidable(self, request: Request) -> None:
        mirror = self._context.mirror
        with suppress(TimeoutError):
            async with asyncio.timeout(_PATIENCE_SECONDS):
                await mirror.until(lambda state: not self._obstacle(state, request))
        if obstacle := self._obstacle(mirror.state, request):
            raise Interrupted(obstacle)

    async def _attempt(self, request: Request, seed: str, supplies_domain: bool) -> list[str] | None:
        """None if the request is to be decided again."""
        fleet, worker = self._context.fleet, self._context.worker
        state = await fleet.mirror.until(lambda _: True)
        if self._obstacle(state, request):
            return None
        if self._stands_aside(state):
            return list(request.offered())
        if supplies_domain and DOMAINS in fence_kinds(state.policy) and not request.spec.data.hint(DOMAIN):
            raise HintNeeded(DOMAIN, "the fleet's tenant filters need this hint")
        revision = state.revision
        with PLANNING.labels(fleet.name, worker).time():
            offer = offer_of(request, state, self._settings, seed)
            hosts, proposal = answer(state, offer, now(), acting=self.mode == "act")
        if offer.doubt:
            log.warning("a tenant filter lacks its data", server=offer.claim.workload.name, cause=offer.doubt)
        if proposal is None or self.mode == "off":
            return hosts
        verdict = await fleet.ledger.propose([proposal])
        if verdict is None:
            return None
        PROPOSALS.labels(fleet.name, worker, "refused" if verdict.refused else "accepted").inc()
        if verdict.refused and verdict.revision == revision:
            raise Interrupted(f"the ledger refused the answer: {verdict.refused[0]}")
        await self._reach(verdict.revision)
        return None if verdict.refused else hosts
