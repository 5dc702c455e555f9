import asyncio


async def test_pack_left_ranks_the_hosts_for_nova_and_writes_nothing(cloud, live, asked_dunnage):
    def states(state):
        return {name: mark.pack_left for name, node in state.nodes.items() for mark in node.marks.values()}

    await asyncio.gather(*(cloud.book("c1", VCPU=1) for _ in range(8)))
    await cloud.book("c2", VCPU=4)
    # Both this pipeline and Nova's own weighers prefer the empty c3.
    await asked_dunnage(policy={"pipeline": "spread", "packLeft": {}}, modes={"packleft": "act"})
    await live.until(lambda state: states(state) == {"c1": "Use", "c2": "Avoid", "c3": "Deny"})
    assert await cloud.host_of(await cloud.request_boot()) == "c1"
    await cloud.book("c1", VCPU=12)
    assert await cloud.host_of(await cloud.request_boot(await cloud.flavor(8))) == "c2"
    assert cloud.writes() == []
