import asyncio
import json

import aio_pika

from dunnage.platforms.openstack.client import cloud as calls
from tests.openstack.cloud.client import until
from tests.openstack.cloud.configuration import HOSTS
from tests.openstack.cloud.standin import PICKY
from tests.support.fleets import GI
from tests.support.kubernetes.relay import Relay
from tests.support.live import DUNNAGE


def cpus(state, host):
    return state.accounts.of(host).reserved.get("cpu", 0) // 1000


async def test_the_fleet_and_a_plan_show_the_whole_cloud(cloud, live, dunnage, clouds_file, monkeypatch):
    project, token = await cloud.new_project()
    group = await cloud.group("anti-affinity", token, rules={"max_server_per_host": 2})
    # Nova lists three of anything to a page.
    await asyncio.gather(*(cloud.group("affinity") for _ in range(3)))
    east = await cloud.aggregate("c1", "c2", availability_zone="east", filter_tenant_id=project)
    await cloud.set_custom_traits("c1", "CUSTOM_SLOW")
    await cloud.set_custom_traits("c2", "CUSTOM_LICENSED")
    await cloud.set_cpu_ratio("c2", 3.0)
    flavor = await cloud.flavor(4, 2048, {"trait:CUSTOM_SLOW": "forbidden"}, name=f"big-{project[:8]}")
    described = {"name": "db é", "imageRef": PICKY, "tags": ["red", "blue"], "metadata": {"team": "data"}}
    db, *others = await asyncio.gather(
        cloud.boot(flavor, group, token, **described), *(cloud.boot(host=host) for host in HOSTS)
    )
    await cloud.set_service("c3", status="disabled")
    await cloud.set_service("c1", forced_down=True)
    await dunnage("ledger", "watcher")
    state = await live.state()

    c1, c2, c3 = (state.nodes[host] for host in HOSTS)
    assert dict(c2.capacity.items()) == {"cpu": 14_000, "memory": 31 * GI, "disk": 500 * GI}
    assert (c2.overcommit["cpu"], c2.max_request["cpu"]) == (3, 12_000)
    assert ("CUSTOM_LICENSED" in c2.traits, "CUSTOM_LICENSED" in c1.traits) == (True, False)
    assert [one.labels["zone"] for one in (c1, c2, c3)] == ["east", "east", "nova"]
    assert (c2.labels[f"aggregate/{east['uuid']}"], c2.labels["filter_tenant_id"]) == (east["name"], project)
    assert [(one.ready, one.cordoned) for one in (c1, c2, c3)] == [
        (False, False),
        (True, False),
        (True, True),
    ]
    assert state.workloads.keys() == {db, *others}
    for host in HOSTS:
        used = (await cloud.placement("GET", f"{await cloud.provider(host)}/usages"))["usages"]
        booked = {
            "cpu": used["VCPU"] * 1000,
            "memory": used["MEMORY_MB"] * 2**20,
            "disk": used["DISK_GB"] * GI,
        }
        assert state.accounts.of(host).reserved == booked

    monkeypatch.setenv("OS_CLIENT_CONFIG_FILE", str(clouds_file))
    policy = live.folder / "policy.yaml"
    policy.write_text("overcommit: [{hasTrait: CUSTOM_LICENSED, overcommit: {cpu: 5}}]")
    wish = live.folder / "wish.yaml"
    wish.write_text("workloads: [{name: fits, requests: {cpu: 12}}, {name: wide, requests: {cpu: 13}}]")
    listed, table, planned = await asyncio.gather(
        live.cli("get", "workloads", "--project", project, "-o", "json"),
        live.cli("get", "workloads", "--project", project),
        live.run(*DUNNAGE, "plan", wish, "--cloud", "test", "--policy", policy, "-o", "json"),
    )
    (shown,) = json.loads(listed.stdout)
    assert (shown["name"], shown["node"]) == (db, "c2")
    assert shown["group"] == {"name": group, "policy": "anti-affinity", "maxPerNode": 2}
    assert (shown["traits"], shown["forbiddenTraits"]) == (["CUSTOM_LICENSED"], ["CUSTOM_SLOW"])
    assert shown["details"] == {
        "displayName": "db é",
        "status": "ACTIVE",
        "flavor": f"big-{project[:8]}",
        "zone": "east",
        "hypervisor": "c2",
        "osType": "windows",
        "tags": ["blue", "red"],
        "metadata": {"team": "data"},
    }
    assert all(text in table.stdout for text in ("OS TYPE", "db é", "windows", "blue red", "team=data"))

    assert (planned.returncode, planned.stderr) == (0, "")
    plan = json.loads(planned.stdout)
    assert plan["overcommit"] == [{"node": "c2", "ratios": {"cpu": 5}}]
    assert [(one["workload"], one["node"]) for one in plan["placements"]] == [("fits", "c2")]
    assert [one["workload"] for one in plan["unschedulable"]] == ["wide"]
    assert cloud.writes() == []


async def test_changes_are_followed_without_listing_everything_again(cloud, live, dunnage):
    await dunnage("ledger", "watcher")
    server = await cloud.boot()
    source = await cloud.host_of(server)
    await live.until(lambda state: cpus(state, source) == 1)

    await cloud.act(server, "resize", {"flavorRef": await cloud.flavor(4)})
    target = (await cloud.settled(server))["OS-EXT-SRV-ATTR:host"]
    # Until a resize is confirmed, Nova keeps the old room too.
    state = await live.until(lambda state: (cpus(state, source), cpus(state, target)) == (1, 4))
    assert state.workloads[f"allocations/{source}"].node == source
    await cloud.act(server, "confirmResize")
    await live.until(lambda state: state.workloads.keys() == {server} and state.workloads[server].migratable)

    await cloud.compute("DELETE", f"/servers/{server}")
    await cloud.book("c3", VCPU=5)
    await live.until(lambda state: state.workloads.keys() == {"allocations/c3"} and cpus(state, "c3") == 5)
    assert sum("/servers/detail" in one and "changes-since" not in one for one in cloud.calls()) == 1


async def test_a_failed_or_partial_listing_removes_nothing(cloud, live, dunnage):
    kept, *_, deleted = servers = await asyncio.gather(*(cloud.boot() for _ in range(4)))
    stop = await dunnage("ledger", "watcher", openstack={"interval": "500ms", "resync": "1s"})

    cloud.fail(r"servers/detail\?all_tenants=1&marker")
    await cloud.called("marker.* 500")
    await cloud.rounds_pass(1)
    cloud.fail()

    cloud.script("cut-off", "cell").touch()
    await live.until(lambda state: all("cannot tell" in (one.fault or "") for one in state.nodes.values()))
    await cloud.rounds_pass(1)
    await stop()
    stop = await live.start("ledger", "watcher")
    await cloud.rounds_pass(1)
    cloud.script("cut-off", "cell").unlink()
    state = await live.until(lambda state: not any(one.fault for one in state.nodes.values()))
    assert state.workloads.keys() == set(servers)
    assert await live.facts("workload.removed") == await live.facts("node.removed") == []

    # A tag does not count as a change in Nova, so it takes a resync.
    await cloud.compute("PUT", f"/servers/{kept}/tags/new")
    await live.until(lambda state: state.workloads[kept].details.get("tags") == ("new",))

    await stop()
    await cloud.compute("DELETE", f"/servers/{deleted}")
    await live.start("ledger", "watcher")
    await live.until(lambda state: state.workloads.keys() == set(servers) - {deleted})


async def test_nothing_is_decided_while_the_cloud_cannot_be_read(cloud, live, dunnage):
    await dunnage("ledger", "watcher", staleAfter="4s")
    cloud.fail("^placement")
    state = await live.until(lambda state: state.undecidable)
    assert state.nodes.keys() == set(HOSTS)
    cloud.fail()
    await live.until(lambda state: not state.undecidable)


async def test_notifications_bring_changes_long_before_the_next_round(cloud, live, dunnage):
    async def waiting():
        async with await aio_pika.connect(f"amqp://127.0.0.1:{cloud.ports['rabbitmq']}/") as connection:
            queue = await (await connection.channel()).get_queue("versioned_notifications.info")
            return queue.declaration_result.message_count

    async def more_are_waiting():
        return await waiting() > before

    # The first notification makes the queue that others read.
    await cloud.aggregate()
    before = await waiting()
    async with Relay(cloud.ports["rabbitmq"]).opened() as relay:
        broker = {"url": f"amqp://guest:guest@127.0.0.1:{relay.port}/"}
        await dunnage("ledger", "watcher", openstack={"interval": "1h", "notifications": [broker]})
        server = await cloud.boot(host="c1")
        await live.until(lambda state: server in state.workloads and state.workloads[server].migratable)
        # The last notification of a live migration still names the source.
        await cloud.migrate(server, "c2")
        await live.until(lambda state: state.workloads[server].past_moves and cpus(state, "c1") == 0)
        assert (await live.state()).workloads[server].node == "c2"
        await cloud.set_service("c3", status="disabled")
        await live.until(lambda state: state.nodes["c3"].cordoned)

        relay.cut()
        await cloud.set_service("c3", status="enabled")
        relay.mend()
        await live.until(lambda state: not state.nodes["c3"].cordoned)
        await cloud.compute("DELETE", f"/servers/{server}")
        await live.until(lambda state: not state.workloads)
    await until(more_are_waiting)


async def test_the_oldest_microversion_still_tells_each_servers_group(cloud, live, dunnage, monkeypatch):
    monkeypatch.setitem(calls._VERSIONS, "compute", ((2, 71), (2, 71)))
    group = await cloud.group("soft-affinity")
    first = await cloud.boot(group=group)
    await dunnage("ledger", "watcher")
    second = await cloud.boot(group=group)
    state = await live.until(lambda state: state.workloads.keys() == {first, second})
    assert {one.group.name for one in state.workloads.values()} == {group}
    assert any(f"GET /v2.1/servers/{second} " in one for one in cloud.calls())
