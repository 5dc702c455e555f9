"""Stock Nova with the plug-in, asking a running Dunnage."""

import asyncio

from dunnage_schemas.inbound import MoveRequest
from tests.openstack.cloud.configuration import HOSTS
from tests.openstack.cloud.standin import PICKY, PLAIN
from tests.support.live import DUNNAGE, EXAMPLES


def runs(server, host):
    """Seen there, with nothing held for it any more."""

    def test(state):
        record = state.workloads.get(server)
        return (
            record and (record.state, record.node) == ("running", host) and not state.flagged.of("expected")
        )

    return test


async def held(live):
    return [(fact.workload, fact.node) for fact in await live.facts("hold.taken")]


async def test_a_server_lands_where_dunnage_ranked_first_and_boots_go_on_without_it(
    cloud, live, asked_dunnage
):
    # Left to itself, Nova avoids the fullest host, and `pack` prefers it.
    await cloud.boot(await cloud.flavor(4, 4096), host="c2")
    dunnage = await asked_dunnage()
    server = await cloud.boot()
    assert (await cloud.host_of(server), await held(live)) == ("c2", [(server, "c2")])
    state = await live.until(runs(server, "c2"))
    assert state.accounts.of("c2").reserved["cpu"] == 5000
    assert (
        "for a new server, 3 of 3 nodes fit, and c2 scored highest"
        in (await live.cli("explain", server)).stdout
    )

    dunnage.kill()
    assert await cloud.host_of(await cloud.boot()) in ("c1", "c3")


async def test_concurrent_boots_of_an_anti_affinity_group_land_on_different_hosts(cloud, live, asked_dunnage):
    await asked_dunnage()
    group = await cloud.group("anti-affinity")
    servers = await asyncio.gather(*(cloud.request_boot(group=group) for _ in HOSTS))
    landed = [(server, await cloud.host_of(server)) for server in servers]
    assert sorted(host for _, host in landed) == list(HOSTS)
    # Nova's own late check would part them too, but only by trying alternates.
    assert sorted(await held(live)) == sorted(landed)

    await cloud.request_boot(group=await cloud.group("anti-affinity"), min_count=3, max_count=3)
    state = await live.until(lambda state: [one.state for one in state.workloads.values()] == ["running"] * 6)
    assert sorted(await held(live)) == sorted((one.name, one.node) for one in state.workloads.values())
    assert [state.accounts.of(host).reserved["cpu"] for host in HOSTS] == [2000] * 3


async def test_an_empty_answer_is_a_veto_unless_dunnage_only_observes(cloud, live, asked_dunnage):
    closed = {"filters": [{"name": "excluded-nodes", "params": {"nodes": HOSTS}}]}
    policy = {"pipeline": "closed", "pipelines": {"closed": closed}}
    dunnage = await asked_dunnage(policy=policy)
    refused = await cloud.request_boot()
    assert (await cloud.fault_of(refused)).startswith("No valid host was found")
    assert "3 excluded by the pipeline" in (await live.cli("explain", refused)).stdout

    dunnage.popen.terminate()
    await dunnage.exited()
    await asked_dunnage(policy=policy, modes={"scheduler": "observe"})
    server = await cloud.boot()
    answers = [(one.workload, one.proposed) for one in await live.facts("offer.answered")]
    assert (answers, await held(live)) == ([(refused, False), (server, True)], [])


async def test_each_kind_of_move_is_told_apart_and_counted_once(cloud, live, asked_dunnage):
    async def arrives(purpose):
        host = (await cloud.settled(server))["OS-EXT-SRV-ATTR:host"]
        hold = (await live.facts("hold.taken"))[-1]
        assert (hold.node, hold.explanation.reason.partition(",")[0]) == (host, f"for {purpose}")
        await live.until(runs(server, host))
        return host

    await asked_dunnage(cortex={"evacuationShuffleK": 0})
    server = await cloud.boot()
    assert await arrives("a new server") == "c1"

    # Nova does not ask about a rebuild in place, though another image makes it run its filters.
    await cloud.set_custom_traits("c1", "CUSTOM_LICENSED")
    await cloud.act(server, "rebuild", {"imageRef": PICKY})
    assert (await cloud.host_of(server), await live.facts("offer.answered")) == ("c1", [])
    await cloud.act(server, "rebuild", {"imageRef": PLAIN})
    await cloud.host_of(server)

    await cloud.act(server, "os-migrateLive", {"host": None, "block_migration": "auto"})
    await cloud.migration_is(server, "completed")
    assert await arrives("a live migration") == "c2"

    await cloud.act(server, "resize", {"flavorRef": await cloud.flavor(2)})
    assert await arrives("a resize") == "c1"
    await live.until(lambda state: state.workloads[server].details["status"] == "VERIFY_RESIZE")
    await cloud.act(server, "confirmResize")
    await live.until(lambda state: state.workloads[server].migratable)

    await cloud.set_service("c1", forced_down=True)
    await cloud.act(server, "evacuate", {})
    await cloud.migration_is(server, "done")
    assert await arrives("an evacuation") == "c2"
    await live.until(lambda state: state.workloads[server].details["status"] == "SHUTOFF")
    await cloud.act(server, "os-start")

    await live.until(lambda state: state.workloads[server].migratable)
    await live.publish(MoveRequest(workload=server, to="c3"))
    await live.until(runs(server, "c3"))
    assert "it has its room on c3 already" in (await live.facts("offer.answered"))[-1].decision.reason
    assert len(await held(live)) == 4


async def test_pipelines_like_the_helm_charts_load_and_check_tries_everything(
    cloud, described, live, asked_dunnage
):
    dunnage = await asked_dunnage(
        cortex={"pipelines": [str(EXAMPLES / "cortex")]}, openstack=await described()
    )
    state = await live.until(lambda state: state.policy.pipelines)
    assert (len(state.policy.pipelines), state.policy.steal.above) == (5, 20)

    command = *DUNNAGE, "check", "--live", "--url", f"http://127.0.0.1:{dunnage.port}", "-c", live.settings
    done = await live.run(*command)
    assert (done.returncode, done.stderr) == (0, ""), done.stdout
    for line in (
        "Keystone accepts admin",
        "Nova lists 3 hosts",
        "Placement lists 3 resource providers",
        "ranks 3 of 3 hosts with the pipeline kvm-general-purpose-load-balancing",
        "ranks 3 of 3 hosts with the pipeline vmware-hana-bin-packing",
    ):
        assert line in done.stdout
    assert (cloud.writes(), await held(live), await live.facts("offer.answered")) == ([], [], [])

    dunnage.kill()
    cloud.fail("^placement GET /resource_providers")
    done = await live.run(*command)
    assert (done.returncode, done.stderr) == (1, "error: 2 checks failed\n"), done.stdout
