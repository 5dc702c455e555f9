"""Keeps the ledger's pools, and which nodes are in them, true to the cloud. It changes nothing there.

Pools are read in parallel, each with its own back-off. A pool is read every `refreshInterval`, every
`pollInterval` while it changes, and soon after the fleet stops agreeing with its last reading. Only a fresh
reading is ever reported.
"""

import asyncio
from collections.abc import Callable
from contextlib import closing

from msgspec.structs import replace

from dunnage.engine.rules.surveys import surveyed
from dunnage.engine.sizing import leaving
from dunnage.engine.state import State
from dunnage.platforms.oci.client import Account, Client, PoolClient
from dunnage.platforms.oci.cloud import Busy, Hardware, InstancePool, Reading, Trouble
from dunnage.platforms.oci.matching import Roster
from dunnage.platforms.oci.settings import OciSettings, Terms, kind_of
from dunnage.platforms.oci.surveys import counted, described, faulty, is_changing, name_of
from dunnage.runtime.ports import Events, FleetLink
from dunnage.runtime.tasks import alongside, end, now
from dunnage.runtime.telemetry import log
from dunnage_schemas.inbound import PoolDelay, PoolRemoval

_TICK_SECONDS = 1.0


class OciSurveyor:
    def __init__(self, account: Account) -> None:
        self._account, self._settings = account, account.settings
        # By OCID. None until discovery has answered, since until then no pool is known to be gone.
        self._wanted: dict[str, Terms] | None = {pool.id: pool for pool in self._settings.pools} or None
        self._roster: tuple[State, int, Roster] | None = None

    async def survey(self, link: FleetLink) -> None:
        pools: dict[str, _Pool] = {}
        tasks: dict[str, asyncio.Task[None]] = {}
        try:
            async with alongside(self._discover()):
                while True:
                    wanted = self._wanted
                    for pool_id in [
                        key for key, pool in pools.items() if pool.terms != (wanted or {}).get(key)
                    ]:
                        await end(*filter(None, [tasks.pop(pool_id, None)]))
                        pools.pop(pool_id).client.close()
                    if wanted is not None:
                        await link.report(_unwanted(await link.read(), wanted))
                    state = await link.read()
                    for pool_id in [key for key, task in tasks.items() if task.done()]:
                        tasks.pop(pool_id).result()
                    for pool_id, terms in (wanted or {}).items():
                        if pool_id not in pools:
                            client = PoolClient(self._account, pool_id)
                            pools[pool_id] = _Pool(client, terms, self._settings, self._roster_of)
                        if pool_id not in tasks and pools[pool_id].is_due(state):
                            tasks[pool_id] = asyncio.create_task(pools[pool_id].refresh(link))
                    await asyncio.sleep(min(_TICK_SECONDS, self._settings.poll_seconds))
        finally:
            await end(*tasks.values())
            for pool in pools.values():
                pool.client.close()

    async def _discover(self) -> None:
        """A listing that fails leaves the pools as they were."""
        settings = self._settings
        compartments = sorted({settings.compartment_of(rule) for rule in settings.discover})
        with closing(Client(self._account, "discovery of instance pools")) as client:
            while compartments:
                try:
                    found = await client.call(lambda api: [p for one in compartments for p in api.pools(one)])
                except Trouble as trouble:
                    client.failed(trouble)
                else:
                    client.succeeded()
                    self._adopt(found)
                pause = (client.retry_at - now()).total_seconds() if client.retry_at else None
                await asyncio.sleep(settings.refresh_seconds if pause is None else pause)

    def _adopt(self, found: list[InstancePool]) -> None:
        wanted = {
            pool.id: terms
            for pool in found
            if pool.state not in ("TERMINATING", "TERMINATED")
            and (terms := self._settings.terms_of(pool.id, pool.compartment, pool.tags))
        }
        if not wanted and wanted != self._wanted:
            log.warning("no instance pool has the tags to be discovered", listed=len(found))
        self._wanted = wanted

    def _roster_of(self, state: State) -> Roster:
        if self._roster is None or self._roster[0] is not state or self._roster[1] != state.refits:
            annotated = bool(self._settings.use_non_member_annotation)
            self._roster = state, state.refits, Roster(state, use_non_member_annotation=annotated)
        return self._roster[2]


def _unwanted(state: State, wanted: dict[str, Terms]) -> Events:
    names = {name_of(pool_id, terms): pool_id for pool_id, terms in wanted.items()}
    return [
        PoolRemoval(name=name, uid=pool.uid)
        for name, pool in sorted(state.pools.items())
        if kind_of(pool.uid) == "instancepool" and names.get(name) != pool.uid
    ]


class _Pool:
    def __init__(
        self, client: PoolClient, terms: Terms, settings: OciSettings, roster_of: Callable[[State], Roster]
    ) -> None:
        self.client, self.terms, self._settings, self._roster_of = client, terms, settings, roster_of
        self._name = name_of(client.id, terms)
        self._last: tuple[Reading, Hardware] | None = None
        self._read_at = now()
        # The nodes outside every pool at the last reading. They cause no more calls.
        self._outsiders: frozenset[str] = frozenset()

    def is_due(self, state: State) -> bool:
        record, age = state.pools.get(self._name), (now() - self._read_at).total_seconds()
        if self.client.retry_at or record is None or self._last is None:
            return not self.client.backing_off
        changing = is_changing(state, record) or self._last[0].pool.state != "RUNNING"
        soon = changing or not _outsiders(state) <= self._outsiders
        if age >= (self._settings.poll_seconds if soon else self._settings.refresh_seconds):
            return True
        return bool(self._corrections(state) or self._news(state, state.revision, sized=not changing))

    async def refresh(self, link: FleetLink) -> None:
        state = await link.read()
        revision, outsiders, sized = state.revision, _outsiders(state), not leaving(state, self._name)
        try:
            reading = await self.client.read()
            hardware = await self.client.hardware(reading.pool)
            await self.client.look_up(self._roster_of(await link.read()).to_look_up(reading))
        except Trouble as trouble:
            message, state = self.client.failed(trouble), await link.read()
            if isinstance(trouble, Busy) and self._name in state.pools:
                await link.report([PoolDelay(pool=self._name, reason=message, until=self.client.retry_at)])
            else:
                await link.report([faulty(state, self.client.id, self.terms, message)])
            return
        self.client.succeeded()
        self._last, self._read_at, self._outsiders = (reading, hardware), now(), outsiders
        await link.report(self._corrections(await link.read()))
        await link.report(self._news(await link.read(), revision, sized=sized))

    def _corrections(self, state: State) -> Events:
        assert self._last
        roster = self._roster_of(state)
        return roster.corrections(self._name, roster.match(self._last[0], self.client.addresses))

    def _news(self, state: State, revision: int, *, sized: bool) -> Events:
        """The survey, if it would change anything. While a node is being detached, its size is left out."""
        assert self._last
        (reading, hardware), roster = self._last, self._roster_of(state)
        matched = roster.match(reading, self.client.addresses)
        survey = counted(self._name, revision, reading, matched)
        survey = described(state, survey, self.terms, reading, hardware, matched, now())
        sized = sized and not (reading.work and reading.work.otherwise_busy)
        survey = replace(
            survey, doubt=roster.doubt(self.client.id, matched), size=survey.size if sized else None
        )
        return [] if surveyed(state, survey, now()) == state.pools.get(self._name) else [survey]


def _outsiders(state: State) -> frozenset[str]:
    return frozenset(name for name, node in state.nodes.items() if node.pool is None and not node.removing)
