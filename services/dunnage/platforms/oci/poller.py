"""Polls one pool for the surveyor.

The pool is read every `refreshInterval`, every `pollInterval` while it changes, and as soon as the fleet
stops agreeing with its last reading. Only a fresh reading is ever reported.
"""

from msgspec.structs import replace

from dunnage.engine.rules.pool_size import leaving
from dunnage.engine.rules.surveys import surveyed
from dunnage.engine.state import State
from dunnage.platforms.oci.client import Account, PoolClient
from dunnage.platforms.oci.matching import NodeIndexCache
from dunnage.platforms.oci.model import Busy, Hardware, OciError, Reading
from dunnage.platforms.oci.settings import PoolSettings
from dunnage.platforms.oci.surveys import fault_survey, full_survey, name_of, size_survey
from dunnage.runtime.fleet.ports import Events, FleetLink
from dunnage_schemas.inbound import PoolDelay


class PoolPoller:
    def __init__(
        self, account: Account, pool_id: str, pool_settings: PoolSettings, indexes: NodeIndexCache
    ) -> None:
        self.client, self.pool_settings = PoolClient(account, pool_id), pool_settings
        self._settings, self._now, self._indexes = account.settings, account.now, indexes
        self._name = name_of(pool_id, pool_settings)
        self._last: tuple[Reading, Hardware] | None = None
        self._read_at = self._now()
        # These nodes were outside every pool at the last reading, so they are no reason to read again.
        self._outsiders: frozenset[str] = frozenset()

    def is_due(self, state: State) -> bool:
        record = state.pools.get(self._name)
        if self.client.retry_at or record is None or self._last is None:
            return not self.client.backing_off
        awaited = (
            record.target is not None or record.launches or record.unjoined or leaving(state, self._name)
        )
        changing = bool(awaited) or self._last[0].pool.state != "RUNNING"
        soon = changing or not self._indexes.of(state).outsiders <= self._outsiders
        interval = self._settings.poll_seconds if soon else self._settings.refresh_seconds
        overdue = (self._now() - self._read_at).total_seconds() >= interval
        if overdue or self._corrections(state, self._last[0]):
            return True
        return not changing and bool(self._changed_survey(state, *self._last, state.revision, sized=True))

    async def refresh(self, link: FleetLink) -> None:
        state = await link.read()
        revision, outsiders = state.revision, self._indexes.of(state).outsiders
        sized = not leaving(state, self._name)
        try:
            reading = await self.client.read()
            hardware = await self.client.hardware(reading.pool)
            await self.client.look_up(self._indexes.of(await link.read()).to_look_up(reading))
        except OciError as error:
            message, state = self.client.failed(error), await link.read()
            if isinstance(error, Busy) and self._name in state.pools:
                await link.report([PoolDelay(pool=self._name, reason=message, until=self.client.retry_at)])
            else:
                await link.report([fault_survey(state, self.client.id, self.pool_settings, message)])
            return
        self.client.succeeded()
        self._last, self._read_at, self._outsiders = (reading, hardware), self._now(), outsiders
        state = await link.read()
        if self._name in state.pools and state.pools[self._name].sized > revision:
            # It was resized meanwhile, so its members may have changed too.
            self._last = None
            return
        await link.report(self._corrections(state, reading))
        await link.report(self._changed_survey(await link.read(), reading, hardware, revision, sized=sized))

    def _corrections(self, state: State, reading: Reading) -> Events:
        index = self._indexes.of(state)
        return index.corrections(self._name, index.match(reading, self.client.addresses))

    def _changed_survey(
        self, state: State, reading: Reading, hardware: Hardware, revision: int, *, sized: bool
    ) -> Events:
        """Return the survey if it would change anything. It has no size while an instance is detaching."""
        index, now = self._indexes.of(state), self._now()
        matched = index.match(reading, self.client.addresses)
        survey = size_survey(self._name, revision, reading, matched)
        survey = full_survey(state, survey, self.pool_settings, reading, hardware, matched, now)
        size = survey.size if sized and not (reading.work and reading.work.otherwise_busy) else None
        survey = replace(survey, doubt=index.doubt(reading, self.client.addresses, matched), size=size)
        return [] if surveyed(state, survey, now) == state.pools.get(self._name) else [survey]
