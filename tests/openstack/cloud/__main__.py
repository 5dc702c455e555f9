"""Keeps a test cloud up, so that runs of the tests need not each start one."""

import os
import signal
import tempfile
from contextlib import suppress
from pathlib import Path

from tests.openstack.cloud.processes import running_cloud


def main():
    with tempfile.TemporaryDirectory() as folder, running_cloud(Path(folder)) as servers:
        print(f"Ready until Ctrl-C. Run the tests with DUNNAGE_TEST_CLOUD={folder}")
        print(f"After a change to the plug-in, restart Nova's scheduler with kill -USR1 {os.getpid()}")
        signal.pthread_sigmask(signal.SIG_BLOCK, [signal.SIGUSR1])
        while True:
            print("Nova's scheduler is up", flush=True)
            signal.sigwaitinfo([signal.SIGUSR1])
            servers["scheduler"].kill()
            servers["scheduler"].start()


with suppress(KeyboardInterrupt):
    main()
