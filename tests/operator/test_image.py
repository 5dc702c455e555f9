"""The Dockerfile's build stage, with its own files and commands, in folders of this machine."""

import os
import shutil
import subprocess
import sysconfig
import tomllib

import yaml

from tests.support.containers import ROOT, image_entrypoint, instructions, translated

PROJECT = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]


def test_what_the_build_copies_is_let_through_and_installs_the_entrypoint(tmp_path):
    steps = instructions()
    stages = [place for place, (keyword, _) in enumerate(steps) if keyword == "FROM"]
    let_through = {line[1:] for line in (ROOT / ".dockerignore").read_text().splitlines() if line[:1] == "!"}
    (source := tmp_path / "src").mkdir()
    variables, places = dict(os.environ), {"/opt/dunnage": tmp_path / "opt"}
    for keyword, rest in steps[stages[0] : stages[1]]:
        if keyword == "ARG":
            variables |= dict([rest.split("=")])
        elif keyword == "COPY":
            *names, target = rest.split()
            assert let_through >= set(names)
            for name in names:
                (shutil.copytree if (ROOT / name).is_dir() else shutil.copy)(ROOT / name, source / target)
        elif keyword == "RUN":
            # The dependencies are this environment's, which has them at the same pins.
            script = translated(rest, places | {"pip install": "pip install --no-deps"})
            subprocess.run(script, shell=True, cwd=source, env=variables, check=True)
    shutil.rmtree(source)

    assert set(variables["EXTRAS"].split(",")) == PROJECT["optional-dependencies"].keys() - {"dev", "bench"}
    command = [*image_entrypoint(), "plan", str(ROOT / "examples" / "fleet.yaml")]
    alone = {"PATH": str(tmp_path / "opt" / "bin"), "PYTHONPATH": sysconfig.get_path("purelib")}
    done = subprocess.run(command, cwd=tmp_path, env=alone, capture_output=True, text=True)
    assert (done.returncode, bool(done.stdout)) == (0, True), done.stderr


def test_the_image_and_the_chart_agree_on_a_user_that_is_not_root_and_on_the_version():
    chart = ROOT / "infra" / "helm" / "dunnage"
    context = yaml.safe_load((chart / "values.yaml").read_text())["pods"]["securityContext"]
    assert dict(instructions())["USER"] == f"{context['runAsUser']}:{context['runAsGroup']}"
    assert context["runAsUser"] > 0
    assert yaml.safe_load((chart / "Chart.yaml").read_text())["appVersion"] == PROJECT["version"]
