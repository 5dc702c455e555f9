import asyncio
import fcntl
import json
import os
from contextlib import AsyncExitStack
from pathlib import Path

import pytest

from tests.openstack.cloud.client import administered
from tests.openstack.cloud.configuration import HOSTS, TOKEN
from tests.openstack.cloud.objects import create, start_cluster
from tests.openstack.cloud.processes import running_cloud


@pytest.fixture(scope="session")
def cloud_folder(tmp_path_factory):
    """One cloud for the whole run, or the one that `python -m tests.openstack.cloud` keeps up."""
    if kept := os.environ.get("DUNNAGE_TEST_CLOUD"):
        yield Path(kept)
    else:
        with running_cloud(folder := tmp_path_factory.mktemp("openstack")):
            yield folder


@pytest.fixture
async def cloud(cloud_folder):
    """An administrator of the cloud, which starts empty. Runs that share one take turns, test by test."""
    with (cloud_folder / "turn").open("w") as turn:
        await asyncio.to_thread(fcntl.flock, turn, fcntl.LOCK_EX)
        async with administered(cloud_folder) as admin:
            await admin.clear()
            yield admin


@pytest.fixture
def clouds_file(cloud, tmp_path):
    """A clouds.yaml that has the cloud as `test`."""
    path = tmp_path / "clouds.yaml"
    path.write_text(json.dumps({"clouds": {"test": {"auth": cloud.auth}}}))
    return path


@pytest.fixture
def dunnage(clouds_file, live):
    """Starts workers for the cloud, and returns a function that stops them. Nova's plug-in finds no one."""

    async def start(*workers, **entry):
        live.configure(**_entry(clouds_file, **entry))
        stop = await live.start(*workers)
        await live.until(_has_the_hosts)
        return stop

    return start


@pytest.fixture
def asked_dunnage(cloud, clouds_file, live):
    """Starts all the workers as a process, where Nova's plug-in asks, and returns that process."""

    async def start(**entry):
        fleets = {live.name: _entry(clouds_file, **entry)}
        live.settings.write_text(json.dumps({"api": {"token": TOKEN}, "fleets": fleets}))
        process = await live.spawn("run", "all", port=cloud.ports["dunnage"]).ready()
        await live.until(_has_the_hosts)
        return process

    return start


@pytest.fixture
async def described(tmp_path):
    """Gives each host a `Hypervisor` object, some with a `spec`, and returns the settings that read them."""

    async def describe(**specs):
        cluster = await start_cluster(stack, tmp_path / "cluster")
        for host in HOSTS:
            await create(cluster, host, spec=specs.get(host, {}))
        return {"hypervisorClusters": {"only": {"kubeconfig": await cluster.kubeconfig()}}}

    async with AsyncExitStack() as stack:
        yield describe


def _entry(clouds_file, openstack=None, **entry):
    given = {"cloud": "test", "cloudsFile": str(clouds_file), "interval": "1s"} | (openstack or {})
    kept = {key: value for key, value in given.items() if value is not None}
    return {"platform": "openstack", "openstack": kept, **entry}


def _has_the_hosts(state):
    return state.nodes.keys() == set(HOSTS) and not state.undecidable
