"""`Hypervisor` objects in two real clusters, under the shipped role."""

from contextlib import AsyncExitStack

import pytest

from dunnage.cli.config.openstack import CloudEntry, verify
from dunnage_schemas.codec import convert
from dunnage_schemas.inbound import MoveRequest
from tests.openstack.cloud.objects import PATH, create, start_cluster
from tests.support.cortex import slot


@pytest.fixture
async def clusters(tmp_path):
    async with AsyncExitStack() as stack:
        # In turn: a process started by one thread can briefly hold the port that another has just probed.
        yield await start_cluster(stack, tmp_path / "east"), await start_cluster(stack, tmp_path / "west")


async def patch(cluster, name, **parts):
    await cluster.call(
        "PATCH", f"{PATH}/{name}", parts, headers={"Content-Type": "application/merge-patch+json"}
    )


async def spec(cluster, name):
    return (await cluster.call("GET", f"{PATH}/{name}"))["spec"]


async def test_objects_describe_hosts_and_take_their_ratios(clusters, cloud, live, dunnage, clouds_file):
    def ratios(state):
        settled = not any(node.overcommit_due for node in state.nodes.values())
        return settled and [state.nodes[host].overcommit["cpu"] for host in ("c1", "c2", "c3")]

    east, west = clusters
    relay = await west.relay()
    access = {
        "east": {"kubeconfig": await east.kubeconfig()},
        "west": {"kubeconfig": await west.kubeconfig(through=relay)},
    }
    settings = {"hypervisorClusters": access, "overcommitIn": "hypervisors"}
    await create(east, "c1", spec={"overcommit": {"memory": 1.25}}, status={"traits": ["CUSTOM_DENSE"]})
    findings = await verify(
        convert({"cloud": "test", "cloudsFile": str(clouds_file), **settings}, CloudEntry)
    )
    assert findings[-2:] == [
        (True, "the cluster east has 1 Hypervisor objects"),
        (False, "the cluster west has no Hypervisor objects"),
    ]

    described = {"traits": ["CUSTOM_DENSE"], "domainCapabilities": {"supportedFeatures": ["sgx", "sev"]}}
    await create(west, "c2", spec={"allowedProjects": ["other"], "overcommit": {"cpu": 3}}, status=described)
    await cloud.set_custom_traits("c3", "CUSTOM_DENSE")
    server = await cloud.boot(host="c1")
    policy = {"overcommit": [{"hasTrait": "CUSTOM_DENSE", "overcommit": {"cpu": 4}}]}
    await dunnage(openstack=settings, policy=policy, modes={"overcommit": "act"})
    # c3 has no object to write to.
    state = await live.until(lambda state: ratios(state) == [4, 4, 2])
    assert await spec(east, "c1") == {"overcommit": {"cpu": 4, "memory": 1.25}}
    assert await spec(west, "c2") == {"overcommit": {"cpu": 4}, "allowedProjects": ["other"]}
    assert state.nodes["c2"].labels["features"] == "sev,sgx"
    assert [state.nodes[host].fault for host in ("c2", "c3")] == [None, "it has no Hypervisor object"]

    await west.call("POST", "/apis/cortex.cloud/v1alpha1/reservations", slot("s", "c1"))
    await live.until(
        lambda state: [each.nodes for each in state.capacity_reservations.values()] == [{"c1": 1}]
    )

    # A cluster that is away keeps its last word, so its host stays closed to this project.
    relay.cut()
    await patch(east, "c1", status={"traits": []})
    await live.until(lambda state: ratios(state) == [1, 4, 2])
    await live.publish(MoveRequest(workload=server, to="c2"))
    assert "allowed projects" in (await live.facts("request.refused"))[0].reason

    await patch(west, "c2", spec={"maintenance": "manual"}, status={"traits": []})
    relay.mend()
    await live.until(lambda state: ratios(state) == [1, 3, 2] and state.nodes["c2"].cordoned)
    assert (await spec(east, "c1"), cloud.writes()) == ({"overcommit": {"memory": 1.25}}, [])
