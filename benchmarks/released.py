"""The released build, taken from git's history, so that it can run beside today's."""

import os
import subprocess
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from tempfile import TemporaryDirectory

RELEASED = "1f3d4e8"
_ROOT = Path(__file__).parents[1]


@contextmanager
def released_build() -> Iterator[dict[str, str]]:
    """Yield the environment variables with which Python imports that build, and its benchmarks."""
    with TemporaryDirectory() as folder:
        files = subprocess.check_output(["git", "archive", RELEASED], cwd=_ROOT)
        subprocess.run(["tar", "-x", "-C", folder], input=files, check=True)
        Path(folder, ".servers").symlink_to(_ROOT / ".servers")
        paths = (str(Path(folder, part)) for part in ("services", "schemas", "."))
        # Without a safe path, the working directory would come first.
        yield {"PYTHONPATH": os.pathsep.join(paths), "PYTHONSAFEPATH": "1"}
