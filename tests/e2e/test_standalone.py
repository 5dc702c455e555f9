"""The commands that need no servers, or start their own."""

import json
import os
import signal
import subprocess
from contextlib import contextmanager

import pytest

from dunnage.cli.local.servers import free_port, port_is_free
from tests.support.live import DUNNAGE, EXAMPLES


@pytest.fixture
def ports():
    return [free_port() for _ in range(3)]


@pytest.fixture
def environment(ports):
    nats, redis, http = (f"127.0.0.1:{port}" for port in ports)
    return os.environ | {
        "DUNNAGE_NATS_URL": f"nats://{nats}",
        "DUNNAGE_REDIS_URL": f"redis://{redis}",
        "DUNNAGE_HTTP": http,
    }


@pytest.fixture
def dunnage(environment, tmp_path):
    def run(*arguments, status=0, **variables):
        command = [*DUNNAGE, *map(str, arguments)]
        done = subprocess.run(
            command, env=environment | variables, cwd=tmp_path, capture_output=True, text=True
        )
        assert (done.returncode, "Traceback" in done.stderr) == (status, False), done.stdout + done.stderr
        return done.stdout if status == 0 else done.stderr

    return run


@contextmanager
def running(environment, *arguments, stop=signal.SIGTERM):
    """Gives a function that reads the output up to a line that holds some text."""
    with subprocess.Popen(
        [*DUNNAGE, *map(str, arguments)], env=environment, stdout=subprocess.PIPE, text=True
    ) as process:
        try:
            yield lambda text: next(line for line in process.stdout if text in line)
            process.send_signal(stop)
            assert process.wait(30) == 0
        finally:
            process.kill()


def test_the_demo_places_grows_sheds_and_shrinks_and_stops_its_servers(environment, ports):
    with running(environment, "demo", stop=signal.SIGINT) as read_until:
        for text in (
            "Dashboard: http://127.0.0.1:",
            "placed ",
            "pool grows",
            "is above its watermark",
            "moved ",
            "pool shrinks",
            "node left",
        ):
            assert read_until(text)
    assert all(map(port_is_free, ports))


def test_up_keeps_its_data_across_a_restart(environment, ports, dunnage, tmp_path):
    with running(environment, "up", "--data", tmp_path / "my data") as read_until:
        read_until("Dunnage is up")
        dunnage("apply", EXAMPLES / "fleet.yaml", "--wait")
        before = json.loads(dunnage("get", "nodes", "-o", "json"))
    assert all(map(port_is_free, ports))
    with running(environment, "up", "--data", tmp_path / "my data") as read_until:
        read_until("Dunnage is up")
        assert json.loads(dunnage("get", "nodes", "-o", "json")) == before
        assert "NATS has no fleet 'other'" in dunnage("get", "nodes", "--fleet", "other", status=1)


def test_without_nats_a_command_says_what_to_do_and_shows_no_password(dunnage, ports):
    message = dunnage("get", "nodes", status=1, DUNNAGE_NATS_URL=f"nats://me:secret@127.0.0.1:{ports[0]}")
    assert f"cannot reach NATS at nats://127.0.0.1:{ports[0]}" in message
    assert ("dunnage up" in message, "secret" in message) == (True, False)


def test_plan_shows_what_every_worker_would_do(dunnage):
    plan = json.loads(dunnage("plan", EXAMPLES / "fleet.yaml", "-o", "json"))
    assert [one["node"] for one in plan["overcommit"]] == ["n1", "n2"]
    assert plan["grants"] == [{"workload": "api", "reserved": {"cpu": 4, "memory": "8Gi"}}]
    assert [(one["workload"], one["node"]) for one in plan["placements"]] == [
        ("db-2", "n2"),
        ("model", "gpu1"),
    ]
    assert [one["workload"] for one in plan["unschedulable"]] == ["db-3"]
    assert [(one["workload"], one["from"], one["to"]) for one in plan["moves"]] == [("cache", "n1", "n2")]
    assert plan["scale"] == [{"pool": "general", "add": 1, "remove": []}]
    assert [one["state"] for one in plan["packLeft"]] == ["Deny", "Avoid", "Use"]
    assert "2 placed, 1 unschedulable, 1 grant, 1 move, 0 evictions, 1 node added" in dunnage(
        "plan", EXAMPLES / "fleet.yaml"
    )


def test_plan_takes_csv_files_with_the_columns_of_the_openb_trace(dunnage, tmp_path):
    (tmp_path / "n.csv").write_text(
        "sn,cpu_milli,memory_mib,gpu,model\na,8000,1024,1,T4\nb,8000,1024,2,P100\n"
    )
    (tmp_path / "w.csv").write_text(
        "name,cpu_milli,memory_mib,num_gpu,gpu_milli,gpu_spec\nw,500,64,1,460,P100|V100\n"
    )
    plan = json.loads(dunnage("plan", "--nodes", "n.csv", "--workloads", "w.csv", "-o", "json"))
    assert plan["placements"] == [{"workload": "w", "node": "b", "devices": {"gpu": [0]}}]


@pytest.mark.parametrize(
    ("arguments", "text", "message"),
    [
        (
            "plan f.yaml",
            "policy:\n  pipeline: sprad\n",
            "f.yaml:2: policy.pipeline: there is no pipeline named 'sprad'; did",
        ),
        (
            "plan f.yaml",
            "policy:\n  overcommit:\n  - {hasTrait: T, overcommit: {cpu: 0.5}}\n",
            "f.yaml:3: policy.overcommit[0]",
        ),
        (
            "plan f.yaml",
            f"nodes: [{{name: n, capacity: {{}}, labels: {{a: {'x' * 300_000}}}}}]",
            "nodes[0]: too large for one event",
        ),
        ("plan", "", "give a fleet file"),
        (
            "run all -c f.yaml",
            "fleets:\n  prod:\n    mode: {}\n",
            "f.yaml:3: fleets.prod: unknown key 'mode'; did you mean 'modes'?",
        ),
        (
            "-c f.yaml run all",
            "fleets:\n  prod:\n    modes: {deschedule: act}\n",
            "did you mean 'descheduler'",
        ),
        ("run all -c f.yaml", "fleets: {a.b: {}}", "'a.b' cannot name a fleet"),
        ("run schedular", "", "did you mean 'scheduler'"),
        ("get nodes -c f.yaml", "fleets: {a: {}, b: {}}", "choose one with --fleet: a, b"),
    ],
    ids=lambda value: value[:24],
)
def test_bad_input_exits_2_with_the_place_and_the_cause(dunnage, tmp_path, arguments, text, message):
    (tmp_path / "f.yaml").write_text(text)
    assert message in dunnage(*arguments.split(), status=2)


PLUGIN = """
from dunnage.plugin import Candidate, Detector, Filter, Weigher

class NotOn(Filter, frozen=True):
    name = "not-on"
    node: str
    def passes(self, nodes, shape, rows):
        return nodes.where(self, lambda node: node.name != self.node, rows)

class LongNames(Weigher, frozen=True):
    name = "long-names"
    def scores(self, nodes, shape, rows):
        return nodes.of_nodes(self, lambda node: len(node.name), rows) * 1.0

class Haunted(Detector, frozen=True):
    name = "haunted"
    def detect(self, state, now):
        for name in sorted(state.accounts.of("a").residents):
            yield Candidate(state.workloads[name], "a is haunted")
"""


def test_steps_of_third_parties_register_through_entry_points(dunnage, tmp_path):
    (tmp_path / "mine.py").write_text(PLUGIN)
    (tmp_path / "mine-1.dist-info").mkdir()
    (tmp_path / "mine-1.dist-info/METADATA").write_text("Metadata-Version: 2.1\nName: mine\nVersion: 1\n")
    points = {"filters": "NotOn", "weighers": "LongNames", "detectors": "Haunted"}
    (tmp_path / "mine-1.dist-info/entry_points.txt").write_text(
        "".join(f"[dunnage.{group}]\nx = mine:{name}\n" for group, name in points.items())
    )
    pipeline = {
        "filters": [{"name": "not-on", "params": {"node": "ccc"}}],
        "weighers": [{"name": "long-names"}],
    }
    fleet = {
        "nodes": [{"name": name, "capacity": {"cpu": 4}} for name in ("a", "bb", "ccc")],
        "workloads": [
            {"name": "new", "requests": {}},
            {"name": "old", "requests": {}, "node": "a", "migratable": True},
        ],
        "policy": {"pipeline": "mine", "pipelines": {"mine": pipeline}, "detectors": [{"name": "haunted"}]},
    }
    (tmp_path / "f.json").write_text(json.dumps(fleet))
    plan = json.loads(dunnage("plan", "f.json", "-o", "json", PYTHONPATH=str(tmp_path)))
    assert plan["placements"][0]["node"] == "bb"
    assert plan["moves"] == [{"workload": "old", "from": "a", "to": "bb", "reason": "a is haunted"}]


@pytest.mark.parametrize(
    ("arguments", "unused"),
    [(["--help"], {"numpy", "nats", "redis", "faststream", "litestar"}), (["run", "--help"], {"aiohttp"})],
)
def test_help_imports_no_sdk_and_little_else(arguments, unused):
    python, *module = DUNNAGE
    done = subprocess.run([python, "-X", "importtime", *module, *arguments], capture_output=True, text=True)
    imported = {line.rpartition("|")[2].strip() for line in done.stderr.splitlines()}
    packages = {name.partition(".")[0] for name in imported if "." in name}
    assert (done.returncode, "typer" in packages, "Run workers against" in done.stdout) == (0, True, True)
    assert packages.isdisjoint({"kubernetes", "openstack", "keystoneauth1", "aio_pika", "oci", *unused})


@pytest.mark.parametrize(
    ("line", "offered"),
    [("dunnage des", "describe"), ("dunnage get wor", "workloads"), ("dunnage drain --dr", "--dry-run")],
)
def test_a_shell_is_offered_commands_kinds_and_flags(dunnage, line, offered):
    words = {"COMP_WORDS": line, "COMP_CWORD": str(line.count(" "))}
    assert dunnage(_DUNNAGE_COMPLETE="complete_bash", **words).split() == [offered]
