"""What rotates in a running worker's login, and what never does."""

import asyncio
import os
from datetime import UTC, datetime

import pytest

from dunnage.platforms.kubernetes.access import BadCredentials, credentials
from dunnage.platforms.kubernetes.access import plugin as running
from dunnage.platforms.kubernetes.access.credentials import Credentials
from dunnage.platforms.kubernetes.access.kubeconfig import Cluster, Source
from dunnage.platforms.kubernetes.access.proxies import proxy_for
from dunnage.platforms.kubernetes.base.settings import Access
from tests.support.kubernetes.kubeconfigs import answer, kubeconfig, plugin, script, write
from tests.support.live import eventually

CLUSTER = {"server": "https://127.0.0.1:1", "insecure-skip-tls-verify": True}


class Worker:
    """One worker's credentials, on a clock of its own. Nothing connects."""

    def __init__(self, folder):
        self.folder, self.now = folder, 1e9

    def start(self, user):
        self.credentials = Credentials(Access(kubeconfig=self.write(kubeconfig(CLUSTER, user))))

    def write(self, content):
        return write(self.folder / "config", content)

    def issue(self, token, seconds):
        expiry = datetime.fromtimestamp(self.now + seconds, UTC).isoformat()
        write(self.folder / "answer", answer(token=token, expirationTimestamp=expiry))

    def runs(self):
        return len((self.folder / "runs").read_text())

    async def token(self):
        return dict((await self.credentials.get()).headers)["Authorization"].removeprefix("Bearer ")

    async def comes_to_use(self, token):
        async def used():
            return await self.token() == token

        await eventually(used)

    async def token_after_refusal(self):
        self.credentials.refuse(await self.credentials.get())
        return await self.token()


@pytest.fixture
async def worker(tmp_path, monkeypatch):
    worker = Worker(tmp_path)
    monkeypatch.setattr(credentials, "time", lambda: worker.now)
    monkeypatch.setattr(credentials, "_PLUGIN_PAUSE_SECONDS", 0)
    script(tmp_path / "login", f"cd {tmp_path}; printf . >> runs; exec cat answer")
    yield worker
    await worker.credentials.close()


async def test_the_context_is_the_one_that_was_current_at_the_start(worker):
    worker.start({"token": "first"})
    main, other = kubeconfig(CLUSTER, {"token": "rotated"}), kubeconfig(CLUSTER, {"token": "theirs"}, "other")
    worker.write(other | {key: other[key] + main[key] for key in ("contexts", "clusters", "users")})
    assert await worker.token() == "rotated"


@pytest.mark.parametrize(
    "changed",
    [
        kubeconfig(CLUSTER | {"server": "https://127.0.0.1:2"}, {"token": "theirs", "as": "narrow"}),
        kubeconfig(CLUSTER, {"token": "theirs"}),
        kubeconfig(CLUSTER, {"token": "theirs", "as": "narrow"}, "other"),
        kubeconfig(CLUSTER, {"token": "theirs", "as": "narrow"}, "other")
        | {"contexts": [{"name": "main", "context": {"cluster": "other", "user": "other"}}]},
        "users: [",
    ],
    ids=["server", "impersonation", "context", "user", "garbled"],
)
async def test_a_context_that_changes_its_meaning_is_used_as_it_was(worker, changed):
    worker.start({"tokenFile": write(worker.folder / "token", "first"), "as": "narrow"})
    assert await worker.token() == "first"
    worker.write(changed)
    write(worker.folder / "token", "rotated")
    assert await worker.token_after_refusal() == "rotated"
    credential = await worker.credentials.get()
    assert (credential.server, dict(credential.headers)["Impersonate-User"]) == (CLUSTER["server"], "narrow")


def test_in_a_pod_the_home_kubeconfig_wins_as_for_kubectl_and_the_first_choice_stands(tmp_path, monkeypatch):
    monkeypatch.delenv("KUBECONFIG", raising=False)
    monkeypatch.setenv("HOME", str(tmp_path))
    monkeypatch.setenv("KUBERNETES_SERVICE_HOST", "127.0.0.1")
    monkeypatch.setenv("KUBERNETES_SERVICE_PORT", "2")
    early, late, unchosen = (Source(Access()) for _ in range(3))
    assert early.read().context == "in-cluster"
    config = kubeconfig(CLUSTER, {"token": "mine"})
    write(tmp_path / ".kube" / "config", config)
    assert (early.read().context, late.read().context) == ("in-cluster", "main")
    write(tmp_path / ".kube" / "config", config | {"current-context": ""})
    assert (unchosen.read().context, late.read().context) == ("in-cluster", "main")


async def test_a_token_file_is_read_again_after_a_minute(worker):
    worker.start({"tokenFile": write(worker.folder / "token", "first")})
    assert await worker.token() == "first"
    write(worker.folder / "token", "rotated")
    worker.now += 61
    await worker.comes_to_use("rotated")


async def test_a_plugin_runs_once_for_each_expiry_or_refusal(worker):
    worker.start(plugin("./login"))
    worker.issue("first", 3600)
    assert await asyncio.gather(*(worker.token() for _ in range(20))) == ["first"] * 20
    worker.issue("second", 7200)
    worker.now += 1800
    before = await worker.credentials.get()

    async def reread():
        return await worker.credentials.get() is not before

    await eventually(reread)
    assert (await worker.token(), worker.runs()) == ("first", 1)
    worker.now += 1801
    assert (await worker.token(), worker.runs()) == ("second", 2)
    worker.issue("third", 3600)
    worker.credentials.refuse(before)
    assert await worker.token() == "second"
    assert (await worker.token_after_refusal(), worker.runs()) == ("third", 3)


async def test_a_slow_plugin_holds_up_no_call_that_has_a_valid_credential(worker):
    worker.start(plugin("./login"))
    worker.issue("first", 3600)
    assert await worker.token() == "first"
    (pipe := worker.folder / "answer").unlink()
    os.mkfifo(pipe)
    worker.now += 3590
    assert await worker.token() == "first"
    await eventually(lambda: worker.runs() == 2)
    assert await worker.token() == "first"
    await asyncio.to_thread(worker.issue, "second", 3600)
    await worker.comes_to_use("second")


async def test_a_failing_or_hanging_plugin_gives_no_credential_until_it_recovers(worker, monkeypatch):
    worker.start(plugin("./login"))
    worker.issue("first", 3600)
    assert await worker.token() == "first"
    (pipe := worker.folder / "answer").unlink()
    worker.now += 3601
    with pytest.raises(BadCredentials, match="exit status 1"):
        await worker.token()
    os.mkfifo(pipe)
    with monkeypatch.context() as patch:
        patch.setattr(running, "_RUN_SECONDS", 0)
        with pytest.raises(BadCredentials, match="did not end"):
            await worker.token()
    pipe.unlink()
    worker.issue("second", 3600)
    assert await worker.token() == "second"


async def test_a_server_without_tls_is_sent_no_credentials(worker):
    file = kubeconfig({"server": "127.0.0.1:1"}, {"token": "secret", "as": "narrow"})
    worker.credentials = Credentials(Access(kubeconfig=worker.write(file)))
    credential = await worker.credentials.get()
    headers = dict(credential.headers)
    assert (credential.server, headers["Impersonate-User"]) == ("http://127.0.0.1:1", "narrow")
    assert "Authorization" not in headers


@pytest.mark.parametrize(
    ("host", "exempting", "others"),
    [
        ("192.0.2.7", "*|192.0.2.0/24|192.0.2.99/24|192.0.2.7|192.0.2.7:443", "192.0.3.0/24|.2.7|::/0|1/x"),
        (
            "[2001:db8::7]:6443",
            "2001:db8::/32|2001:DB8:0::7|[2001:db8::7]:6443",
            "[2001:db8::7]:443|0.0.0.0/0",
        ),
        (
            "api.a.test",
            "a.test|.a.test|*.a.test|x, API.a.test:443",
            "pi.a.test|.api.a.test|a.test:80|0.0.0.0/0|",
        ),
    ],
)
def test_no_proxy_follows_gos_rules(host, exempting, others):
    def proxy(no_proxy):
        return proxy_for(Cluster(f"https://{host}"), {"https_proxy": "proxy.test:3128", "NO_PROXY": no_proxy})

    assert {proxy(entry) for entry in exempting.split("|")} == {None}
    assert {proxy(entry) for entry in others.split("|")} == {"http://proxy.test:3128"}
