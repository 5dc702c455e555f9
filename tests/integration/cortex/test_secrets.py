"""Nothing that Nova trusts the api with is written anywhere, however a request ends."""

import json
import logging

import pytest
import structlog

from dunnage.platforms.openstack.cortex import advisor
from dunnage.platforms.openstack.cortex.request import ROUTE
from dunnage.runtime.base.telemetry import configure_logging
from dunnage_schemas.inbound import SyncStart
from tests.support.api import served
from tests.support.cortex import host, request, wrapped

SECRET = "marker-of-a-secret"


def body(name, vcpus=1, **outer):
    cell = wrapped("CellMapping", database_connection=SECRET, transport_url=SECRET)
    asked = request(
        "a",
        name,
        vcpus,
        specs={"vendor:key": SECRET},
        image={"os_admin_password": SECRET},
        hints={"note": SECRET},
        requested_destination=wrapped("Destination", cell=cell),
    )
    return json.dumps(asked | {"context": {"auth_token": SECRET}} | outer).encode()


@pytest.fixture
def logs(capsys, caplog):
    earlier = structlog.get_config()
    configure_logging(logging.DEBUG)
    yield lambda: "".join(capsys.readouterr()) + caplog.text
    structlog.configure(**earlier)


async def test_no_secret_reaches_a_reply_a_log_or_a_fact(logs, live, monkeypatch):
    async def post(content, token=SECRET):
        replies.append(await api.post(ROUTE, content=content, headers={"Authorization": f"Bearer {token}"}))

    replies = []
    async with served(live, api={"token": SECRET, "maxBodyBytes": 4096}) as api:
        await live.publish(host("a"))
        broken = body("x").replace(b'"auth_token": "', b'"auth_token": "\\')
        for content in (body("held"), body("vetoed", 99), body("x", hosts=SECRET), broken, body("x") * 9):
            await post(content)
        await post(body("x"), token=f"{SECRET}-2")
        monkeypatch.setattr(advisor, "answer", lambda *_, **__: 1 / 0)
        await post(body("x"))
        monkeypatch.setattr(advisor, "_PATIENCE_SECONDS", 0)
        await live.publish(SyncStart())
        await post(body("x"))
        metrics = (await api.get("/metrics")).text

    assert [one.status_code for one in replies] == [200, 200, 400, 400, 413, 401, 500, 503]
    assert replies[4].json() == {"error": "the body is larger than api.maxBodyBytes, which is 4096"}
    logged, facts = logs(), await live.facts()
    assert "ZeroDivisionError" in logged
    assert {"hold.taken", "offer.answered"} <= {fact.TYPE for fact in facts}
    assert SECRET not in repr([logged, facts, metrics, *(one.text for one in replies)])
    await live.assert_redis_equals_the_log()
