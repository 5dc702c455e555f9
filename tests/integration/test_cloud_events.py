"""Events from the official CloudEvents SDK, their traces, and misspelt fields."""

import json

from cloudevents.core.bindings.http import to_binary_event, to_structured_event
from cloudevents.core.v1.event import CloudEvent

from dunnage_schemas.inbound import DrainRequest, WorkloadRemoval
from tests.support.fleets import node, nodes, vm
from tests.support.live import all_decided

TRACE = "00-0af7651916cd43dd8448eb211c80319c-b7ad6b7169203331-01"


def sdk_event(event_type, data, **attributes):
    return CloudEvent({"type": event_type, "source": "/inventory/ü", **attributes}, data)


def observed(name, as_bytes=False, **attributes):
    data = {"name": name, "capacity": {"cpu": 4}}
    return sdk_event("node.observed", json.dumps(data).encode() if as_bytes else data, **attributes)


def batch(*events):
    return b"[" + b",".join(to_structured_event(event).body for event in events) + b"]"


async def send_binary(live, event):
    message = to_binary_event(event)
    subject = f"dunnage.in.{live.name}.{event.get_type()}"
    return (await live.jetstream.publish(subject, message.body, headers=message.headers)).seq


async def logged(live):
    stream, last = live.fleet.log.stream, await live.fleet.log.last_revision()
    return [json.loads((await live.jetstream.get_msg(stream, n + 1)).data) for n in range(last)]


async def test_every_mode_of_the_sdk_is_taken(live):
    await live.start("ledger", "scheduler")
    in_base64 = to_structured_event(
        observed("base64", as_bytes=True, datacontenttype="application/octet-stream")
    )
    assert b"data_base64" in in_base64.body
    asked = sdk_event("workload.observed", {"name": "w", "requests": {"cpu": 1}})
    sequences = [
        await live.send("node.observed", to_structured_event(observed("structured")).body),
        await live.send("node.observed", in_base64.body),
        await send_binary(live, observed("binary", id="once")),
        await send_binary(live, observed("repeat", id="once")),
        await live.send("node.observed", batch(observed("first"), observed("second"))),
        await live.send("batch", batch(observed("mixed"), sdk_event("node.removed", {"name": "first"}))),
    ]
    assert (await live.judged(sequences)).refused_events == {}
    state = await live.state()
    assert (set(state.nodes), state.inbox) == ({"structured", "base64", "binary", "second", "mixed"}, 6)
    request = to_binary_event(asked)
    reply = await live.nats.request(
        f"dunnage.rpc.{live.name}.place", request.body, 30, headers=request.headers
    )
    assert json.loads(reply.data)["subject"] == "w"


async def test_a_bad_event_in_a_batch_or_in_binary_mode_is_a_dead_letter_that_can_be_read_alone(live):
    await live.start("ledger")
    pause, bad = sdk_event("pause.requested", {}), sdk_event("node.observed", {"name": "bad"})
    await live.send("node.observed", batch(pause, bad, observed("good")))
    await live.send("batch", batch(sdk_event("node.observd", {})))
    await live.send("batch", [{}] * 1001)
    await live.judged([await send_binary(live, sdk_event("node.observed", b"<xml/>"))])
    state, letters = await live.state(), await live.dead_letters()
    assert (set(state.nodes), state.status.paused) == ({"good"}, False)
    causes = ["its subject takes", "`capacity`", "'node.observd'", "at most 1,000", "JSON is malformed"]
    assert [cause in letter["reason"] for cause, letter in zip(causes, letters, strict=True)] == [True] * 5
    assert json.loads(letters[1]["message"])["data"] == {"name": "bad"}


async def test_a_trace_reaches_the_facts_that_its_event_causes_and_no_other(live):
    live.configure(modes={"descheduler": "act"})
    await live.start("ledger", "scheduler", "descheduler")
    await live.publish(nodes(2), vm("old", 1, "n2"))
    for name, trace in ("traced", TRACE), ("malformed", "00-oops"):
        data = {"name": name, "requests": {"cpu": 1}, "node": None, "selector": {}}
        await send_binary(live, sdk_event("workload.observed", data, traceparent=trace))
    await live.until(all_decided(3))
    await live.send(
        "drain.requested", {"type": "drain.requested", "traceparent": TRACE, "data": {"node": "n2"}}
    )
    await live.until(lambda state: state.moves)
    await live.publish(DrainRequest(node="n1"))
    traced = [
        (each["type"], each["subject"]) for each in await logged(live) if each.get("traceparent") == TRACE
    ]
    assert traced == [
        ("workload.updated", "traced"),
        ("workload.placed", "traced"),
        ("node.closed", "n2"),
        ("move.planned", "old"),
    ]


async def test_a_misspelt_field_has_a_note_until_its_object_is_reported_without_it(live):
    async def notes_after(name, **fields):
        data = {"name": name, "requests": {}, "owner": "an unrelated field", **fields}
        await live.judged([await live.send("workload.observed", {"type": "workload.observed", "data": data})])
        return sorted(note.text for note in (await live.state()).notes.values())

    await live.start("ledger")
    await live.publish(node("n1"))
    assert await notes_after("plain") == []
    texts = await notes_after(
        "web", selecter={"zone": "a"}, tolerations=[{"key": "k", "efect": "NoSchedule"}]
    )
    assert texts == [
        "the field 'selecter' of workload.observed for web is ignored; did you mean 'selector'?",
        "the field 'tolerations.efect' of workload.observed for web is ignored; did you mean 'effect'?",
    ]
    assert await notes_after("db", selecter={}) == texts
    assert await notes_after("web", selecter={}) == texts[:1]
    await live.publish(WorkloadRemoval(name="web"))
    assert (await live.state()).notes == {}
    await live.assert_redis_equals_the_log()
