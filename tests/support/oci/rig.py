"""Fleets on a virtual clock whose pools a real provider resizes."""

import asyncio
from contextlib import suppress

from dunnage.platforms.oci.client import Account
from dunnage.platforms.oci.resizer import OciResizer
from dunnage.platforms.oci.settings import OciSettings
from dunnage.platforms.oci.surveyor import OciSurveyor
from dunnage.runtime.fleet.ports import NotYet, Platform, Underway
from dunnage.workers.actuator.platform_actions import urgent_actions
from dunnage_schemas.codec import convert, decode, encode
from dunnage_schemas.inbound import NodeRemoval
from dunnage_schemas.proposals import Resize
from tests.support.fleets import Fleet, node


def node_of(instance, **fields):
    """The node that an instance of the default shape registers."""
    capacity = {"cpu": 10, "memory": "60Gi", "pods": 110}
    return node(instance.name, **{"capacity": capacity, "providerId": f"oci://{instance.id}", **fields})


class ProvidedFleet(Fleet):
    """It is also the provider's link. A subclass gives `resizer`, `restart` and `pass_time`."""

    marker = None

    async def read(self):
        return self.state

    async def report(self, events):
        self.see([decode(encode(event), type(event)) for event in events])

    def actions(self):
        return list(urgent_actions(self.state, Platform(pools=self.resizer, marker=self.marker), self))

    async def perform(self, action, *, heard=True):
        """Unless `heard`, the actuator dies before it reports."""
        with suppress(NotYet, Underway):
            events = await action.call()
            await self.report(events if heard else [])

    async def actuate(self, *, heard=True):
        for action in self.actions():
            await self.perform(action, heard=heard)

    async def run(self, cycles=1, seconds=10):
        """Every worker and the provider take turns. Returns the planners' actions."""
        actions = []
        for _ in range(cycles):
            actions += self.schedule()
            self.confirm()
            for step in (self.drain, self.deschedule, self.scale, self.pack_left):
                actions += step().actions
            self.finish_moves()
            await self.actuate()
            await self.pass_time(seconds)
        return actions

    async def obey(self, cycles=3, seconds=10):
        """The same with no planner."""
        for _ in range(cycles):
            await self.actuate()
            await self.pass_time(seconds)

    def ask(self, name="general", **change):
        self.accept(Resize(pool=name, size=self.size(name), reason="as the test asked", **change))

    def pool(self, name="general"):
        return self.state.pools[name]

    def targets(self):
        return [(fact.pool, fact.target) for fact in self.logged("pool.resized")]

    def members(self, name="general"):
        return sorted(self.state.nodes_by_pool.of(name))


class Rig(ProvidedFleet):
    """Its pools are the stand-in's. `joins` gives the node of a running instance, or None for none yet."""

    def __init__(self, cloud):
        super().__init__()
        self.cloud, self.joins, self._registered = cloud, node_of, {}
        cloud.clock = lambda: self.now

    async def start(self, *pools, **settings):
        self._settings = convert(self.cloud.settings(*pools, **settings), OciSettings)
        self.restart()
        self.register()
        await self.survey()

    def restart(self):
        """The provider forgets everything."""
        self.surveyor = OciSurveyor(Account(self._settings, lambda: self.now))
        self.restart_actuator()

    def restart_actuator(self):
        self.resizer = OciResizer(Account(self._settings, lambda: self.now))

    async def pass_time(self, seconds):
        self.cloud.tick()
        self.wait(seconds=seconds)
        self.register()
        await self.survey()

    async def survey(self):
        for _ in range(5):
            if not (readings := await self.surveyor.start_readings(self)):
                return
            await asyncio.gather(*readings)
        raise AssertionError("the surveyor keeps reading")

    def register(self):
        """Running instances join, and the nodes of terminated ones are removed."""
        self.cloud.tick()
        for pool in self.cloud.pools.values():
            for instance in pool.running:
                if instance.id not in self._registered and (joined := self.joins(instance)):
                    self._registered[instance.id] = joined.name
                    self.see(joined)
        for gone in sorted(self._registered.keys() & self.cloud.terminated):
            self.see(NodeRemoval(name=self._registered.pop(gone)))
