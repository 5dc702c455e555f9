"""The manual against the code: its links, its snippets, the examples, and the names of the public surface."""

import json
import re
import subprocess
import sys
import tomllib
from functools import cache
from urllib.parse import unquote, urlsplit

import pytest
import yaml
from msgspec import inspect
from typer.main import get_command

from dunnage import plugin
from dunnage.cli import main
from dunnage.cli.config import wiring
from dunnage.cli.config.openstack import CloudEntry
from dunnage.cli.config.settings import FleetEntry, Settings
from dunnage.engine.scoring.steps.catalog import FILTERS, WEIGHERS
from dunnage_schemas.facts import FACTS
from dunnage_schemas.fleetfile import FleetFile
from dunnage_schemas.inbound import INBOUND
from dunnage_schemas.model import Workload
from tests.operator.installing import ROOT
from tests.operator.markdown import PAGES, README, anchors, code, fences, first_column, links
from tests.support.live import EXAMPLES

DOCS = ROOT / "docs"
each_page = pytest.mark.parametrize("page", PAGES, ids=lambda page: str(page.relative_to(ROOT)))

# What a snippet may be, by its keys, and the whole file that it is part of.
WHOLES = {
    FleetFile: lambda part: part,
    Settings: lambda part: part,
    FleetEntry: lambda part: {"fleets": {"any": part}},
    CloudEntry: lambda part: {"fleets": {"any": {"openstack": part}}},
    Workload: lambda part: {"workloads": [{"name": "any", "requests": {}} | part]},
}


def words(*pages):
    """Each word that is written as code, whole and in its parts between dots."""
    whole = set(re.findall(r"[\w.-]+", " ".join(code(*pages))))
    return whole | {part for word in whole for part in word.split(".")}


@cache
def flags():
    """By command."""
    names = [name for _, listed in main._COMMANDS.values() for name in listed]
    commands = get_command(main._app(["--help", *names])).commands
    return {
        name: {flag for one in command.params for flag in one.opts if flag.startswith("-")}
        for name, command in commands.items()
    }


def keys_of(*kinds):
    found, seen, waiting = set(), set(), [inspect.type_info(kind) for kind in kinds]
    while waiting:
        kind = waiting.pop()
        if isinstance(kind, inspect.StructType) and kind.cls not in seen:
            seen.add(kind.cls)
            found |= {field.encode_name for field in kind.fields}
            waiting += [field.type for field in kind.fields]
        waiting += [
            getattr(kind, part) for part in ("type", "item_type", "value_type") if hasattr(kind, part)
        ]
        waiting += getattr(kind, "types", ())
    return found


@each_page
def test_links_lead_somewhere(page):
    def is_broken(link):
        target = page.parent / unquote(link.path) if link.path else page
        return not target.exists() or (link.fragment and link.fragment not in anchors(target))

    inner = (link for link in map(urlsplit, links(page)) if not link.scheme)
    assert [link.geturl() for link in inner if is_broken(link)] == []


def test_the_readme_leads_to_every_page():
    assert {str(page.relative_to(ROOT)) for page in PAGES[1:]} - set(links(README)) == set()


@each_page
def test_snippets_are_valid(page, cli, tmp_path):
    for text in fences(page, "json"):
        json.loads(text)
    for text in fences(page, "toml"):
        tomllib.loads(text)
    if page.name == "plugins.md":
        # They need the plug-in, and so are checked as parts of the example that test_install.py runs.
        example = "".join(path.read_text() for path in (EXAMPLES / "plugin").glob("*.*"))
        assert [text for text in fences(page, "python", "toml", "yaml") if text not in example] == []
        return
    for text in fences(page, "yaml"):
        part = yaml.safe_load(text)
        kinds = [kind for kind in WHOLES if part.keys() <= set(kind.__struct_encode_fields__)]
        assert kinds, f"mark another program's file with a word after ```yaml:\n{text}"
        whole = WHOLES[kinds[0]](part)
        # The files that it names are the reader's.
        for fleet in whole.get("fleets", {}).values():
            fleet.get("cortex", {}).pop("pipelines", None)
        (path := tmp_path / "snippet.yaml").write_text(
            text if whole == yaml.safe_load(text) else yaml.dump(whole)
        )
        assert cli("check", path).err == ""
    for text in fences(page, "csv"):
        (path := tmp_path / "snippet.csv").write_text(text)
        assert cli("plan", "--workloads" if ",start," in text else "--nodes", path).err == ""


def test_every_example_is_valid(cli, monkeypatch):
    monkeypatch.chdir(EXAMPLES)
    checked = ["fleet.yaml", "settings.yaml", "cortex/kvm.yaml", "cortex/vmware.yaml", "simulate/fleet.yaml"]
    checked += ["tenants.yaml", "rack.yaml", "practice.yaml"]
    assert cli("check", *checked).err == ""
    policies = ["simulate/thrifty.yaml", "simulate/roomy.yaml"]
    for policy in policies:
        assert cli("plan", "fleet.yaml", "--policy", policy).err == ""
    made = subprocess.run([sys.executable, "simulate/make_trace.py"], capture_output=True, check=True)
    assert made.stdout == (EXAMPLES / "simulate/trace.csv").read_bytes()
    assert cli("plan", "--workloads", "simulate/trace.csv").err == ""

    # Those in tests/e2e/test_commands.py, and the plug-in in test_install.py.
    run_elsewhere = ["place.py", "own_platform.py", "plugin/pyproject.toml", "plugin/dunnage_hardware.py"]
    in_guides = ["kubernetes.yaml", "inventory/hosts.csv", "inventory/vms.csv"]
    covered = {
        *in_guides,
        *checked,
        *policies,
        *run_elsewhere,
        "plugin/fleet.yaml",
        "simulate/make_trace.py",
        "simulate/trace.csv",
    }
    present = {str(path.relative_to(EXAMPLES)) for path in EXAMPLES.rglob("*.*")}
    assert {name for name in present if "__pycache__" not in name} == covered


def test_every_command_and_flag_is_in_the_manual():
    assert flags().keys() - words(DOCS / "commands.md") == set()
    assert set().union(*flags().values()) - words(*PAGES) == set()


@each_page
def test_every_command_line_of_the_manual_exists(page):
    lines = re.findall(r"(?:^|\$ |\| )dunnage ([a-z]+)([^|#\n]*)", "\n".join(code(page)), re.MULTILINE)
    for command, rest in lines:
        assert set(re.findall(r"(?<![\w=-])--?[a-z][\w-]*", rest)) <= flags()[command] | {"--help"}, command


def test_the_keys_of_settings_and_fleet_files_are_those_of_the_manual():
    keys = keys_of(Settings, FleetFile)
    assert keys - words(*PAGES) == set()
    listed = {key for page in PAGES for key in first_column(page, r"Key\b.*|Under (?!`\[).*")}
    assert {part for key in listed for part in re.findall(r"\w+", key)} - keys == set()


def test_every_environment_variable_is_in_the_manual():
    source = "".join(path.read_text() for path in (ROOT / "services").rglob("*.py"))
    assert set(re.findall(r"\b(?:DUNNAGE|OCI)_[A-Z_]*[A-Z]\b", source)) - words(*PAGES) == set()


def test_the_events_are_those_of_the_manual():
    page = DOCS / "events.md"
    assert set(first_column(page, "Type")) == set(INBOUND)
    assert set(first_column(page, "For .*")) == set(FACTS)


def test_every_worker_step_and_name_for_plugins_has_its_place():
    assert set(wiring.WORKERS) - anchors(DOCS / "workers.md") == set()
    assert {*FILTERS._kinds, *WEIGHERS._kinds} - words(DOCS / "placement.md") == set()
    assert set(plugin.__all__) - words(DOCS / "plugins.md") == set()
