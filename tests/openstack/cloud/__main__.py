"""Keeps a test cloud up, so that runs of the tests need not each start one."""

import signal
import tempfile
from contextlib import suppress
from pathlib import Path

from tests.openstack.cloud.processes import running_cloud

with suppress(KeyboardInterrupt), tempfile.TemporaryDirectory() as folder, running_cloud(Path(folder)):
    print(f"Ready until Ctrl-C. Run the tests with DUNNAGE_TEST_CLOUD={folder}", flush=True)
    signal.pause()
