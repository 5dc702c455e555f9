from collections.abc import Callable
from pathlib import Path
from textwrap import dedent

import pytest


@pytest.fixture
def save(tmp_path: Path, monkeypatch: pytest.MonkeyPatch) -> Callable[[str, str | bytes], Path]:
    """Writes a file in the working directory, so that messages hold its bare name."""
    monkeypatch.chdir(tmp_path)

    def save(name: str, content: str | bytes) -> Path:
        path = Path(name)
        path.write_bytes(dedent(content).lstrip("\n").encode() if isinstance(content, str) else content)
        return path

    return save
