"""A wheel and a Git URL, each in a clean environment outside the checkout."""

import json
import shlex
import sys
from zipfile import ZipFile

import pytest

from tests.operator.installing import Shell, fresh_clone

pytestmark = pytest.mark.timeout(600)

PYTHON = shlex.quote(sys.executable)
OCI_POOL = "--nodes 0:1:ocid1.instancepool.oc1.phx.aaaa"


@pytest.fixture
def source(tmp_path):
    return fresh_clone(tmp_path / "source")


@pytest.fixture
def shell(tmp_path):
    return Shell(tmp_path)


def install(shell, *requirements):
    shell.run(f"{PYTHON} -m venv --without-pip env")
    shell.run(f"{PYTHON} -m pip --python env/bin/python install -q pip {shlex.join(requirements)}")
    shell.variables["PATH"] = f"{shell.folder}/env/bin:{shell.variables['PATH']}"
    assert shell.run("command -v dunnage") == f"{shell.folder}/env/bin/dunnage\n"


def assert_it_plans_and_runs_the_demo(shell):
    plan = json.loads(shell.run("dunnage plan source/examples/fleet.yaml -o json"))
    assert {one["workload"]: one["node"] for one in plan["placements"]} == {"db-2": "n2", "model": "gpu1"}
    with shell.serving("dunnage demo"):
        assert shell.get("/")[0] == 200
        assert json.loads(shell.run("dunnage get pools -o json"))


def advice(shell, line, extra, status=1):
    """The install command that a command ends with."""
    _, found, command = shell.run(line, status).strip().partition(f" needs the extra `{extra}`: ")
    assert found
    return command


def assert_the_advice_for_an_extra_works(shell, origin):
    (shell.folder / "user.creds").write_text("USER JWT\nUSER NKEY SEED\n")
    (shell.folder / "creds.yaml").write_text("nats: {credentialsFile: user.creds}")
    command = advice(shell, "dunnage get nodes -c creds.yaml", "nkeys", status=2)
    assert shlex.split(command)[-1].startswith(f"dunnage[nkeys] @ {origin}")
    shell.run(command)
    assert "cannot reach NATS" in shell.run("dunnage get nodes -c creds.yaml", 1)


def test_a_wheel(source, shell):
    shell.run(f"{PYTHON} -m pip wheel -q --no-deps -w dist ./source")
    (wheel,) = (shell.folder / "dist").iterdir()
    packed = {name for name in ZipFile(wheel).namelist() if ".dist-info/" not in name}
    tracked = shell.run("git -C source ls-files services schemas").splitlines()
    assert packed == {name.partition("/")[2] for name in tracked}
    assert {"dunnage/cli/demo.yaml", "dunnage/py.typed", "dunnage_schemas/py.typed"} < packed

    install(shell, str(wheel), "./source/examples/plugin")
    assert_it_plans_and_runs_the_demo(shell)
    assert_the_advice_for_an_extra_works(shell, wheel.as_uri())
    for extra, line in {
        "kubernetes": "dunnage plan --kubeconfig absent",
        "openstack": "dunnage plan --cloud absent",
        "oci": f"dunnage run all {OCI_POOL}",
    }.items():
        assert shlex.split(advice(shell, line, extra))[-1] == f"dunnage[{extra}] @ {wheel.as_uri()}"
    # As in an image that was built from a wheel.
    wheel.unlink()
    assert " pip install 'aiohttp" in advice(shell, "dunnage plan --kubeconfig absent", "kubernetes")

    plan = json.loads(shell.run("dunnage plan source/examples/plugin/fleet.yaml -o json"))
    assert [(one["workload"], one["node"]) for one in plan["placements"]] == [("web", "new")]
    assert "1 being retired" in plan["unschedulable"][0]["reason"]
    assert plan["moves"] == [{"workload": "db", "from": "old", "to": "new", "reason": "old is being retired"}]


def test_a_git_url(source, shell):
    install(shell, f"git+{source.as_uri()}")
    assert_it_plans_and_runs_the_demo(shell)
    assert_the_advice_for_an_extra_works(shell, f"git+{source.as_uri()}@")

    # The machine may have the servers in a folder that is searched besides PATH.
    bare = "import dunnage.cli.local.servers as servers; servers.SYSTEM_FOLDERS = ()"
    bare += "; from dunnage.cli.main import main; main()"
    asked = shell.run(f"PATH=$PWD/env/bin python -c '{bare}' demo", 1)
    assert "nats-server was not found" in asked
    assert "apt-get install nats-server redis-server" in asked
