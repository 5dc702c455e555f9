"""Finds the server programs on this machine."""

import os
import shutil
import sys
from pathlib import Path

# Debian puts nats-server in /usr/sbin, which is not on a user's PATH. The others are Homebrew's.
SYSTEM_FOLDERS = ("/usr/sbin", "/opt/homebrew/bin", "/usr/local/bin", "/home/linuxbrew/.linuxbrew/bin")


def find_program(*names: str) -> Path | None:
    """Returns the first of `names` that is on PATH, in a system folder, or where `make setup` unpacks it."""
    unpacked = Path(sys.prefix).parent / ".servers" / "bin"
    folders = os.pathsep.join([*os.get_exec_path(), *SYSTEM_FOLDERS, str(unpacked)])
    for name in names:
        if found := shutil.which(name, path=folders):
            # Links stay unresolved: Redis is several programs in one, and goes by the name it is run under.
            return Path(found).absolute()
    return None
