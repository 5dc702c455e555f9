"""Neon's agent against Dunnage's listener, on a real API server."""

import asyncio
import json

import httpx
import pytest
from structlog.testing import capture_logs

from dunnage.cli.local.servers import free_port, port_is_free
from tests.support import audit
from tests.support.kubernetes.neonvm import VM, using, vm_node
from tests.support.kubernetes.neonvm_agent import GIB, exceeds, read, request, units
from tests.support.kubernetes.objects import RUNNING, pod, virtual_machine
from tests.support.live import eventually

NAME = "autoscale-scheduler"
REQUESTED = "internal.autoscaling.neon.tech/resources-requested"
SCALES = {"autoscaling.neon.tech/enabled": "true"}
MIGRATES = {"autoscaling.neon.tech/auto-migration-enabled": "true"}
WORKERS = ("ledger", "watcher", "scheduler", "descheduler", "actuator")


def scaling_vm(name, count, labels=None):
    return virtual_machine(name, f"{250 * count}m", count, labels=SCALES | (labels or {}), schedulerName=NAME)


@pytest.fixture
def live(fragile):
    return fragile


@pytest.fixture
def port():
    return free_port()


@pytest.fixture
async def neon(cluster, live, port):
    """NeonVM's controller, in a cluster for which Dunnage is configured and has not started."""
    access = {"kubeconfig": await cluster.kubeconfig(), "schedulerName": NAME}
    access["neonvm"] = {"listen": f"127.0.0.1:{port}"}
    live.configure(
        platform="kubernetes", kubernetes=access, modes={"descheduler": "act"}, policy={"watermark": 0.9}
    )
    cluster.kubelet()
    return cluster.neonvm()


@pytest.fixture
async def http(port):
    async with httpx.AsyncClient(base_url=f"http://127.0.0.1:{port}", trust_env=False, timeout=30) as client:
        yield client


async def running(live, neon, vm):
    runner = await neon.runner(vm)
    await live.until(
        lambda state: getattr(state.workloads.get(f"default/{runner}"), "state", "") == "running"
    )
    return runner


async def permit_for(http, *arguments):
    """The first permit that comes. Like the agent, it asks again after a failure."""

    async def answered():
        response = await http.post("/", json=request(*arguments))
        assert response.status_code in (200, 500), response.text
        return read(response.json()["permit"]) if response.is_success else None

    return await eventually(answered)


@pytest.mark.timeout(240)
async def test_a_vm_scales_up_is_held_migrates_and_scales_down_while_workers_restart(
    cluster, live, neon, port
):
    async def grows_to(vm, count):
        await cluster.until(VM, vm, lambda found: using(found) == units(count))

    async def restart(*workers):
        for worker in workers:
            await stops[worker]()
            stops[worker] = await live.start(worker)

    own = pod(
        "kube-system/dunnage", 0, on="control", labels={"name": NAME}, schedulerName="default-scheduler"
    )
    await cluster.create(own | {"status": RUNNING | {"podIP": "127.0.0.1"}})
    await cluster.create(vm_node("n1"), scaling_vm("db", 2, MIGRATES), scaling_vm("peer", 2))
    stops = {worker: await live.start(worker) for worker in WORKERS}
    agent = await cluster.neonvm_agent(port)
    source, peer = await running(live, neon, "db"), await running(live, neon, "peer")

    # Together they ask for 22 of the node's 16 units.
    agent.goals["peer"] = units(10)
    await restart("actuator", "ledger")
    await grows_to("peer", 10)
    agent.goals["db"] = units(12)
    await restart("watcher", "scheduler")
    await grows_to("db", 6)
    agent.answers.clear()
    await restart(*WORKERS)
    await eventually(lambda: (f"default/{source}", units(12), units(6)) in agent.answers)
    held = {f"default/{source}": units(6), f"default/{peer}": units(10)}
    assert not [answer for answer in agent.answers if exceeds(answer[2], held[answer[0]])]

    await cluster.create(vm_node("n2"))
    await neon.migration("db")
    await restart("actuator", "watcher")
    await neon.complete("db")
    await grows_to("db", 12)
    assert await cluster.bound(await neon.runner("db")) == "n2"

    agent.goals["db"] = units(1)
    await restart("ledger", "actuator")
    state = await live.until(lambda state: state.accounts["n2"].reserved["memory"] == GIB)
    assert [move.state for move in state.moves.values()] == ["succeeded"]
    assert not [vm for vm in await cluster.list(VM) if "restartCount" in vm["status"]]
    audit.assert_no_double_booking(await live.facts())
    assert not [call for call in cluster.requests() if call[2] == 403]


async def test_it_serves_only_the_protocol_and_with_the_plugins_statuses(cluster, live, neon, http, port):
    await cluster.create(vm_node("n1"), scaling_vm("db", 2), scaling_vm("huge", 64), pod("plain", on="n1"))
    stop = await live.start()
    runner, unbound = await running(live, neon, "db"), await neon.runner("huge")
    good = request(runner, units(2))
    cases = [
        *((good | {"protoVersion": version}, 400) for version in (0, 6, 8, "7")),
        (good | {"computeUnit": {"vCPUs": 0, "mem": "1Gi"}}, 400),
        *((good | {"resources": {"vCPUs": cpu, "mem": "1Gi"}}, 400) for cpu in (-1, "many", "1e999", [])),
        (good | {"padding": "x" * 1024}, 400),
        ([], 400),
        (request("plain", units(1)), 400),
        (request("nobody", units(1)), 404),
        (request(unbound, units(1)), 404),
    ]
    assert [(await http.post("/", json=body)).status_code for body, _ in cases] == [
        status for _, status in cases
    ]
    for path in ("/", "/metrics", "/healthz", "/v1/nodes"):
        response = await http.get(path)
        assert (response.status_code, response.text) == (400, "must be POST")
    assert REQUESTED not in (await cluster.get(VM, "db"))["metadata"].get("annotations", {})
    response = await http.post("/", json=good)
    assert (response.headers["content-type"], response.json()) == (
        "application/json",
        {"permit": {"vCPUs": "500m", "mem": "2Gi"}},
    )

    # What the caller claims to have been permitted gives it nothing, and its wish ends at the VM's maximum.
    assert not exceeds(await permit_for(http, runner, units(999), units(999)), (3000, 16 * GIB))
    wish = (await cluster.get(VM, "db"))["metadata"]["annotations"][REQUESTED]
    assert json.loads(wish) == {"vCPUs": 64, "mem": "128Gi"}
    await stop()
    assert port_is_free(port)


async def test_no_replica_permits_more_than_is_logged_whichever_worker_is_away(cluster, live, neon, http):
    async def wishes(count):
        await live.until(lambda state: state.workloads[name].requests["memory"] == count * GIB)

    async def charged(count):
        await live.until(lambda state: state.accounts["n1"].reserved["memory"] == count * GIB)

    await cluster.create(vm_node("n1"), scaling_vm("db", 2))
    stops = {worker: await live.start(worker) for worker in WORKERS}
    runner = await running(live, neon, "db")
    name = f"default/{runner}"
    await stops["scheduler"]()
    assert await permit_for(http, runner, units(8), units(8)) == units(2)
    stops["scheduler"] = await live.start("scheduler")
    await charged(8)

    # The second replica takes the port over.
    await live.start("actuator")
    await stops["actuator"]()

    async def is_permitted():
        try:
            return await permit_for(http, runner, units(8), units(2)) == units(8)
        except httpx.TransportError:
            return False

    await eventually(is_permitted)
    await live.until(lambda state: state.workloads[name].held is None)

    # The ledger hears of a decrease only after the agent has taken it back and has a permit for that.
    await stops["ledger"]()
    assert await permit_for(http, runner, units(2), units(8)) == units(2)
    await cluster.until("Pod", runner, lambda found: "2Gi" in found["metadata"]["annotations"][REQUESTED])
    assert await permit_for(http, runner, units(8), units(2)) == units(8)
    await cluster.create(pod("waiting", 0, "12Gi", schedulerName=NAME))
    await live.start("ledger")
    await cluster.refused("waiting")
    await wishes(8)
    await charged(8)

    # A guest that keeps its memory keeps its room.
    await cluster.patch(VM, "db", {"spec": {"guest": {"memorySlots": {"use": 8}}}})
    await cluster.until(VM, "db", lambda found: found["status"]["memorySize"] == str(8 * GIB))
    neon.clinging.add("db")
    await cluster.patch(VM, "db", {"spec": {"guest": {"memorySlots": {"use": 2}}}})
    assert await permit_for(http, runner, units(2), units(8)) == units(2)
    state = await live.until(
        lambda state: (
            (state.workloads[name].reserved["memory"], state.workloads[name].held) == (2 * GIB, None)
        )
    )
    assert (state.accounts["n1"].reserved["memory"], state.workloads["default/waiting"].node) == (
        8 * GIB,
        None,
    )
    neon.clinging.clear()
    assert await cluster.bound("waiting") == "n1"

    # A process that cannot see the log's end gives no permit, and gives up no room.
    await asyncio.to_thread(live.servers.nats.stop)
    try:
        assert (await http.post("/", json=request(runner, units(1), units(2)))).status_code == 500
    finally:
        await asyncio.to_thread(live.servers.nats.start)
    assert "2Gi" in (await cluster.get(VM, "db"))["metadata"]["annotations"][REQUESTED]


async def test_an_agent_that_misses_its_answer_keeps_the_room_of_its_last_permit(
    cluster, live, neon, http, port
):
    await cluster.create(vm_node("n1"), scaling_vm("db", 2))
    await live.start()
    runner = await running(live, neon, "db")

    async def is_permitted():
        return await permit_for(http, runner, units(16)) == units(16)

    await eventually(is_permitted)
    # The node has no more CPU, so the answer takes a second.
    body = json.dumps(request(runner, (5000, 2 * GIB), units(16))).encode()
    with capture_logs() as logs:
        _, writer = await asyncio.open_connection("127.0.0.1", port)
        writer.write(b"POST / HTTP/1.1\r\nHost: dunnage\r\nContent-Length: %d\r\n\r\n%b" % (len(body), body))
        await writer.drain()
        writer.close()
        await eventually(lambda: any("keeps its room" in entry["event"] for entry in logs))
    annotations = (await cluster.get(VM, "db"))["metadata"]["annotations"]
    assert read(json.loads(annotations[REQUESTED])) == (5000, 16 * GIB)
    assert await permit_for(http, runner, units(2), units(16)) == units(2)
    await live.until(lambda state: state.accounts["n1"].reserved["memory"] == 2 * GIB)


async def test_a_scheduler_that_only_observes_writes_nothing_for_an_agent(cluster, dunnage, http, port):
    await dunnage(kubernetes={"neonvm": {"listen": f"127.0.0.1:{port}"}}, modes={"scheduler": "observe"})
    assert (await http.post("/", json=request("db-1", units(1)))).status_code == 503
