"""The api's tokens and certificate, and the settings with which it refuses to start."""

import ssl

import httpx
import pytest

from dunnage.cli.base.errors import BadInput
from dunnage.cli.config import wiring
from dunnage.cli.config.settings import Settings, read_settings
from dunnage.cli.local.servers import free_port
from dunnage_schemas.codec import convert
from tests.support.api import served
from tests.support.certificates import self_signed
from tests.support.cortex import host


async def test_token_is_asked_for_and_can_be_rotated(live, tmp_path):
    async def ask(token):
        return await api.ask("a", headers={"Authorization": f"Bearer {token}"})

    (path := tmp_path / "token").write_text("first\n")
    async with served(live, api={"tokenFile": str(path)}) as api:
        await live.publish(host("a"))
        assert [await api.ask("a"), await ask("second"), await ask("first")] == [401, 401, "a"]
        path.write_text("second")
        assert [await ask("first"), await ask("second")] == [401, "a"]
        path.write_text("")
        assert [await ask("second"), (await api.get("/readyz")).status_code] == [503, 200]


async def test_the_read_token_reads_and_neither_publishes_nor_holds_room(live, tmp_path):
    async def answers(token):
        headers = {"Authorization": f"Bearer {token}"}
        async with httpx.AsyncClient(base_url=base, headers=headers, trust_env=False) as client:
            reads = [await client.get(path) for path in ("/v1/nodes", "/dashboard/data/view")]
            published = await client.post("/v1/events", json=[])
        return [one.status_code for one in (*reads, published)] + [await api.ask("a", headers=headers)]

    (path := tmp_path / "token").write_text("viewer\n")
    async with served(live, api={"token": "operator", "readTokenFile": str(path)}) as api:
        base = (await api.get("/healthz")).url.join("/")
        await live.publish(host("a"))
        assert await answers("viewer") == [200, 200, 403, 403]
        assert await answers("other") == [401] * 4
        path.unlink()
        assert await answers("viewer") == [503] * 4
        assert await answers("operator") == [200, 200, 202, "a"]


async def test_https_is_served_beside_http_with_a_certificate_that_can_be_renewed(live, tmp_path):
    async def healthy(authority):
        async with httpx.AsyncClient(
            verify=ssl.create_default_context(cadata=authority), trust_env=False
        ) as tls:
            return (await tls.get(f"https://{address}/healthz")).text == "ok\n"

    address, chain = f"127.0.0.1:{free_port()}", tmp_path / "tls.crt"
    async with served(live, api=self_signed(tmp_path) | {"https": address}) as api:
        assert await healthy(chain.read_text())
        self_signed(tmp_path)
        assert await healthy(renewed := chain.read_text())
        chain.write_text("half written")
        assert await healthy(renewed)
        assert (await api.get("/healthz")).is_success


def test_start_up_names_a_token_or_certificate_that_is_missing(tmp_path, capsys):
    def wire(**written):
        wiring.application(settings := convert(written, Settings), settings.served(None), ["api"])

    with pytest.raises(BadInput, match=r"cannot read api\.tokenFile"):
        wire(api={"tokenFile": str(tmp_path / "none")})
    (reading := tmp_path / "reading").write_text("secret")
    with pytest.raises(BadInput, match="restricts nobody"):
        wire(api={"readTokenFile": str(reading)})
    with pytest.raises(BadInput, match="may also publish"):
        wire(api={"token": "secret", "readTokenFile": str(reading)})
    with pytest.raises(BadInput, match=r"cannot read api\.readTokenFile"):
        wire(api={"token": "secret", "readTokenFile": str(tmp_path / "none")})
    with pytest.raises(BadInput, match="cannot use the certificate"):
        wire(api={"https": "127.0.0.1:9443", "certFile": __file__, "keyFile": __file__})
    wire(http="127.0.0.1:8480")
    assert not capsys.readouterr().err
    for beyond in ({"http": "0.0.0.0:8480"}, {"http": "[::]:8480"}, {"http": "dunnage.test:8480"}):
        with pytest.raises(BadInput, match="needs a token to listen on"):
            wire(**beyond)
        wire(**beyond, api={"token": "secret"})
        wire(**beyond, api={"open": True})


@pytest.mark.parametrize(("written", "taken"), [("localhost", "localhost"), ("true", True), ("False", False)])
def test_open_is_read_alike_from_the_file_and_the_environment(written, taken, tmp_path, monkeypatch):
    (path := tmp_path / "settings.yaml").write_text(f"api: {{open: {written}}}")
    assert read_settings(path).api.open == taken
    monkeypatch.setenv("DUNNAGE_API_OPEN", written)
    assert read_settings(None).api.open == taken


def test_all_workers_start_without_the_api_where_http_is_opened_only_for_probes(capsys):
    def has_api(**written):
        return "api" in wiring.named_workers(["all"], convert(written, Settings))

    assert has_api()
    assert has_api(http="127.0.0.1:8480")
    assert has_api(http="0.0.0.0:8480", api={"token": "secret"})
    assert has_api(http="0.0.0.0:8480", fleets={"prod": {"cortex": {}}})
    assert not capsys.readouterr().err
    assert not has_api(http="0.0.0.0:8480")
    assert "the api is left out" in capsys.readouterr().err
