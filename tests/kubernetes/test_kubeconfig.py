"""A kubeconfig makes Dunnage the same user of a real API server as it makes the real kubectl."""

import asyncio
import json
import os
import ssl
import subprocess
from base64 import b64encode
from contextlib import ExitStack

import httpx
import pytest
import uvloop

from dunnage.platforms.kubernetes.base.settings import Access
from dunnage.platforms.kubernetes.client.api import Api
from dunnage.runtime.base.tasks import Interrupted
from tests.support.certificates import Issued
from tests.support.kubernetes.kubeconfigs import answer, kubeconfig, plugin, script, write
from tests.support.kubernetes.plane import ControlPlane, program
from tests.support.kubernetes.relay import Proxy
from tests.support.live import eventually

REVIEWS = "/apis/authentication.k8s.io/v1/selfsubjectreviews"
REVIEW = {"apiVersion": "authentication.k8s.io/v1", "kind": "SelfSubjectReview"}
BETA = "client.authentication.k8s.io/v1beta1"
ROOT = Issued("root", authority=True)
INTERMEDIATE = Issued("intermediate", ROOT, authority=True)
SERVER = Issued("server", INTERMEDIATE, hosts=["127.0.0.1", "api.test"])
CAROL = Issued("carol", ROOT)
ANN = {"token": "secret-ann"}


def encoded(pem):
    return b64encode(pem.encode()).decode()


@pytest.fixture(scope="module")
def server(tmp_path_factory):
    """An API server whose certificate is an intermediate authority's, and which knows ann, bob and carol."""
    plane = ControlPlane(tmp_path_factory.mktemp("logins"))
    with (plane.folder / "tokens.csv").open("a") as tokens:
        tokens.write("secret-ann,ann,1,system:masters\nsecret-bob,bob,2\n")
    plane.api._command += [
        "--tls-cert-file=" + write(plane.folder / "chain", SERVER.certificate + INTERMEDIATE.certificate),
        "--tls-private-key-file=" + write(plane.folder / "key", SERVER.key),
        "--client-ca-file=" + write(plane.folder / "root", ROOT.certificate),
    ]
    with ExitStack() as stack:
        for process in (plane.etcd, plane.api):
            stack.callback(process.kill)
            process.start()
        yield plane


class Both:
    """Asks the server who it takes Dunnage and kubectl for."""

    def __init__(self, server, folder, monkeypatch):
        self.folder, self._monkeypatch = folder, monkeypatch
        self.cluster = {"server": server.url, "certificate-authority-data": encoded(ROOT.certificate)}

    async def login(self, user=ANN, **cluster):
        changes = {key.replace("_", "-"): value for key, value in cluster.items()}
        return await self.files(write(self.folder / "config", kubeconfig(self.cluster | changes, user)))

    async def files(self, *paths):
        """The user on whom they agree, or Dunnage's error if both fail."""
        self._monkeypatch.setenv("KUBECONFIG", os.pathsep.join(paths))
        command = [program("kubectl"), "create", f"--raw={REVIEWS}", "--filename=-"]
        options = {"input": json.dumps(REVIEW), "capture_output": True, "text": True, "timeout": 60}
        theirs = await asyncio.to_thread(subprocess.run, command, **options)
        try:
            # Workers run on uvloop, which makes TLS and starts processes in its own way.
            ours = await asyncio.to_thread(uvloop.run, _review())
        except Interrupted as error:
            ours = str(error)
            assert theirs.returncode, ours
            assert "secret" not in ours
            return ours
        assert theirs.returncode == 0, theirs.stderr
        assert ours == json.loads(theirs.stdout)["status"]["userInfo"]
        return ours


async def _review():
    api = Api(Access())
    try:
        return json.loads(await api.call("POST", REVIEWS, REVIEW))["status"]["userInfo"]
    finally:
        await api.close()


@pytest.fixture
async def both(server, tmp_path, monkeypatch):
    async def ready():
        return (await http.get(f"{server.url}/readyz")).is_success

    trusted, admin = (
        ssl.create_default_context(cadata=ROOT.certificate),
        {"Authorization": "Bearer secret-ann"},
    )
    async with httpx.AsyncClient(verify=trusted, headers=admin, trust_env=False, timeout=30) as http:
        await eventually(ready)
    for name in ("HTTPS_PROXY", "NO_PROXY", "https_proxy", "no_proxy"):
        monkeypatch.delenv(name, raising=False)
    monkeypatch.setenv("HOME", str(tmp_path))
    return Both(server, tmp_path, monkeypatch)


async def test_the_first_file_wins_and_paths_start_at_the_file_that_holds_them(both, tmp_path):
    cluster = {"server": both.cluster["server"], "certificate-authority": "pki/ca"}
    write(tmp_path / "a/pki/ca", ROOT.certificate)
    write(tmp_path / "b/token", "secret-bob\n")
    first = kubeconfig(cluster, ANN, "first") | {"users": None}
    second = kubeconfig(cluster, {"tokenFile": "token"}, "first") | {"current-context": "third"}
    third = kubeconfig(both.cluster, ANN, "third")
    third["users"].append({"name": "first", "user": ANN})
    a, b, c = (
        write(tmp_path / name / "config", file)
        for name, file in zip("abc", (first, second, third), strict=True)
    )
    assert (await both.files(str(tmp_path / "absent"), "", a, b, c))["username"] == "bob"
    assert (await both.files(c, b, a))["username"] == "ann"
    third["users"].append({"name": "first", "user": ANN})
    assert "the user 'first' twice" in await both.files(write(tmp_path / "c/config", third))


async def test_files_as_editors_save_them(both, tmp_path):
    file = kubeconfig(both.cluster, ANN)
    as_yaml = "".join(f"{key}: {json.dumps(value)}\r\n" for key, value in file.items())
    for text, encoding in [
        (json.dumps(file, indent="\t"), "utf-8"),
        (as_yaml + "unknown: 2030-13-45\r\n---\r\ncurrent-context: other", "utf-8-sig"),
        (as_yaml, "utf-16"),
    ]:
        (tmp_path / "config").write_bytes(text.encode(encoding))
        assert (await both.files(str(tmp_path / "config")))["username"] == "ann"


async def test_impersonation(both):
    extra = {"example.com/scopes": ["read", "plan"], "reason": ["50% off"]}
    user = await both.login(
        ANN | {"as": "zoë", "as-uid": "7", "as-groups": ["x", "y"], "as-user-extra": extra}
    )
    assert user == {
        "username": "zoë",
        "uid": "7",
        "groups": ["x", "y", "system:authenticated"],
        "extra": extra,
    }
    assert "cannot impersonate" in await both.login({"token": "secret-bob", "as": "ann"})
    assert "without `as`" in await both.login(ANN | {"as-groups": ["x"]})


async def test_which_credential_wins(both, tmp_path):
    write(tmp_path / "bob", "secret-bob\n")
    write(tmp_path / "carol.crt", CAROL.certificate)
    certificate = {"client-certificate": "carol.crt", "client-key-data": encoded(CAROL.key)}
    for user, name in [
        (ANN | {"tokenFile": "bob"}, "bob"),
        (ANN | {"tokenFile": "absent"}, "ann"),
        (ANN | plugin("false"), "ann"),
        (certificate | plugin("false"), "carol"),
    ]:
        assert (await both.login(user))["username"] == name
    for user, cause in [
        ({"tokenFile": "secret-pasted"}, "cannot read the tokenFile"),
        ({"token": "secret-wrong"}, "Unauthorized"),
        (ANN | {"username": "ann", "password": "secret"}, "both a token and a username"),
        ({"username": "ann", "password": "secret"}, "system:anonymous"),
        ({"client-certificate": "carol.crt"}, "client-key"),
        (certificate | {"client-key-data": encoded(ROOT.key)}, "not a matching pair"),
        ({"auth-provider": {"name": "gcp", "config": {"access-token": "secret"}}}, "auth-provider"),
        ({}, "has no credentials"),
    ]:
        assert cause in await both.login(user)


async def test_a_plugin_is_told_what_kubectl_tells_it(both, tmp_path):
    body = f'echo "$KUBERNETES_EXEC_INFO" | tr -d "\\n" >> "$2"; echo >> "$2"; echo \'{answer(token="%s")}\''
    script(tmp_path / "bin/login", body % "'$PREFIX$1'")
    fields = {"args": ["bob", str(tmp_path / "told")], "env": [{"name": "PREFIX", "value": "secret-"}]}
    extensions = [{"name": "client.authentication.k8s.io/exec", "extension": {"audience": "a", "none": None}}]
    for provided, cluster in [
        (False, {}),
        (True, {}),
        (True, {"tls_server_name": "api.test", "extensions": extensions}),
    ]:
        write(tmp_path / "told", "")
        user = await both.login(plugin("bin/login", provideClusterInfo=provided, **fields), **cluster)
        theirs, ours = map(json.loads, (tmp_path / "told").read_text().splitlines())
        assert (user["username"], ours, "cluster" in ours["spec"]) == ("bob", theirs, provided)


async def test_what_a_plugin_may_answer(both, tmp_path):
    def printing(text, **fields):
        return plugin("cat", args=[write(tmp_path / "answer", text)], **fields)

    pair = {"clientCertificateData": CAROL.certificate, "clientKeyData": CAROL.key}
    assert (await both.login(printing(answer(**pair))))["username"] == "carol"
    old = printing(answer(BETA, **ANN), apiVersion=BETA, interactiveMode=None)
    assert (await both.login(old))["username"] == "ann"
    for text, fields, cause in [
        ("secret-ann", {}, "did not print an ExecCredential"),
        (answer(BETA, **ANN), {}, "did not print an ExecCredential of"),
        (answer(), {}, "neither a token nor a certificate"),
        (answer(clientKeyData="secret"), {}, "only one of a certificate and its key"),
        (answer(**ANN), {"interactiveMode": "Always"}, "no terminal"),
        (answer(**ANN), {"interactiveMode": None}, "interactiveMode is not"),
        (answer(**ANN), {"apiVersion": "client.authentication.k8s.io/v1alpha1"}, "apiVersion is neither"),
    ]:
        assert cause in await both.login(printing(text, **fields))
    assert "exit status 1" in await both.login(plugin("false", args=["secret"]))
    assert "Ask Ann for it" in await both.login(plugin("no-such-plugin", installHint="Ask Ann\nfor it"))


async def test_which_servers_are_trusted(both, server):
    no_authority = {"certificate_authority_data": None}
    by_name = {"server": f"https://localhost:{server.api.port}/"}
    for cluster in [
        {"certificate_authority_data": encoded("# Café's\n" + INTERMEDIATE.certificate)},
        by_name | {"tls_server_name": "api.test"},
        by_name | no_authority | {"insecure_skip_tls_verify": True},
    ]:
        assert (await both.login(**cluster))["username"] == "ann"
    for cluster, cause in [
        (by_name, "certificate is not valid for 'localhost'"),
        ({"tls_server_name": "other.test"}, "certificate is not valid for 'other.test'"),
        (
            {"certificate_authority_data": encoded(Issued("other", authority=True).certificate)},
            "verify failed",
        ),
        (no_authority, "verify failed"),
        ({"certificate_authority_data": encoded("secret")}, "holds no certificate"),
        ({"insecure_skip_tls_verify": True}, "both a certificate-authority and insecure"),
    ]:
        assert cause in await both.login(**cluster)


async def test_proxies(both, server, tmp_path, monkeypatch):
    async def asked(proxy, **cluster):
        proxy.asked.clear()
        assert (await both.login(tls_server_name="api.test", **cluster))["username"] == "ann"
        return proxy.asked

    front = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
    front.load_cert_chain(server.folder / "chain", server.folder / "key")
    by_name = f"https://localhost:{server.api.port}"
    async with Proxy(server.api.port).opened() as plain, Proxy(server.api.port).opened(front) as secure:
        for scheme, proxy in [("http", plain), ("socks5", plain), ("https", secure)]:
            url = f"{scheme}://me:secret%40@127.0.0.1:{proxy.port}"
            assert await asked(proxy, server=by_name, proxy_url=url) == [("localhost", "me:secret@")] * 2
            proxy.cut()
            assert f"through {scheme}://127.0.0.1:{proxy.port}" in await both.login(proxy_url=url)
            proxy.mend()
        assert "proxy-url is not" in await both.login(proxy_url=f"socks4://me:secret@127.0.0.1:{plain.port}")

        # Go never takes a proxy from the environment for loopback. This address leads there without being it.
        unspecified = f"https://0.0.0.0:{server.api.port}"
        for proxy, exempt, proxied in [
            (f"127.0.0.1:{plain.port}", "10.0.0.0/8,0.0.0.0:1", 2),
            (f"socks5://127.0.0.1:{plain.port}", "", 2),
            (f"127.0.0.1:{plain.port}", "example.test, 0.0.0.0/8", 0),
        ]:
            monkeypatch.setenv("HTTPS_PROXY", proxy)
            monkeypatch.setenv("no_proxy", exempt)
            assert await asked(plain, server=unspecified) == [("0.0.0.0", None)] * proxied
            assert await asked(plain) == []
