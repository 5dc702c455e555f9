"""The `dunnage` command within the test's process, which spares its start-up."""

import json
import sys
from typing import NamedTuple

import pytest
import structlog

from dunnage.cli.config import client
from dunnage.cli.main import main


class Done(NamedTuple):
    out: str
    err: str

    @property
    def json(self):
        return json.loads(self.out)

    @property
    def revisions(self):
        """Of the lines of `events`."""
        return [int(line.split()[1]) for line in self.out.splitlines()]


@pytest.fixture
def cli(monkeypatch, capsys):
    monkeypatch.setattr(client, "configure_logging", lambda _: None)
    monkeypatch.setattr(sys, "excepthook", sys.excepthook)

    # Workers in this process would log to the standard output that is read here.
    earlier = structlog.get_config()
    structlog.configure(logger_factory=structlog.ReturnLoggerFactory())

    def run(*arguments, status=0):
        monkeypatch.setattr(sys, "argv", ["dunnage", *map(str, arguments)])
        capsys.readouterr()
        with pytest.raises(SystemExit) as ended:
            main()
        done = Done(*capsys.readouterr())
        assert ended.value.code == status, done
        return done

    yield run
    structlog.configure(**earlier)
