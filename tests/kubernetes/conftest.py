import pytest

from tests.support.kubernetes.cluster import cluster_on
from tests.support.kubernetes.plane import control_plane


@pytest.fixture(scope="session")
def plane(tmp_path_factory):
    """A real control plane that the tests of one process share."""
    with control_plane(tmp_path_factory.mktemp("kubernetes")) as started:
        yield started


@pytest.fixture
async def cluster(plane):
    """An administrator of the shared control plane, which starts empty."""
    async with cluster_on(plane) as emptied:
        yield emptied


@pytest.fixture
async def second_cluster(tmp_path):
    """Another control plane, for this test alone."""
    with control_plane(tmp_path / "kubernetes") as own:
        async with cluster_on(own) as emptied:
            yield emptied


@pytest.fixture
async def dunnage(cluster, live):
    """Starts workers for the cluster under the shipped RBAC, and returns a function that stops them."""

    async def start(*workers, kubernetes=None, **entry):
        access = {"kubeconfig": await cluster.kubeconfig()} | (kubernetes or {})
        live.configure(platform="kubernetes", kubernetes=access, **entry)
        stop = await live.start(*workers)
        await live.until(lambda state: state.revision and not state.undecidable)
        return stop

    return start
