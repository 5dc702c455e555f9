import io
import sys

import pytest

from dunnage.cli.main import main


def test_name_that_the_locale_cannot_show_is_escaped(tmp_path, monkeypatch):
    path = tmp_path / "fleet.yaml"
    fleet = "nodes: [{name: zürich, capacity: {cpu: 1}}]\nworkloads: [{name: web, requests: {cpu: 1}}]"
    path.write_bytes(fleet.encode())
    output = io.TextIOWrapper(io.BytesIO(), "ascii")
    monkeypatch.setattr(sys, "stdout", output)
    monkeypatch.setattr(sys, "argv", ["dunnage", "plan", str(path)])
    monkeypatch.setattr(sys, "excepthook", sys.excepthook)
    with pytest.raises(SystemExit) as ended:
        main()
    assert ended.value.code == 0
    assert rb"z\xfcrich" in output.buffer.getvalue()
