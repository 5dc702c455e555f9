"""The HTTP API on real servers: reading, publishing, and who is refused."""

import asyncio
import json
import threading
from functools import partial
from itertools import count

import jsonschema
import pytest

from dunnage.files.writing import write_fleet
from dunnage.platforms.openstack.cortex.request import ROUTE
from dunnage.platforms.openstack.cortex.routes import CortexApi
from dunnage.runtime.admin import fleet_export, views
from dunnage.runtime.base.access import ApiSettings
from dunnage.workers.api import build_router, capacity_line, openapi_document, pacing, replies
from dunnage.workers.api.fleets import ServedFleets
from dunnage.workers.api.replies import BATCH_TYPE, EVENT_TYPE
from dunnage_schemas.codec import encode
from dunnage_schemas.inbound import MAX_BATCH, MoveRequest, WorkloadRemoval
from tests.support.api import served
from tests.support.fleets import node, nodes, policy, pool, vm, workload
from tests.support.live import eventually

ODD = "a/../b?c=d&e #%41+<b>\"'é"
DOCUMENT = json.loads(openapi_document())


def observed(name, cpu=4, **envelope):
    return {"type": "node.observed", "data": {"name": name, "capacity": {"cpu": cpu}}, **envelope}


def as_described(response):
    """The body, once it is found to be what the OpenAPI document promises."""
    request = response.request
    responses = DOCUMENT["paths"][request.url.path][request.method.lower()]["responses"]
    described = responses.get(str(response.status_code), DOCUMENT["components"]["responses"]["Failure"])
    schema = described["content"][response.headers["content-type"].partition(";")[0]]["schema"]
    jsonschema.Draft202012Validator(schema | {"components": DOCUMENT["components"]}).validate(response.json())
    if "$ref" in (item := schema.get("items", schema)) and "View" in item["$ref"]:
        declared = DOCUMENT["components"]["schemas"][item["$ref"].rpartition("/")[2]]["properties"]
        shown = response.json() if "items" in schema else [response.json()]
        # A real move also has the other fields of its record.
        assert "moves" in request.url.path or all(fields.keys() <= declared.keys() for fields in shown)
    assert all(header in response.headers for header in described.get("headers", ()))
    return response.json()


async def post(api, body, media_type=BATCH_TYPE, headers=None, **params):
    content = body if isinstance(body, bytes) else json.dumps(body)
    headers = ({"Content-Type": media_type} if media_type else {}) | (headers or {})
    return await api.post("/v1/events", content=content, headers=headers, params=params)


async def stored(live):
    return (await live.fleet.inbox.info()).state.last_seq


def test_the_document_has_every_route_and_no_loose_reference():
    mounted = {
        (route.path, method.lower())
        for route in build_router(ApiSettings(), ServedFleets(["a"]), CortexApi({})).routes
        for method in route.methods - {"OPTIONS"}
        if route.path.startswith("/v1")
    }
    assert mounted == {(path, method) for path, methods in DOCUMENT["paths"].items() for method in methods}
    for part in json.dumps(DOCUMENT).split('"$ref": "#/components/')[1:]:
        kind, name = part.partition('"')[0].split("/")
        assert name in DOCUMENT["components"][kind]


async def test_each_route_gives_what_its_command_prints(live, cli, monkeypatch):
    for name, value in live.environment().items():
        monkeypatch.setenv(name, value)

    async def printed(*command):
        return await asyncio.to_thread(cli, *command, "-o", "json", "-c", live.settings)

    async def at_one_revision(route, params, command):
        revision = await live.fleet.log.last_revision()
        answer = as_described(await api.get(f"/v1/{route}", params=params))
        output = (await printed(*command)).json
        return revision == await live.fleet.log.last_revision() and (answer, output)

    async with served(live, "ledger", "scheduler", "descheduler", "autoscaler", "api") as api:
        running = [vm("a", 4, "n1"), vm("b", 4, "n1"), vm("c", 1, "n3", project="p")]
        await live.publish(
            policy(watermark=0.5), pool(), nodes(3), running, workload(ODD), workload("big", 99)
        )
        await live.publish(MoveRequest(workload="c"))
        await live.judged([await live.send("node.observed", b"{")])
        await live.until(lambda state: state.backlog.unschedulable and not state.backlog.pending)
        await live.until(lambda state: "autoscaler/obstacle/workload/big" in state.notes)
        kinds = ("nodes", "workloads", "moves", "pools", "notes")
        cases = [
            *((kind, {}, ["get", kind]) for kind in kinds),
            ("workloads", {"project": "p"}, ["get", "workloads", "--project", "p"]),
            *(("explain", {"workload": name}, ["explain", name]) for name in (ODD, "big", "c")),
            *((name, {}, [name]) for name in ("export", "dead")),
        ]
        for route, params, command in cases:
            answer, output = await eventually(partial(at_one_revision, route, params, command))
            assert answer, route
            assert answer == output
        facts = as_described(await api.get("/v1/events", params={"type": "workload", "workload": ODD}))
        lines = (await printed("events", "-t", "workload", "--workload", ODD)).out.splitlines()
        assert [one["type"] for one in facts] == ["workload.updated", "workload.placed"]
        assert facts == list(map(json.loads, lines))
        assert as_described(await api.get("/v1/status"))["deadLetters"] == 1
        assert (await api.get("/openapi.json")).json() == DOCUMENT


async def test_lists_and_facts_come_in_pages_and_bad_parameters_are_named(live):
    async with served(live) as api:
        await live.publish(nodes(5))
        page = await api.get("/v1/nodes?offset=1&limit=2")
        assert ([one["name"] for one in page.json()], page.headers["Dunnage-Total"]) == (["n2", "n3"], "5")
        pages, since = [], 1
        for _ in range(4):
            page = await api.get("/v1/events", params={"type": "node", "limit": 2, "since": since})
            pages.append([one["data"]["node"] for one in page.json()])
            since = page.headers["Dunnage-Next"]
        assert pages == [["n1", "n2"], ["n3", "n4"], ["n5"], []]
        assert [one["data"]["node"] for one in (await api.get("/v1/events?last=2")).json()] == ["n4", "n5"]
        for path, status, cause in [
            ("nodes?limit=-1", 400, "limit: '-1' is not a whole number"),
            ("nodes?limti=1", 400, "did you mean 'limit'"),
            ("nodes?at=yesterday", 400, "at: 'yesterday' is not a revision"),
            ("nodes?at=99", 400, "the log ends at revision"),
            ("nodes?at=2001-01-01T00:00:00Z", 400, "nothing is kept from before revision 1"),
            ("nodes?fleet=other", 404, "no fleet 'other'"),
            ("explain", 400, "workload: give"),
            ("explain?workload=%ff", 400, "not UTF-8"),
            ("explain?workload=x", 404, "no workload 'x'"),
            ("events?type=mvoe.planned", 400, "did you mean 'move.planned'"),
            ("events?since=3&until=2", 400, "since is later than until"),
        ]:
            response = await api.get(f"/v1/{path}")
            assert (response.status_code, cause in as_described(response)["error"]) == (status, True), path


async def test_other_work_goes_on_during_a_long_read(live, monkeypatch):
    monkeypatch.setattr(pacing, "_WORK_SECONDS", 0)
    loop, order = asyncio.get_running_loop(), []

    def view(_state, record):
        order.append("view")
        loop.call_soon(order.append, "other")
        return {"name": record.name}

    async with served(live) as api:
        await live.publish(nodes(3))
        monkeypatch.setitem(views.LISTS, "nodes", views.LISTS["nodes"]._replace(view=view))
        await api.get("/v1/nodes")
    assert order == ["view", "other"] * 3


async def test_workloads_are_sorted_in_slices_and_come_in_one_order(live, monkeypatch):
    monkeypatch.setattr(pacing, "_ITEMS_A_SLICE", 2)
    sizes, whole = [], views.listed_workloads

    def listed(some):
        sizes.append(len(some))
        return whole(some)

    async with served(live) as api:
        await live.publish([workload(name, project="p") for name in "ecadb"], workload("aa"))
        monkeypatch.setattr(views, "listed_workloads", listed)
        page = await api.get("/v1/workloads?project=p&offset=1&limit=3")
    assert ([one["name"] for one in page.json()], page.headers["Dunnage-Total"]) == (["b", "c", "d"], "5")
    assert sizes == [2, 2, 1]


async def test_workloads_and_the_export_come_in_chunks_of_one_revision(live, monkeypatch):
    monkeypatch.setattr(pacing, "_ITEMS_A_SLICE", 2)
    monkeypatch.setattr(replies, "_CHUNK_BYTES", 1)
    over = pacing.Pacer.over

    async def while_the_fleet_changes(pacer, items):
        async for item in over(pacer, items):
            await live.publish(workload("a\u2028", next(sizes)))
            await api.get("/v1/explain", params={"workload": "a\u2028"})
            yield item

    async def assert_whole():
        for route in ("workloads", "export"):
            state = await live.state()
            records, view = views.listing(state, "workloads")
            exported = write_fleet(fleet_export.exported(state), "json").encode()
            expected = exported if route == "export" else encode(list(map(view, records)))
            response = await api.get(f"/v1/{route}")
            assert (response.content, response.headers["Transfer-Encoding"]) == (expected, "chunked")

    sizes = count(2)
    async with served(live) as api:
        await live.until(lambda state: state.revision)
        await assert_whole()
        await live.publish(policy(watermark=0.5), pool(), nodes(4), [workload(name) for name in (ODD, "b")])
        monkeypatch.setattr(pacing.Pacer, "over", while_the_fleet_changes)
        await assert_whole()


async def test_an_earlier_state_is_the_same_however_it_is_reached(live):
    async def shown(**params):
        return [(await api.get(f"/v1/{kind}", params=params)).json() for kind in ("nodes", "workloads")]

    async with served(live, retention={"checkpointEvery": 10}) as api:
        seen = {}
        for step in range(8):
            changes = node("n", step + 1), workload(f"w{step}", on="n"), WorkloadRemoval(name=f"w{step - 2}")
            revision = (await live.publish(*changes)).revision
            seen[revision] = await shown()
            if step == 4:
                await eventually(live.fleet.checkpoints.listed)
        revisions = list(seen)
        for place in (5, 7, 6, 1, 3, 2, 7, 0):
            assert await shown(at=revisions[place]) == seen[revisions[place]]
        (fact,) = (await api.get("/v1/events", params={"since": revisions[2], "limit": 1})).json()
        assert await shown(at=fact["time"]) == seen[revisions[2]]


async def test_events_are_stored_in_order_in_every_mode_and_with_no_ledger(live):
    async with served(live, "api", requestTimeout="50ms") as api:
        binary = {"ce-type": "node.observed", "ce-source": "a%20b", "ce-id": "1", "ce-specversion": "1.0"}
        replies = [
            await post(api, [observed("n", cpu) for cpu in range(1, 31)]),
            await post(api, observed(ODD), f"{EVENT_TYPE}; charset=utf-8"),
            await post(api, b"\xef\xbb\xbf " + json.dumps([observed("marked")]).encode(), "application/json"),
            await post(api, observed("binary")["data"], "application/json", binary),
            await post(api, observed("repeat", source="a b", id="1"), "application/json", wait="true"),
            await post(api, []),
        ]
        assert [(one.status_code, as_described(one)) for one in replies] == [
            (202, {"stored": count}) for count in (30, 1, 1, 1, 1, 0)
        ]
        assert await stored(live) == 34
    async with served(live, requestTimeout="50s") as api:
        judged = await post(
            api, [observed("last"), {"type": "drain.requested", "data": {"node": "x"}}], wait=""
        )
        assert (judged.status_code, [one["index"] for one in as_described(judged)["refused"]]) == (200, [1])
    facts = await live.facts("node.updated")
    assert [fact.node for fact in facts] == ["n"] * 30 + [ODD, "marked", "binary", "last"]
    assert [fact.changes.nodes["n"].capacity["cpu"] // 1000 for fact in facts[:30]] == list(range(1, 31))


async def test_a_bad_request_names_its_cause_and_stores_nothing(live):
    good = observed("n")
    listing = {"type": "sync.finished", "data": {"nodes": ["n" * 2**20]}}
    smuggled = b'{}, "type": "pause.requested"'
    async with served(live, "api", api={"maxBodyBytes": 2**21}) as api:
        for arguments, status, cause in [
            ([[good, observed("n", "lots"), good]], 400, "event 2 of 3: bad data for node.observed"),
            ([[good, {"type": "node.observd"}]], 400, "did you mean 'node.observed'"),
            ([[good, 7]], 400, "event 2 of 2: not a CloudEvent"),
            ([[good, listing]], 400, "event 2 of 2: the event is too large"),
            ([good], 400, "which is a JSON array"),
            ([[good], EVENT_TYPE], 400, f"a batch is {BATCH_TYPE}"),
            ([b"", EVENT_TYPE], 400, "not a CloudEvent in JSON"),
            ([b"[" * 100_000], 400, "not a batch"),
            ([smuggled, "application/json", {"ce-type": "node.observed"}], 400, "is not JSON"),
            ([[good] * (MAX_BATCH + 1)], 413, "the limit is 1,000"),
            ([b" " * 2**22], 413, "api.maxBodyBytes"),
            ([good, "text/plain"], 415, "not 'text/plain'"),
            ([good, None], 415, "send the Content-Type"),
        ]:
            response = await post(api, *arguments)
            assert (response.status_code, cause in as_described(response)["error"]) == (status, True), cause
    assert await stored(live) == 0


async def test_a_full_inbox_keeps_a_prefix_and_the_reply_says_how_long(live):
    await live.jetstream.update_stream((await live.fleet.inbox.info()).config.evolve(max_msgs=2))
    async with served(live, "api") as api:
        response = await post(api, [observed(name) for name in "abcd"])
    assert (response.status_code, as_described(response)["stored"], await stored(live)) == (503, 2, 2)


@pytest.mark.parametrize(
    ("access", "headers", "status"),
    [
        ({}, {"Host": "localhost:1", "Origin": "http://localhost:1", "Sec-Fetch-Site": "same-origin"}, 200),
        ({}, {"Origin": "http://127.0.0.1:1"}, 403),
        ({}, {"Host": "rebound.test", "Origin": "http://rebound.test"}, 403),
        ({"open": True}, {"Host": "proxied.test"}, 200),
        ({"open": "localhost"}, {"Host": "localhost:8480"}, 200),
        ({"open": "localhost"}, {"Host": "rebound.test", "Origin": "http://rebound.test"}, 403),
        ({"open": True}, {"Origin": "null", "Sec-Fetch-Site": "cross-site"}, 403),
        ({"token": "t"}, {"Authorization": "Bearer u"}, 401),
        ({"token": "t"}, {"Authorization": "Bearer t", "Host": "named.test"}, 200),
    ],
)
async def test_every_route_with_data_is_guarded_alike(live, access, headers, status):
    async with served(live, "api", api=access) as api:
        api.headers.update(headers)
        paths = [
            *DOCUMENT["paths"].keys() - {"/v1/explain"},
            "/dashboard/data/view",
            "/dashboard/data/timeline",
        ]
        assert {path: (await api.get(path)).status_code for path in paths} == dict.fromkeys(paths, status)
        admitted = status == 200
        assert (await post(api, [observed("n")])).status_code == (202 if admitted else status)
        assert (await api.post(ROUTE, content=b"{")).status_code == (400 if admitted else status)
        assert await stored(live) == admitted
        preflight = await api.options("/v1/events", headers={"Access-Control-Request-Method": "POST"})
        assert not [name for name in preflight.headers if name.startswith("access-control")]


async def test_with_several_fleets_a_request_names_its_own(live):
    other = f"{live.name}-other"
    async with served(live, fleets={other: {"requestTimeout": "50s"}}) as api:
        assert (await api.get("/v1/fleets")).json() == [live.name, other]
        assert "?fleet=" in (await post(api, [observed("n")])).json()["error"]
        assert (await post(api, [observed("n")], fleet=other, wait="true")).status_code == 200
        assert [len((await api.get(f"/v1/nodes?fleet={name}")).json()) for name in (live.name, other)] == [
            0,
            1,
        ]

        async def workers():
            status = (await api.get(f"/v1/status?fleet={other}")).json()
            return [one["worker"] for one in status["workers"]] == ["api", "ledger"]

        await eventually(workers)


async def test_capacity_follows_the_fleet_and_answers_for_an_earlier_one(live):
    async with served(live) as api:

        async def ask(**params):
            return as_described(await api.get("/v1/capacity", params=params))

        await live.publish(nodes(2, labels={"rack": ODD}), vm("a", 6, "n1"))
        before = (await live.state()).revision
        assert (await ask(fit="cpu=4", selector=f"rack={ODD}"))["fit"] == 3
        await live.publish(WorkloadRemoval(name="a"), vm("b", 7, "n1"), vm("c", 7, "n2"))
        assert [(await ask(fit="cpu=4", **when))["fit"] for when in ({}, {"at": before})] == [0, 3]
        assert (await ask(lose=f"rack={ODD}"))["stranded"] == ["b", "c"]
        assert [each["stranded"] for each in (await ask(loseEach="@name"))["domains"]] == [["b"], ["c"]]
        assert (await ask())["resources"][0]["free"] == 6000
        assert (await ask(loseEach="zone"))["error"].startswith("no node has the label 'zone'")
        assert (await ask(fit="cpu=1", loseEach="rack"))["error"] == "give either fit or loseEach"


async def test_a_long_question_holds_up_no_other_route_and_its_caller_must_wait(live, monkeypatch):
    begun = threading.Event()

    def endless(state, question, tick):
        begun.set()
        while True:
            tick(0, 1)

    monkeypatch.setattr(capacity_line, "answer", endless)
    async with served(live) as api:
        first = asyncio.create_task(api.get("/v1/capacity"))
        await eventually(begun.is_set)
        assert (await api.get("/v1/nodes")).json() == []
        second = await api.get("/v1/capacity")
        assert (second.status_code, "your earlier question" in second.text) == (503, True)
        monkeypatch.setattr(capacity_line, "MAX_SECONDS", 0)
        assert "there was no answer within" in (await first).text
