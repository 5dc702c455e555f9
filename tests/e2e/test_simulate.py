import json
import os
import subprocess
import sys
from html.parser import HTMLParser
from pathlib import Path

import pytest

from dunnage.cli.main import main

EXAMPLE = Path(__file__).parents[2] / "examples" / "simulate"
FLEET = "pools: [{name: p, max: 9, cost: 2, template: {capacity: {cpu: 4}}}]\npolicy: {pipeline: peak}\n"
TRACE = "name,cpu,start,end\nweb,3,,\njob,3,30m,1h\n"
USUAL = ("trace.csv", "--fleet-file", "fleet.yaml")


@pytest.fixture
def simulate(tmp_path, monkeypatch, capsys):
    """Runs the command among the usual files, and gives its exit status, output and errors."""
    monkeypatch.chdir(tmp_path)
    Path("fleet.yaml").write_text(FLEET)
    Path("trace.csv").write_text(TRACE)

    def run(*arguments):
        monkeypatch.setattr(sys, "argv", ["dunnage", "simulate", *arguments])
        with pytest.raises(SystemExit) as ended:
            main()
        return ended.value.code, *capsys.readouterr()

    return run


class Page(HTMLParser):
    def __init__(self, path):
        super().__init__()
        self.tags, self.attributes, self.texts = [], set(), []
        self.feed(Path(path).read_text(encoding="utf-8"))

    def handle_starttag(self, tag, attrs):
        self.tags.append(tag)
        self.attributes.update(name for name, _ in attrs)

    def handle_data(self, data):
        self.texts.append(data)


def test_example_gives_the_same_bytes_in_every_process():
    command = [
        sys.executable,
        "-m",
        "dunnage",
        "simulate",
        *USUAL,
        "--until",
        "6h",
        "--interval",
        "5m",
        "-o",
        "json",
    ]
    command += ["--policy", "thrifty.yaml", "--policy", "roomy.yaml"]
    first, second = (
        subprocess.check_output(command, cwd=EXAMPLE, env=os.environ | {"PYTHONHASHSEED": seed})
        for seed in "12"
    )
    assert first == second
    thrifty, roomy = json.loads(first)["policies"]
    assert thrifty["nodeHours"] < roomy["nodeHours"]
    assert thrifty["waiting"]["mean"] > roomy["waiting"]["mean"]


def test_fleet_files_policy_is_the_default(simulate):
    status, output, errors = simulate(*USUAL, "--boot-time", "3m", "-o", "json")
    (result,) = json.loads(output)["policies"]
    assert (status, errors, result["policy"]) == (0, "", "peak")
    assert (result["nodeHours"], result["boundNodeHours"], result["cost"]) == (1.5, 1.5, 3)
    assert result["waiting"] == {
        "count": 1,
        "mean": 180,
        "p95": 180,
        "max": 180,
        "neverRan": 0,
        "example": None,
    }


def test_table_has_a_column_for_each_policy(simulate):
    Path("spare.yaml").write_text("headroom: [{requests: {cpu: 4}}]")
    _, output, _ = simulate(*USUAL, "--policy", "pack", "--policy", "spare.yaml")
    rows = [line.split() for line in output.splitlines()]
    assert rows[2:4] == [["POLICY", "PACK", "SPARE"], ["node-hours", "1.5", "2.5"]]


def test_nodes_may_come_from_a_csv_file_and_what_never_ran_is_explained(simulate):
    Path("nodes.csv").write_text("name,cpu\nn1,4\n")
    status, output, _ = simulate("trace.csv", "--nodes", "nodes.csv")
    assert status == 0
    assert "Under pack, 1 never ran, such as job: 0 of 1 nodes fit: 1 short of cpu" in output


def test_report_needs_nothing_else_and_shows_hostile_names_as_text(simulate):
    hostile = "<img src=x onerror=alert(1)>"
    Path(f"{hostile}.yaml").write_text("{}")
    Path(f"{hostile}.csv").write_text(f"name,cpu,resource:{hostile},end\n{hostile},9,1,1h\n")
    Path("fleet.yaml").write_text(f'nodes: [{{name: n1, capacity: {{cpu: 4, "{hostile}": 1}}}}]')
    simulate(f"{hostile}.csv", *USUAL[1:], "--policy", f"{hostile}.yaml", "--html", "report.html")
    page = Page("report.html")
    assert {hostile, f"Use of {hostile}", f"Simulation of {hostile}.csv"} <= set(page.texts)
    assert page.tags.count("svg") == 5
    assert not {"img", "script", "link"} & set(page.tags)
    assert not {"src", "href", "onerror"} & page.attributes


@pytest.mark.parametrize(
    ("files", "arguments", "words"),
    [
        ({}, ["trace.csv"], "--fleet-file or --nodes"),
        ({}, ["absent.csv", *USUAL[1:]], "absent.csv"),
        ({"fleet.yaml": "policy: {}"}, USUAL, "no nodes and no pools"),
        ({"fleet.yaml": FLEET + "workloads: [{name: web, requests: {cpu: 1}}]"}, USUAL, "named 'web'"),
        ({"trace.csv": "name,cpu\nweb,1\n"}, USUAL, "give --until"),
        ({"trace.csv": "name,cpu,start\nweb,1,1700000000\n"}, USUAL, "over ten years"),
        ({"trace.csv": "name,cpu,start,end\nweb,1,9,5\n"}, USUAL, "trace.csv:2"),
        ({"bad.yaml": "pipeline: pak"}, [*USUAL, "--policy", "bad.yaml"], "bad.yaml:1: pipeline"),
        ({}, [*USUAL, "--policy", "pak"], "neither a file nor one of pack, spread, peak"),
        ({"pack.yaml": "{}"}, [*USUAL, "--policy", "pack", "--policy", "pack.yaml"], "two policies"),
        ({}, [*USUAL, "--interval", "0"], "--interval must be more than 0"),
        ({}, [*USUAL, "--interval", "1ms", "--until", "9d"], "raise --interval"),
        ({}, [*USUAL, "--boot-time", "soon"], "--boot-time: 'soon' is not a duration"),
        ({}, [*USUAL, "--html", "absent/report.html"], "a folder that exists"),
        ({}, [*USUAL, "--html", "trace.csv"], "would overwrite an input"),
    ],
)
def test_bad_input_exits_2_with_its_cause(simulate, files, arguments, words):
    for name, text in files.items():
        Path(name).write_text(text)
    status, output, errors = simulate(*arguments)
    assert (status, output) == (2, "")
    assert words in errors
