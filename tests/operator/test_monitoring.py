"""The alerts, the Grafana dashboard and the manual's metrics, against real workers and a real Prometheus."""

import asyncio
import json
import re
import subprocess
from contextlib import ExitStack

import httpx
import pytest
import yaml

from dunnage.cli.local.servers import HOST, Server, find_program, free_port
from dunnage.platforms.openstack.cortex.request import ROUTE
from dunnage.runtime.base.telemetry import PERMITS
from dunnage.runtime.metrics.health import MAX_BEHIND
from tests.support.containers import ROOT
from tests.support.fleets import node, quota, reservation, workload
from tests.support.live import eventually
from tests.support.metrics import Samples

RULES = ROOT / "infra" / "prometheus" / "alerts.yaml"
RULE_TESTS = RULES.with_name("alerts.test.yaml")
ALERTS = {rule["alert"]: rule for rule in yaml.safe_load(RULES.read_text())["groups"][0]["rules"]}
DASHBOARD = json.loads((ROOT / "infra" / "grafana" / "dunnage.json").read_text())
PANELS = [target["expr"] for panel in DASHBOARD["panels"] for target in panel.get("targets", ())]
MANUAL = (ROOT / "docs" / "telemetry.md").read_text()


def program(name):
    found = find_program(name)
    assert found, f"{name} was not found; `make e2e-operator` provides it"
    return str(found)


@pytest.mark.parametrize(
    "arguments", [("check", "rules", "--lint-fatal", RULES), ("test", "rules", RULE_TESTS)]
)
def test_promtool_passes(arguments):
    done = subprocess.run([program("promtool"), *arguments], capture_output=True, text=True)
    assert done.returncode == 0, done.stdout + done.stderr


def test_each_alert_is_tested_both_ways_and_has_a_line_in_the_manual():
    checks = [
        one for test in yaml.safe_load(RULE_TESTS.read_text())["tests"] for one in test["alert_rule_test"]
    ]
    tested = {(one["alertname"], "exp_alerts" in one) for one in checks}
    assert tested == {(name, fires) for name in ALERTS for fires in (True, False)}
    listed = re.findall(r"^\| `(Dunnage\w+)` \| (\w+) \|", MANUAL, re.MULTILINE)
    assert dict(listed) == {name: rule["labels"]["severity"] for name, rule in ALERTS.items()}


@pytest.mark.parametrize("alert", ["DunnageMirrorBehind", "DunnageRedisBehind"])
def test_alerts_and_status_agree_on_what_is_too_far_behind(alert):
    assert ALERTS[alert]["expr"].endswith(f"> {MAX_BEHIND}")


def labels_by_metric(samples):
    found = {}
    for one in samples:
        if one.name.startswith("dunnage_"):
            found.setdefault(re.sub("_(bucket|sum|count)$", "", one.name), set()).update(
                one.labels.keys() - {"le"}
            )
    return found


async def test_every_expression_runs_on_what_workers_export_and_the_manual_lists_just_that(live, tmp_path):
    busy = yaml.safe_load((ROOT / "services/dunnage/cli/demo.yaml").read_text())["fleets"]["default"]
    busy["simulated"]["arrivalsPerSecond"] = 20
    busy["policy"]["failover"] = [{"topologyKey": "@name"}]
    # The second fleet gives each a thread of its own, and a worker that observes leaves notes.
    fleets = {live.name: busy | {"nodeMetrics": {}, "modes": {"packleft": "act"}}, f"{live.name}-idle": {}}
    live.settings.write_text(json.dumps({"fleets": fleets}))
    (worker,) = await live.spawn_ready("all")
    await live.publish(quota("team", guaranteed={"cpu": 8}), reservation())
    await live.until(lambda state: state.nodes and not state.undecidable)
    await live.publish(node("dead", ready=False), workload("down", on="dead"))
    port, job = free_port(), {"job_name": "any", "static_configs": [{"targets": [f"{HOST}:{worker.port}"]}]}
    pace = {"scrape_interval": "2s", "evaluation_interval": "1s"}
    (tmp_path / "config.yml").write_text(
        json.dumps({"global": pace, "rule_files": [str(RULES)], "scrape_configs": [job]})
    )
    command = [
        program("prometheus"),
        f"--config.file={tmp_path / 'config.yml'}",
        f"--web.listen-address={HOST}:{port}",
        "--storage.tsdb.path=.",
    ]
    prometheus = Server(
        "prometheus", port, command=command, folder=tmp_path / "data", ready="ready to receive"
    )

    async def ask(path, **query):
        answer = await http.get(f"http://{HOST}:{port}/api/v1/{path}", params=query)
        assert answer.is_success, (query, answer.text)
        return answer.json()["data"]

    async def every_panel_shows_something():
        for expression in list(empty):
            filled = expression.replace("$fleet", live.name).replace("$__rate_interval", "1m")
            if (await ask("query", query=filled))["result"]:
                empty.remove(expression)
        await asyncio.sleep(0.5)
        return not empty

    empty = list(PANELS)
    async with httpx.AsyncClient(trust_env=False, timeout=30) as http:
        with ExitStack() as stack:
            stack.callback(prometheus.kill)
            await asyncio.to_thread(prometheus.start)
            await http.post(f"http://{HOST}:{worker.port}{ROUTE}", params={"fleet": live.name}, json={})
            try:
                await eventually(every_panel_shows_something, 60)
            except TimeoutError:
                pytest.fail(f"these have no data: {empty}")
            rules = (await ask("rules"))["groups"][0]["rules"]
            assert {rule["name"]: rule["health"] for rule in rules} == dict.fromkeys(ALERTS, "ok")
            metric, label = re.findall(r"\w+", DASHBOARD["templating"]["list"][1]["query"])[1:]
            assert set(await ask(f"label/{label}/values", **{"match[]": metric})) == fleets.keys()

    page = (await worker.get("/metrics"))[1]
    lint = subprocess.run(
        [program("promtool"), "check", "metrics"], input=page, capture_output=True, text=True
    )
    assert lint.returncode == 0, lint.stdout + lint.stderr
    exported = labels_by_metric(Samples.parsed(page))
    for expression in [*PANELS, *(rule["expr"] for rule in ALERTS.values())]:
        used = re.findall(r"(dunnage_\w+?)(?:_bucket|_sum|_count)?\b(?:\{(.*?)\})?", expression)
        assert used, expression
        for name, matchers in used:
            assert exported[name] >= set(re.findall(r'(\w+)(?:=~?|!=)"', matchers)), expression
        grouped = re.findall(r"\w+", " ".join(re.findall(r"\b(?:by|on) \((.*?)\)", expression)))
        assert set(grouped) <= {"le"}.union(*(exported[name] for name, _ in used)), expression
    # Only a fleet with NeonVM counts these.
    exported["dunnage_agent_requests_total"] = set(PERMITS._labelnames)
    rows = re.findall(r"^\| `(dunnage_\w+)` \|(.*?)\|", MANUAL, re.MULTILINE)
    assert {name: {"fleet", *re.findall(r"`(\w+)`", labels)} for name, labels in rows} == exported
