"""Answers Nova for one fleet.

Ordered: a request is decided on a mirror that has reached the log's end as it was when the request came, and
one process decides one request at a time, each after the hold of the one before. In parallel: replicas. They
may choose the same room, and then the ledger refuses all but one, which the others decide anew.
"""

import asyncio
from collections.abc import Sequence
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
    def __init__(
        self,
        context: FleetContext,
        settings: CortexSettings,
        pipelines: Pipelines,
        protected_flavors: Sequence[str],
    ) -> None:
        self.mode = context.fleet.settings.modes.scheduler
        self._context, self._settings, self._pipelines = context, settings, pipelines
        self._protected_flavors = protected_flavors
        self._deciding = asyncio.Lock()

    def fences(self) -> set[str]:
        """Returns the kinds of fence that the fleet has, or that this process is about to load."""
        state = self._context.mirror.state
        kinds = fence_kinds(state.policy)
        return {PROJECTS} if not kinds and self._pipelines.why_fence_not_in_force(state) else kinds

    async def hosts(self, request: Request, *, supplies_domain: bool = False) -> list[str]:
        """Returns the hosts for Nova, best first. Raises `Malformed`, or one of `OUTAGES` if it cannot now.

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
                    await self._wait_until_decidable(request)
                    async with self._deciding:
                        if (hosts := await self._attempt(request, seed, supplies_domain)) is not None:
                            return hosts
        except TimeoutError:
            raise Interrupted("no decision in time: the ledger is away, or many requests wait") from None

    async def _reach(self, revision: int) -> None:
        await self._context.mirror.until(lambda state: state.revision >= revision)

    def _passes_through(self, state: State) -> bool:
        is_unfenced = self.mode == "off" and not fence_kinds(state.policy)
        return is_unfenced and not self._pipelines.why_fences_unsure(state)

    def _why_wait(self, state: State, request: Request) -> str | None:
        if self._passes_through(state):
            return None
        return (
            state.undecidable
            or self._pipelines.why_fences_unsure(state)
            or self._pipelines.why_not_loaded(state, wanted_pipeline(request))
            or (None if state.nodes else "the fleet has no nodes yet")
        )

    async def _wait_until_decidable(self, request: Request) -> None:
        mirror = self._context.mirror
        await mirror.within(_PATIENCE_SECONDS, lambda state: not self._why_wait(state, request))
        if obstacle := self._why_wait(mirror.state, request):
            raise Interrupted(obstacle)

    async def _attempt(self, request: Request, seed: str, supplies_domain: bool) -> list[str] | None:
        """Returns None if the request is to be decided again."""
        fleet, worker = self._context.fleet, self._context.worker
        state = await fleet.mirror.until(lambda _: True)
        if self._why_wait(state, request):
            return None
        if self._passes_through(state):
            return list(request.offered())
        if supplies_domain and DOMAINS in fence_kinds(state.policy) and not request.spec.data.hint(DOMAIN):
            raise HintNeeded(DOMAIN, "the fleet's tenant filters need this hint")
        revision = state.revision
        with PLANNING.labels(fleet.name, worker).time():
            offer = offer_of(request, state, self._settings, seed, self._protected_flavors)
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
