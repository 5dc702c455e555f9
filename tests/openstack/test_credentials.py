import asyncio
import json
import os
import ssl
from uuid import uuid4

import pytest

from dunnage.cli.local.servers import free_port
from dunnage.platforms.openstack.base.settings import Broker, OpenStackSettings
from dunnage.platforms.openstack.verify import verify
from tests.support.certificates import self_signed
from tests.support.kubernetes.relay import Relay


@pytest.fixture(autouse=True)
def no_cloud_of_the_users(monkeypatch, tmp_path):
    for name in [name for name in os.environ if name.startswith("OS_")]:
        monkeypatch.delenv(name)
    (tmp_path / "none.yaml").write_text("clouds: {}")
    monkeypatch.setenv("OS_CLIENT_CONFIG_FILE", str(tmp_path / "none.yaml"))


@pytest.fixture
def failures(clouds_file):
    async def of(entry, **settings):
        """What `verify` finds wrong with an entry of clouds.yaml."""
        clouds_file.write_text(json.dumps({"clouds": {"test": entry}}))
        findings = await verify(OpenStackSettings(cloud="test", clouds_file=str(clouds_file), **settings))
        return [text for passed, text in findings if not passed]

    return of


async def application_credential(cloud):
    user = await cloud.new_user()
    token, _ = await cloud.login(user=user["name"])
    path = f"/users/{user['id']}/application_credentials"
    made = await cloud.identity("POST", path, {"application_credential": {"name": uuid4().hex}}, token)
    made = made["application_credential"]
    auth = {"application_credential_id": made["id"], "application_credential_secret": made["secret"]}
    return auth | {"auth_url": cloud.auth["auth_url"]}


def mount(folder, values):
    """Replace a Secret's files as the kubelet does: all at once, behind a link."""
    (version := folder / f"..{uuid4().hex}").mkdir(parents=True)
    for key, value in values.items():
        (version / key).write_text(value + "\n")
    (folder / "..next").symlink_to(version.name)
    (folder / "..next").replace(folder / "..data")
    for link in folder.glob("[!.]*"):
        if link.name not in values:
            link.unlink()
    for key in values:
        if not (folder / key).is_symlink():
            (folder / key).symlink_to(f"..data/{key}")


async def test_each_way_to_log_in_passes_every_check_and_writes_nothing(
    cloud, failures, clouds_file, monkeypatch, tmp_path
):
    broker = Broker(url=f"amqp://guest:guest@127.0.0.1:{cloud.ports['rabbitmq']}/")
    await cloud.boot()
    assert await failures({"auth": cloud.auth}, notifications=(broker,), interface="internal") == []
    auth = await application_credential(cloud)
    assert await failures({"auth": auth}) == []

    secure = {"clouds": {"test": {"auth": {"password": cloud.auth["password"]}}}}
    clouds_file.with_name("secure.yaml").write_text(json.dumps(secure))
    assert await failures({"auth": {key: one for key, one in cloud.auth.items() if key != "password"}}) == []

    keys = {"url": "auth_url", "username": "username", "password": "password", "projectName": "project_name"}
    secret = {key: cloud.auth[name] for key, name in keys.items()}
    mount(tmp_path / "secret", secret | {"userDomainName": "Default", "projectDomainName": "Default"})
    assert all(
        passed for passed, _ in await verify(OpenStackSettings(secret_folder=str(tmp_path / "secret")))
    )

    for variables in (cloud.auth, auth):
        with monkeypatch.context() as patched:
            for key, value in variables.items():
                patched.setenv(f"OS_{key.upper()}", value)
            findings = await verify(OpenStackSettings())
        assert [passed for passed, _ in findings] == [True] * 4, findings
    assert cloud.writes() == []


async def test_a_check_that_fails_names_the_cause_and_no_secret(cloud, failures):
    auth, nobody = cloud.auth, f"http://127.0.0.1:{free_port()}"
    assert await failures({"auth": auth | {"password": "wrong"}}) == [
        "Keystone does not accept the credentials"
    ]
    assert await failures({"auth": auth | {"auth_url": f"{nobody}/v3"}}) == [
        f"cannot reach {nobody}/v3/auth/tokens: Connection refused"
    ]
    assert "in Elsewhere region not found" in (await failures({"auth": auth}, region="Elsewhere"))[0]
    (absent,) = await failures({"auth": auth, "placement_endpoint_override": nobody})
    assert nobody in absent

    member = await cloud.new_user("member")
    refusals = await failures({"auth": auth | {"username": member["name"]}})
    assert [" with 403" in one for one in refusals] == [True] * 3, refusals

    broker = Broker(url=f"amqp://guest:not-this@127.0.0.1:{cloud.ports['rabbitmq']}/")
    (refused,) = await failures({"auth": auth}, notifications=(broker,))
    assert ("ACCESS_REFUSED" in refused, "not-this" in refused) == (True, False)


async def test_a_client_certificate_is_shown_and_the_servers_is_checked(cloud, failures, tmp_path):
    (tmp_path / "server").mkdir()
    server, client = self_signed(tmp_path / "server"), self_signed(tmp_path)
    files = {"ca": server["certFile"], "cert": client["certFile"], "key": client["keyFile"]}
    context = ssl.create_default_context(ssl.Purpose.CLIENT_AUTH, cafile=client["certFile"])
    context.verify_mode = ssl.CERT_REQUIRED
    context.load_cert_chain(server["certFile"], server["keyFile"])

    async with Relay(cloud.ports["keystone"]).opened(ssl=context) as front:
        entry = {
            "auth_type": "v3password",
            "auth": cloud.auth | {"auth_url": f"https://127.0.0.1:{front.port}/v3"},
        }
        own = {"cert_file": files["cert"], "key_file": files["key"]}
        assert await failures(entry, ca_file=files["ca"], **own) == []
        assert (
            await failures(entry | {"cacert": files["ca"], "cert": files["cert"], "key": files["key"]}) == []
        )
        assert "cannot reach https://" in (await failures(entry, ca_file=files["ca"]))[0]
        assert "certificate verify failed" in (await failures(entry, **own))[0]


async def test_the_watcher_outlives_its_token_and_its_secret(cloud, live, dunnage, tmp_path):
    async def still_follows(status):
        await cloud.set_service("c1", status=status)
        await live.until(lambda state: state.nodes["c1"].cordoned == (status == "disabled"))

    folder, user = tmp_path / "secret", await cloud.new_user()
    mount(
        folder, {f"OS_{key.upper()}": one for key, one in (cloud.auth | {"username": user["name"]}).items()}
    )
    await dunnage(
        "ledger", "watcher", openstack={"cloud": None, "cloudsFile": None, "secretFolder": str(folder)}
    )

    # Setting a password revokes the user's tokens. A half-written Secret leaves the old values in use.
    mount(folder, {"OS_USERNAME": "someone"})
    renewal = asyncio.create_task(cloud.called("POST /v3/auth/tokens 201"))
    await cloud.identity("PATCH", f"/users/{user['id']}", {"user": {"password": cloud.auth["password"]}})
    await renewal
    assert any(one.endswith(" 401") for one in cloud.calls())
    await still_follows("disabled")

    refusal = asyncio.create_task(cloud.called("POST /v3/auth/tokens 401"))
    await cloud.identity("DELETE", f"/users/{user['id']}")
    await refusal
    mount(folder, await application_credential(cloud))
    await still_follows("enabled")
