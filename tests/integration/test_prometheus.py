"""The metrics feed, against a real Prometheus. A stand-in gives only the answers that a proxy would."""

import asyncio
import json
import os
import socket
import ssl
import subprocess
import sys
import threading
import time
from base64 import b64encode
from contextlib import aclosing, contextmanager
from datetime import timedelta
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from types import SimpleNamespace

import nats
import pytest
from structlog.testing import capture_logs

from dunnage.cli.config.settings import read_settings
from dunnage.cli.local.servers import HOST, Server, find_program, free_port, local_servers
from dunnage.files.errors import BadFile
from dunnage.platforms.prometheus import client
from dunnage.platforms.prometheus.settings import PrometheusSettings
from dunnage.platforms.prometheus.watcher import QueryWatcher
from dunnage.runtime.base.tasks import now
from dunnage_schemas.codec import convert

DUNNAGE = [sys.executable, "-m", "dunnage"]
SECRET = "hunter2"
SERIES = """
steal{vm="a",cpu="0",host="n1",tenant="p"} 5
steal{vm="a",cpu="1",host="n1",tenant="p"} 35
steal{vm="a",cpu="2",host="n1",tenant="p"} NaN
steal{vm="b",cpu="0",host="n1",tenant="q"} 2
odd{vm="fine"} 1
odd{vm="nan"} NaN
odd{vm="up"} +Inf
odd{vm="down"} -Inf
odd{vm="huge"} 1e19
odd{vm="LONG"} 1
odd{host="n1"} 1
text{vm="a&b=c+%20 {ü} $x"} 7
""".replace("LONG", "x" * 513)


def eventually(condition, seconds=30):
    deadline = time.monotonic() + seconds
    while not (result := condition()):
        assert time.monotonic() < deadline, "the condition never held"
        time.sleep(0.05)
    return result


@contextmanager
def web_server(answer, tls=None):
    """Serves `answer(request) -> (status, headers, body)` on loopback, and keeps the requests."""
    requests = []

    class Handler(BaseHTTPRequestHandler):
        def do_GET(self):
            self.rfile.read(int(self.headers.get("Content-Length", 0)))
            requests.append(self)
            status, headers, body = answer(self)
            self.send_response(status)
            for name, value in headers.items():
                self.send_header(name, value)
            self.end_headers()
            self.wfile.write(body.encode())

        do_POST = do_GET

        def log_message(self, *_):
            pass

    with ThreadingHTTPServer((HOST, 0), Handler) as server:
        if tls:
            server.socket = tls.wrap_socket(server.socket, server_side=True)
        threading.Thread(target=server.serve_forever, args=(0.02,), daemon=True).start()
        try:
            url = f"{'https' if tls else 'http'}://{HOST}:{server.server_port}"
            yield SimpleNamespace(url=url, port=server.server_port, requests=requests)
        finally:
            server.shutdown()


def vector(clock_ahead=0, **more):
    series = {"metric": {"vm": "a"}, "value": [time.time() + clock_ahead, "50"]}
    data = {"resultType": "vector", "result": [series]}
    return 200, {}, json.dumps({"status": "success", "data": data, **more})


def watcher(url, query="steal", settings=None, **fields):
    queries = [{"query": query, "workloadLabel": "vm", **fields}]
    built = convert({"url": url, "queries": queries, **(settings or {})}, PrometheusSettings)
    return QueryWatcher(built, built.queries[0])


def values(metrics):
    return {one.workload: one.value for one in metrics}


@pytest.fixture
def logs():
    with capture_logs() as entries:
        yield entries


@pytest.fixture(scope="module")
def prometheus(tmp_path_factory):
    program = find_program("prometheus")
    assert program, "prometheus was not found; `make test` provides it"
    folder, port = tmp_path_factory.mktemp("prometheus"), free_port()
    # A sample with a time of its own stays in Prometheus' answers for five minutes.
    state = SimpleNamespace(url=f"http://{HOST}:{port}", old=int(time.time()) - 200, live={})

    def page(_):
        lines = [f'old{{vm="stale"}} 90 {state.old * 1000}']
        lines += [f'live{{vm="{name}"}} {value}' for name, value in state.live.items()]
        return 200, {"Content-Type": "text/plain; version=0.0.4"}, SERIES + "\n".join(lines) + "\n"

    with web_server(page) as exporter:
        job = {"job_name": "test", "static_configs": [{"targets": [f"{HOST}:{exporter.port}"]}]}
        config = {"global": {"scrape_interval": "500ms"}, "scrape_configs": [job]}
        (folder / "config.yml").write_text(json.dumps(config))
        command = [
            str(program),
            f"--config.file={folder / 'config.yml'}",
            f"--web.listen-address={HOST}:{port}",
            "--storage.tsdb.path=.",
        ]
        state.server = Server(
            "prometheus", port, command=command, folder=folder / "data", ready="ready to receive web requests"
        )
        try:
            state.server.start()
            # A second scrape begins only once the first is stored.
            eventually(lambda: len(exporter.requests) >= 2)
            yield state
        finally:
            state.server.stop()


async def test_worst_series_speaks_for_a_workload(prometheus):
    metrics = await watcher(prometheus.url).poll()
    assert values(metrics) == {"a": 35, "b": 2}
    assert all(one.name == "cpu_steal_pct" and now() - one.at < timedelta(seconds=10) for one in metrics)


async def test_labels_can_name_a_node_and_a_project(prometheus):
    labels = {"workloadLabel": None, "nodeLabel": "host", "projectLabel": "tenant"}
    metrics = await watcher(prometheus.url, metric="noise", **labels).poll()
    found = {(one.name, one.node, one.project, one.value) for one in metrics}
    assert found == {("noise", "n1", "p", 35), ("noise", "n1", "q", 2)}


async def test_unusable_series_are_left_out_and_logged_once(prometheus, logs):
    feed = watcher(prometheus.url, "odd")
    for _ in range(3):
        assert values(await feed.poll()) == {"fine": 1}
    [entry] = logs
    for reason in ("3 series left out: the value is NaN", "no label 'vm'", "$.value", "$.workload"):
        assert reason in entry["cause"]


async def test_query_text_reaches_prometheus_as_written(prometheus):
    feed = watcher(prometheus.url, 'text{vm="a&b=c+%20 {ü} $x"} # a comment')
    assert values(await feed.poll()) == {"a&b=c+%20 {ü} $x": 7}


@pytest.mark.parametrize(
    ("query", "cause"),
    [
        ("42", "the result is a scalar"),
        ('"text"', "the result is a string"),
        ("steal[1m]", "the result is a matrix"),
        ("steal{", 'HTTP 400 bad_data: invalid parameter "query": 1:7: parse error'),
        ("steal + on(host) steal", "HTTP 422 execution: found duplicate series"),
        ("missing", "no series match"),
        ("old * 1", "give the query sampledAt or lookback"),
        ("max_over_time(old[1h])", "give the query sampledAt or lookback"),
    ],
)
async def test_query_that_gives_nothing_says_why_once(prometheus, logs, query, cause):
    feed = watcher(prometheus.url, query)
    assert await feed.poll() == await feed.poll() == []
    [entry] = logs
    assert cause in entry["cause"]


@pytest.mark.parametrize(
    ("query", "fields"),
    [
        ("old", {}),
        ("(old offset 1m)", {}),
        ("max by (vm) (old) * 1", {"sampledAt": "timestamp(old)"}),
    ],
)
async def test_old_sample_keeps_its_own_time(prometheus, query, fields):
    [metric] = await watcher(prometheus.url, query, **fields).poll()
    assert metric.at.timestamp() == prometheus.old


async def test_lookback_dates_a_value_as_old_as_it_can_be(prometheus):
    [metric] = await watcher(prometheus.url, "max_over_time(old[10m])", lookback="10m").poll()
    assert timedelta(seconds=599) < now() - metric.at < timedelta(seconds=610)


@pytest.mark.parametrize(
    "times", ["missing", "timestamp(old * 1)", "timestamp(old) * 1000", "old * NaN", "("]
)
async def test_value_that_sampled_at_cannot_date_is_left_out(prometheus, logs, times):
    assert await watcher(prometheus.url, "old * 1", sampledAt=times).poll() == []
    assert [entry["log_level"] for entry in logs] == ["warning"]


async def test_outage_is_logged_when_it_begins_and_when_it_ends(prometheus, logs):
    feed = watcher(prometheus.url, "old", {"interval": "20ms"})
    prometheus.server.stop()
    try:
        assert await feed.poll() == await feed.poll() == []
    finally:
        prometheus.server.start()
    async with aclosing(feed.watch()) as batches:
        assert values(await anext(batches)) == values(await anext(batches)) == {"stale": 90}
    assert [entry["event"] for entry in logs] == ["a Prometheus query failed", "a Prometheus query works"]


def test_only_fresh_high_steal_leads_to_a_move(prometheus, tmp_path):
    prometheus.live = {"calm": 3, "victim": 4}
    queries = [{"query": text, "workloadLabel": "vm"} for text in ("broken{", "live", "old")]
    entry = {
        "modes": {"descheduler": "act"},
        # Shorter than Prometheus' five minutes, so that `old` is both answered and stale.
        "policy": {"steal": {"maxAge": "2m"}},
        "prometheus": {"url": prometheus.url, "interval": "300ms", "queries": queries},
    }
    plain = {**entry, "policy": {"steal": {}}, "prometheus": {**entry["prometheus"], "queries": queries[:2]}}
    fleet = {
        "nodes": [{"name": f"n{number}", "capacity": {"cpu": 8}} for number in (1, 2)],
        "workloads": [
            {"name": name, "requests": {"cpu": 1}, "node": "n1", "migratable": True}
            for name in ("calm", "stale", "victim")
        ],
    }
    fleets = {"plain": plain, "strict": entry}
    (tmp_path / "settings.json").write_text(json.dumps({"fleets": fleets}))
    (tmp_path / "fleet.json").write_text(json.dumps(fleet))

    with local_servers(tmp_path / "data", syncing=False) as servers:
        env = os.environ | {
            "DUNNAGE_NATS_URL": servers.nats.url,
            "DUNNAGE_REDIS_URL": servers.redis.url,
            "DUNNAGE_HTTP": f"{HOST}:{free_port()}",
        }
        output = tmp_path / "output"
        with output.open("w") as sink:
            command = [*DUNNAGE, "run", "all", "-c", "settings.json"]
            process = subprocess.Popen(command, cwd=tmp_path, env=env, stderr=sink)
        try:
            eventually(lambda: '"ready"' in output.read_text() or process.poll() is not None)
            assert process.poll() is None, output.read_text()
            asyncio.run(_raise_steal(prometheus, servers.nats.url, fleets, tmp_path, env))
        finally:
            process.terminate()
            process.wait(30)
    assert output.read_text().count("a Prometheus query failed") == len(fleets)


async def _raise_steal(prometheus, nats_url, fleets, folder, env):
    async def until(log, wanted):
        """The data of the next fact that is wanted. No other move may come before it."""
        async with asyncio.timeout(30):
            while True:
                fact = json.loads((await log.next_msg(timeout=None)).data)
                if wanted(fact["type"], json.dumps(fact["data"])):
                    return fact["data"]
                assert fact["type"] != "move.planned", fact

    async with await nats.connect(nats_url) as bus:
        logs = {}
        for name in fleets:
            command = [*DUNNAGE, "apply", "fleet.json", "--fleet", name]
            subprocess.run(command, cwd=folder, env=env, check=True, timeout=60)
            logs[name] = await bus.jetstream().subscribe(f"dunnage.log.{name}.>", ordered_consumer=True)
        await until(logs["strict"], lambda kind, data: kind == "metric.recorded" and "stale" in data)
        # A value that is first scraped after `apply` shows that low steal was seen with the workloads there.
        prometheus.live = {"calm": 3, "victim": 19.25}
        for log in logs.values():
            await until(log, lambda kind, data: kind == "metric.recorded" and '"value": 19.25' in data)
        prometheus.live = {"calm": 3, "victim": 60}
        for log in logs.values():
            move = await until(log, lambda kind, _: kind == "move.planned")
            assert (move["workload"], move["from"], move["to"]) == ("victim", "n1", "n2")
            assert "CPU steal of victim is 60%" in move["reason"]


async def test_token_is_read_again_for_each_poll(tmp_path, logs):
    token = tmp_path / "token"
    with web_server(lambda _: vector()) as server:
        feed = watcher(server.url, settings={"tokenFile": str(token)}, lookback="1m")
        assert await feed.poll() == []
        for text in ("first\n", f"{SECRET}\nand more", "second"):
            token.write_text(text)
            await feed.poll()
    assert [one.headers["Authorization"] for one in server.requests] == ["Bearer first", "Bearer second"]
    assert "cannot read tokenFile" in logs[0]["cause"]
    assert SECRET not in str(logs)


async def test_token_follows_no_redirect_and_no_proxy(tmp_path, logs, monkeypatch):
    (tmp_path / "token").write_text(SECRET)
    with (
        web_server(lambda _: vector()) as other,
        web_server(lambda _: (307, {"Location": other.url}, "")) as server,
    ):
        monkeypatch.setenv("http_proxy", other.url)
        monkeypatch.setenv("no_proxy", "")
        assert await watcher(server.url, settings={"tokenFile": str(tmp_path / "token")}).poll() == []
    assert other.requests == []
    assert "redirects are not followed" in logs[0]["cause"]


async def test_secrets_in_the_url_are_sent_and_never_logged(logs):
    with web_server(lambda request: (403, {}, f"<p>{request.path} is forbidden</p>")) as server:
        feed = watcher(f"http://me:{SECRET}%2F@{HOST}:{server.port}/{SECRET}/?key={SECRET}")
        assert await feed.poll() == []
    [request] = server.requests
    assert request.path == f"/{SECRET}/api/v1/query?key={SECRET}"
    assert request.headers["Authorization"] == "Basic " + b64encode(f"me:{SECRET}/".encode()).decode()
    assert "HTTP 403" in logs[0]["cause"]
    assert SECRET not in str(logs)


async def test_private_certificate_is_trusted_only_with_its_ca_file(tmp_path, logs):
    config, key, certificate = (tmp_path / name for name in ("openssl.cnf", "key.pem", "certificate.pem"))
    config.write_text(
        "[req]\nprompt=no\ndistinguished_name=name\nx509_extensions=more\n"
        f"[name]\nCN=test\n[more]\nsubjectAltName=IP:{HOST}\n"
    )
    command = ["openssl", "req", "-x509", "-newkey", "rsa:2048", "-nodes", "-config", config]
    subprocess.run([*command, "-keyout", key, "-out", certificate], check=True, capture_output=True)
    tls = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
    tls.load_cert_chain(certificate, key)
    with web_server(lambda _: vector(), tls) as server:
        assert await watcher(server.url, lookback="1m").poll() == []
        assert await watcher(server.url, settings={"caFile": str(config)}, lookback="1m").poll() == []
        assert await watcher(server.url, settings={"caFile": str(certificate)}, lookback="1m").poll()
    assert "CERTIFICATE_VERIFY_FAILED" in logs[0]["cause"]
    assert "cannot read caFile" in logs[1]["cause"]


async def test_silent_server_is_given_up_on(logs):
    with socket.create_server((HOST, 0)) as silent:
        url = f"http://{HOST}:{silent.getsockname()[1]}"
        assert await watcher(url, settings={"timeout": "100ms"}).poll() == []
    assert logs[0]["cause"] == "no answer within 100ms"


async def test_oversized_answer_is_refused(logs, monkeypatch):
    monkeypatch.setattr(client, "MAX_ANSWER", 10)
    with web_server(lambda _: vector()) as server:
        assert await watcher(server.url).poll() == []
    assert "the answer is over" in logs[0]["cause"]


async def test_clock_that_is_ahead_makes_nothing_fresher(logs):
    with web_server(lambda _: vector(clock_ahead=3600, warnings=["partial"])) as server:
        [metric] = await watcher(server.url, lookback="1m").poll()
    assert timedelta(seconds=59) < now() - metric.at < timedelta(seconds=70)
    assert logs[0]["cause"] == "Prometheus warns: partial"


@pytest.mark.parametrize(
    ("changes", "cause"),
    [
        ({"url": f"me:{SECRET}@{HOST}"}, "url is not an address"),
        ({"url": f"http://me:12/{SECRET}@{HOST}"}, "url is not an address"),
        ({"url": f"http://me:{SECRET}@{HOST}", "tokenFile": "token"}, "not both"),
        ({"caFile": "ca.pem"}, "needs an https url"),
        ({"interval": 0}, "more than 0"),
        ({"queries": []}, "must not be empty"),
        ({"queries": [{"query": "up"}]}, "give workloadLabel"),
        ({"queries": [{"query": "up", "nodeLabel": "n", "lookback": 1, "sampledAt": "t"}]}, "not both"),
    ],
)
def test_bad_settings_are_refused_without_quoting_the_url(tmp_path, changes, cause):
    settings = {"url": f"http://{HOST}", "queries": [{"query": "up", "nodeLabel": "n"}], **changes}
    path = tmp_path / "settings.json"
    path.write_text(json.dumps({"fleets": {"prod": {"prometheus": settings}}}))
    with pytest.raises(BadFile, match=cause) as refusal:
        read_settings(path)
    assert SECRET not in str(refusal.value)


def test_httpx_is_not_loaded_until_a_fleet_polls():
    code = "import sys, dunnage.cli.config.wiring; sys.exit('httpx' in sys.modules)"
    subprocess.run([sys.executable, "-c", code], check=True, timeout=60)
