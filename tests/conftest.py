import logging
import signal

import pytest

pytest.register_assert_rewrite("tests.support")

from dunnage.cli.local.servers import local_servers  # noqa: E402
from dunnage.runtime.base.telemetry import configure_logging  # noqa: E402
from tests.support.commands import cli  # noqa: E402, F401
from tests.support.live import deployment  # noqa: E402

# Workers that run inside a test would otherwise write among the output of the commands that it runs.
configure_logging(logging.INFO)
# A shell's background job ignores this signal, and so would the commands that the tests interrupt.
signal.signal(signal.SIGINT, signal.default_int_handler)


@pytest.fixture(scope="session")
def servers(tmp_path_factory):
    """Real servers that the tests of one process share. Each test has a fleet of its own on them."""
    with local_servers(tmp_path_factory.mktemp("servers"), syncing=False) as started:
        yield started


@pytest.fixture
async def live(servers, tmp_path):
    async with deployment(servers, tmp_path) as deployed:
        yield deployed


@pytest.fixture
async def fragile(tmp_path):
    """Like `live`, on servers that the test may stop or wipe."""
    with local_servers(tmp_path / "servers", syncing=False) as own:
        async with deployment(own, tmp_path) as deployed:
            yield deployed
