import asyncio

from dunnage.platforms.openstack.base.settings import OpenStackSettings
from dunnage.platforms.openstack.client import placement
from dunnage.platforms.openstack.client.cloud import Cloud
from tests.openstack.cloud.client import until
from tests.openstack.cloud.configuration import CPU_RATIO, HOSTS, STUBBORN

SETTING = ("ledger", "watcher", "overcommit", "actuator")
DENSE = {"overcommit": [{"hasTrait": "CUSTOM_DENSE", "overcommit": {"cpu": 4.1}}]}


def has_ratio(ratio):
    return lambda state: state.nodes["c1"].overcommit["cpu"] == ratio and not state.nodes["c1"].overcommit_due


async def test_a_trait_changes_the_placement_ratio_and_nothing_else(cloud, live, dunnage):
    async def inventories():
        return dict(zip(HOSTS, await asyncio.gather(*map(cloud.inventories, HOSTS)), strict=True))

    before = await inventories()
    stop = await dunnage(*SETTING, policy=DENSE)
    await cloud.set_custom_traits("c1", "CUSTOM_DENSE")
    await live.until(lambda state: any(note.proposed for note in state.notes.values()))
    await cloud.rounds_pass(1)
    assert cloud.writes() == []
    await stop()

    await dunnage(*SETTING, policy=DENSE, modes={"overcommit": "act"})
    await live.until(has_ratio(4.1))
    after = await inventories()
    assert after == before | {"c1": before["c1"] | {"VCPU": before["c1"]["VCPU"] | {"allocation_ratio": 4.1}}}
    assert (after["c1"]["VCPU"]["reserved"], after["c1"]["VCPU"]["max_unit"]) == (2, 12)

    await cloud.set_custom_traits("c1")
    await live.until(has_ratio(CPU_RATIO))
    assert (await inventories(), len(cloud.writes())) == (before, 2)


async def test_a_ratio_that_nova_conf_keeps_reverting_is_reported_and_not_fought(cloud, live, dunnage):
    await cloud.set_custom_traits(STUBBORN, "CUSTOM_DENSE")
    rules = [{"hasTrait": "CUSTOM_DENSE", "overcommit": {"cpu": 4, "memory": 1.5}}]
    await dunnage(
        *SETTING, policy={"overcommit": rules}, modes={"overcommit": "act"}, openstack={"interval": "300ms"}
    )
    async with asyncio.timeout(200):
        while not (notes := list((await live.state()).notes.values())):
            await cloud.rounds_pass(1)
    assert f"the memory ratio of {STUBBORN} was set to 1.5 3 times" in notes[0].text

    async def put_back():
        return (await cloud.inventories(STUBBORN))["MEMORY_MB"]["allocation_ratio"] == 1

    # The note may come before Nova has undone the last write.
    await until(put_back)
    await cloud.rounds_pass(4)
    assert sum(one.endswith(" 200") for one in cloud.writes()) == 3
    # Its nova.conf has only an initial ratio for CPUs, so that one stands.
    assert (await cloud.inventories(STUBBORN))["VCPU"]["allocation_ratio"] == 4


async def test_a_write_that_a_claim_overtakes_is_made_again(cloud, clouds_file):
    class Overtaken(Cloud):
        async def send(self, *call):
            if not cloud.writes():
                await cloud.book("c1", VCPU=1)
            await super().send(*call)

    provider = (await cloud.provider("c1")).rpartition("/")[2]
    ours = Overtaken(OpenStackSettings(cloud="test", clouds_file=str(clouds_file)))
    assert await placement.write_ratios(ours, provider, {"VCPU": 3.0}) == ["VCPU"]
    assert (await cloud.inventories("c1"))["VCPU"]["allocation_ratio"] == 3
    assert [one[-3:] for one in cloud.writes()] == ["409", "200"]
