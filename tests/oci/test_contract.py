"""What every pool provider must do. Each test runs for the simulated one and for OCI."""

import asyncio

import pytest

from dunnage.platforms.simulated import adapter
from dunnage.platforms.simulated.settings import SimulatedSettings
from dunnage.platforms.simulated.world import World
from dunnage.runtime.base.tasks import task_group
from dunnage_schemas.codec import convert, decode
from dunnage_schemas.inbound import WorkloadRemoval
from tests.support.fleets import pool, workload
from tests.support.live import eventually
from tests.support.oci.rig import ProvidedFleet, Rig

NAMES = ("general", "other")
BOUNDS = {"general": {"max": 5}, "other": {"max": 5, "priority": -1}}


class OnOci(Rig):
    async def begin(self, **terms):
        self._pools = {name: self.cloud.add_pool(name, boot_seconds=3) for name in NAMES}
        await self.start(*((one, BOUNDS[name] | terms) for name, one in self._pools.items()))

    def stall(self):
        self._pools["general"].capacity = len(self._pools["general"].instances)

    async def paid_for(self, name="general"):
        return self._pools[name].size

    async def ever_launched(self):
        return len(self.cloud.launched)


class OnSimulated(ProvidedFleet):
    def __init__(self, live):
        super().__init__()
        self._live, self._settings = live, SimulatedSettings()
        self.restart()

    async def begin(self, **terms):
        self.see([pool(name, **BOUNDS[name] | terms) for name in NAMES])

    def restart(self):
        self.resizer = adapter.Simulated(self._live.nats, self._live.name, self._settings, pools_only=True)

    def stall(self):
        self._settings = convert({"bootTime": "24h"}, SimulatedSettings)
        self.restart()

    async def relay(self):
        async for events in self.resizer.watch():
            await self.report(events)

    async def pass_time(self, seconds):
        async def reported():
            world = await self._world()
            booted = any(launch.ready_at <= self.now.timestamp() for launch in world.launches)
            return not booted and world.nodes.keys() <= self.state.nodes.keys()

        self.wait(seconds=seconds)
        await eventually(reported)

    async def paid_for(self, name="general"):
        world = await self._world()
        return sum(one.pool == name for one in (*world.nodes.values(), *(n.node for n in world.launches)))

    async def ever_launched(self):
        return (await self._world()).made

    async def _world(self):
        bucket = await self._live.jetstream.key_value("dunnage-simulated")
        return decode((await bucket.get(self._live.name)).value, World)


@pytest.fixture(params=["simulated", "oci"])
async def fleet(request, live, cloud, monkeypatch):
    if request.param == "oci":
        yield OnOci(cloud)
        return
    fleet = OnSimulated(live)
    monkeypatch.setattr(adapter, "now", lambda: fleet.now)
    monkeypatch.setattr(adapter, "TICK_SECONDS", 0.005)
    async with task_group(fleet.relay()):
        yield fleet


async def grown(fleet, count):
    await fleet.begin()
    fleet.ask(add=count)
    await fleet.obey()
    return fleet.members()


async def test_demand_grows_a_pool_from_zero_and_its_end_empties_it(fleet):
    await fleet.begin()
    fleet.see([workload(f"w{n}", 6) for n in range(3)])
    await fleet.run(3)
    assert sorted(fleet.where().values()) == fleet.members()
    assert (await fleet.paid_for(), await fleet.paid_for("other")) == (3, 0)
    fleet.see([WorkloadRemoval(name=f"w{n}") for n in range(3)])
    await fleet.run(8, seconds=300)
    assert (fleet.state.nodes, await fleet.paid_for(), await fleet.ever_launched()) == ({}, 0, 3)
    assert fleet.actions() == []


async def test_a_pool_is_brought_to_its_minimum_and_never_beyond_its_maximum(fleet):
    await fleet.begin(min=1, max=2)
    await fleet.run(3)
    assert [await fleet.paid_for(name) for name in NAMES] == [1, 1]
    fleet.see([workload(f"w{n}", 6) for n in range(9)])
    await fleet.run(5)
    assert ([await fleet.paid_for(name) for name in NAMES], await fleet.ever_launched()) == ([2, 2], 4)


async def test_an_increase_that_is_repeated_after_crashes_adds_once(fleet):
    await fleet.begin()
    fleet.ask(add=2)
    for _ in range(3):
        await fleet.actuate(heard=False)
        fleet.restart()
    await fleet.obey()
    assert (len(fleet.members()), await fleet.ever_launched(), fleet.actions()) == (2, 2, [])


async def test_only_the_named_node_goes_however_often_that_is_asked(fleet):
    first, second, third = await grown(fleet, 3)
    fleet.ask(remove=(second,))
    for _ in range(3):
        await fleet.actuate(heard=False)
        fleet.restart()
    await fleet.obey()
    assert (fleet.members(), await fleet.paid_for(), await fleet.ever_launched()) == ([first, third], 2, 3)
    assert fleet.actions() == []


async def test_two_actuators_at_once_add_and_remove_once(fleet):
    async def both():
        (one,) = fleet.actions()
        fleet.restart()
        await asyncio.gather(fleet.perform(one), fleet.actuate())
        await fleet.obey()

    await fleet.begin()
    fleet.ask(add=2)
    await both()
    going, staying = fleet.members()
    fleet.ask(remove=(going,))
    await both()
    assert (fleet.members(), await fleet.paid_for(), await fleet.ever_launched()) == ([staying], 1, 2)


async def test_a_removal_and_an_increase_that_are_both_due_replace_the_node(fleet):
    going, staying = await grown(fleet, 2)
    fleet.ask(remove=(going,))
    fleet.ask(add=1)
    await fleet.obey(5)
    assert (going in fleet.state.nodes, staying in fleet.members(), len(fleet.members())) == (False, True, 2)
    assert (await fleet.paid_for(), await fleet.ever_launched(), fleet.actions()) == (2, 3, [])


async def test_a_lower_target_calls_off_launches_and_takes_no_node(fleet):
    members = await grown(fleet, 2)
    fleet.stall()
    fleet.ask(add=2)
    await fleet.obey(1)
    assert await fleet.paid_for() == 4
    fleet.ask(abandon=2)
    await fleet.obey()
    assert (fleet.members(), await fleet.paid_for(), fleet.size(), fleet.actions()) == (members, 2, 2, [])


async def test_a_node_that_gains_a_workload_before_its_removal_stays_until_it_is_empty(fleet):
    (only,) = await grown(fleet, 1)
    fleet.ask(remove=(only,))
    fleet.see(workload("late", on=only))
    await fleet.obey()
    assert (fleet.members(), await fleet.paid_for()) == ([only], 1)
    fleet.see(WorkloadRemoval(name="late"))
    await fleet.obey()
    assert (fleet.members(), await fleet.paid_for(), await fleet.ever_launched()) == ([], 0, 1)
