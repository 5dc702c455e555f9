"""Keeps the ledger's pools, and which nodes are in them, true to the cloud. It changes nothing there.

Discovery and each pool are read in parallel, each with its own back-off.
"""

import asyncio
from collections.abc import Callable, Coroutine
from datetime import timedelta
from functools import partial
from typing import Any

from dunnage.engine.state import State
from dunnage.platforms.oci.client import Account, Client
from dunnage.platforms.oci.matching import NodeIndexCache
from dunnage.platforms.oci.model import ENDING, OciError
from dunnage.platforms.oci.poller import PoolPoller
from dunnage.platforms.oci.settings import PoolSettings, kind_of
from dunnage.platforms.oci.surveys import name_of
from dunnage.runtime.base.tasks import end
from dunnage.runtime.base.telemetry import log
from dunnage.runtime.fleet.ports import Events, FleetLink
from dunnage_schemas.inbound import PoolRemoval

_TICK_SECONDS = 1.0
_DISCOVERY = "discovery of instance pools"


class OciSurveyor:
    def __init__(self, account: Account) -> None:
        self._account, self._settings = account, account.settings
        # These are the pools by OCID. It is None until discovery has answered, since until then no pool is
        # known to be gone.
        self._wanted: dict[str, PoolSettings] | None
        self._wanted = {pool.id: pool for pool in self._settings.pools} or None
        self._discovery, self._discover_at = Client(account, _DISCOVERY), account.now()
        self._pollers: dict[str, PoolPoller] = {}
        self._indexes = NodeIndexCache(self._settings)
        self._readings: dict[str, asyncio.Task[None]] = {}

    async def survey(self, link: FleetLink) -> None:
        if self._settings.discover:
            # Another replica may have found more pools since this one last led.
            self._wanted, self._discover_at = None, self._discovery.retry_at or self._account.now()
        try:
            while True:
                await self.start_readings(link)
                await asyncio.sleep(min(_TICK_SECONDS, self._settings.poll_seconds))
        finally:
            readings, self._readings = self._readings, {}
            await end(*readings.values())

    async def start_readings(self, link: FleetLink) -> list[asyncio.Task[None]]:
        """Start the readings that are due, and return all that are under way."""
        for key in [key for key, task in self._readings.items() if task.done()]:
            self._readings.pop(key).result()
        if self._settings.discover and self._account.now() >= self._discover_at:
            self._start(_DISCOVERY, self._discover)
        if (wanted := self._wanted) is not None:
            stale = [key for key, poller in self._pollers.items() if poller.pool_settings != wanted.get(key)]
            for pool_id in stale:
                await end(*filter(None, [self._readings.pop(pool_id, None)]))
                self._pollers.pop(pool_id).client.close()
            await link.report(_unwanted(await link.read(), wanted))
            state = await link.read()
            for pool_id, pool_settings in wanted.items():
                if pool_id not in self._pollers:
                    self._pollers[pool_id] = PoolPoller(self._account, pool_id, pool_settings, self._indexes)
                if pool_id not in self._readings and self._pollers[pool_id].is_due(state):
                    self._start(pool_id, partial(self._pollers[pool_id].refresh, link))
        return list(self._readings.values())

    def _start(self, key: str, reading: Callable[[], Coroutine[Any, Any, None]]) -> None:
        if key not in self._readings:
            self._readings[key] = asyncio.create_task(reading())

    async def _discover(self) -> None:
        """Find the pools by their tags. A listing that fails leaves the pools as they were."""
        settings, client = self._settings, self._discovery
        compartments = sorted({settings.compartment_of(rule) for rule in settings.discover})
        try:
            found = await client.call(
                lambda api: [pool for place in compartments for pool in api.pools(place)]
            )
        except OciError as error:
            client.failed(error)
        else:
            client.succeeded()
            wanted = {
                pool.id: pool_settings
                for pool in found
                if pool.state not in ENDING
                and (pool_settings := settings.settings_of(pool.id, pool.compartment, pool.tags))
            }
            if not wanted and wanted != self._wanted:
                log.warning("no instance pool has the tags to be discovered", listed=len(found))
            self._wanted = wanted
        interval = timedelta(seconds=settings.refresh_seconds)
        self._discover_at = client.retry_at or self._account.now() + interval


def _unwanted(state: State, wanted: dict[str, PoolSettings]) -> Events:
    names = {name_of(pool_id, pool_settings): pool_id for pool_id, pool_settings in wanted.items()}
    return [
        PoolRemoval(name=name, uid=pool.uid)
        for name, pool in sorted(state.pools.items())
        if pool.surveyed and kind_of(pool.uid) == "instancepool" and names.get(name) != pool.uid
    ]
