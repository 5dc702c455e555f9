"""What publishers see, good input and bad."""

import asyncio
import base64
import json

import pytest

from dunnage_schemas.inbound import SyncFinish, SyncStart, WorkloadRemoval
from dunnage_schemas.model import Metric
from tests.support.fleets import node, nodes, workload
from tests.support.live import all_decided, eventually


def event(event_type, data, **envelope):
    return {"type": event_type, "data": data, **envelope}


async def test_a_published_workload_is_placed_and_the_fact_is_a_cloud_event(live):
    await live.start("ledger", "scheduler")
    placed = await live.nats.subscribe(f"dunnage.log.{live.name}.workload.placed")
    await live.publish(node("n1", gpu=4), workload("w", gpu=0.46))
    fact = json.loads((await placed.next_msg(30)).data)
    assert (fact["specversion"], fact["type"], fact["source"]) == (
        "1.0",
        "workload.placed",
        f"/dunnage/{live.name}",
    )
    assert [fact["data"][key] for key in ("workload", "node", "devices")] == ["w", "n1", {"gpu": [0]}]
    assert fact["data"]["explanation"]["winner"]["node"] == "n1"
    await live.assert_redis_equals_the_log()
    stored = json.loads(await live.redis.hget(f"dunnage:{{{live.name}}}:workloads", "w"))
    assert (stored["node"], stored["requests"]) == ("n1", {"cpu": 1, "gpu": 0.46})


BAD = [
    ("node.observed", b"{not json", "not a CloudEvent in JSON"),
    ("node.observed", b"", "not a CloudEvent in JSON"),
    ("node.observed", b'{"type": "node.observed", "data": {"name": "\xff"}}', "UTF-8"),
    ("node.observed", b'{"type": "node.observed", "data":' + b"[" * 50_000, "nested more than 64 levels"),
    ("node.observed", {"data": {}}, "missing required field `type`"),
    ("node.observd", event("node.observd", {}), "did you mean 'node.observed'"),
    ("node.observed", event("node.removed", {"name": "n"}), "its subject takes 'node.observed'"),
    ("node.observed", event("node.observed", {"name": "n"}), "missing required field `capacity`"),
    ("node.observed", event("node.observed", {"name": "", "capacity": {}}), "`$.data.name`"),
    (
        "workload.observed",
        event("workload.observed", {"name": "w", "requests": {"cpu": -1}}),
        "cpu: -1 is negative",
    ),
    (
        "workload.observed",
        event("workload.observed", {"name": "w", "requests": {}, "pad": "x" * 900_000}),
        "too large",
    ),
    ("workload.observed", b"\x00" * 1_000_000, "too large"),
    ("policy.changed", event("policy.changed", {"watermark": 2}), "`$.data.watermark`"),
    ("policy.changed", event("policy.changed", {"pipeline": "tight"}), "no pipeline named 'tight'"),
    ("policy.changed", event("policy.changed", None), "no data"),
]


async def test_bad_events_go_to_the_dead_letters_once_and_their_neighbours_are_applied(live):
    sequences = []
    for number, (event_type, body, _) in enumerate(BAD):
        await live.send(
            "node.observed", event("node.observed", {"name": f"n{number}", "capacity": {}, "new": 1})
        )
        sequences.append(await live.send(event_type, body))
    stop = await live.start("ledger")
    await live.judged(sequences)
    await stop()
    await live.start("ledger")
    await live.judged(sequences)
    letters = await live.dead_letters()
    assert [letter["sequence"] for letter in letters] == sequences
    for letter, (event_type, body, cause) in zip(letters, BAD, strict=True):
        assert cause in letter["reason"]
        assert letter["subject"] == f"dunnage.in.{live.name}.{event_type}"
        kept = (
            letter["message"].encode() if "message" in letter else base64.b64decode(letter["messageBase64"])
        )
        sent = body if isinstance(body, bytes) else json.dumps(body).encode()
        assert sent.startswith(kept) if letter.get("truncated") else sent == kept
    assert len((await live.state()).nodes) == len(BAD)


async def test_an_event_whose_fact_would_not_fit_in_a_message_is_rejected_and_changes_nothing(live):
    await live.start("ledger")
    # Every open sync is in the one status record, and these characters take six bytes each there.
    verdict = await live.publish([SyncStart(id=str(number) + "\0" * 4000) for number in range(45)], nodes(1))
    assert all("its fact is too large" in reason for reason in verdict.refused_events.values())
    state = await live.state()
    assert (len(state.status.syncs), len(verdict.refused_events), len(state.nodes)) == (43, 2, 1)
    await live.assert_redis_equals_the_log()


async def test_a_removal_is_never_too_large(live):
    await live.start("ledger")
    await live.publish(
        workload("w"), [Metric(name=f"{number:0500}", value=1, workload="w") for number in range(2200)]
    )
    await live.publish(WorkloadRemoval(name="w"))
    state = await live.state()
    assert (state.workloads, state.metrics) == ({}, {})


async def test_an_event_with_a_source_and_id_is_applied_once_across_a_take_over(live):
    stop = await live.start("ledger")
    arrival = event("workload.observed", {"name": "w", "requests": {}}, source="s", id="1")
    await live.send("workload.observed", arrival)
    await live.publish(WorkloadRemoval(name="w"))
    await stop()
    await live.start("ledger")
    await live.judged([await live.send("workload.observed", arrival)])
    assert (await live.state()).workloads == {}
    await live.judged([await live.send("workload.observed", arrival | {"source": "other"})])
    assert "w" in (await live.state()).workloads


async def test_names_are_data_and_never_part_of_a_subject_or_key(live):
    names = ["a.b.c", "ns/pod", "two words", "*", ">", "Ünïcödé-节点", "{tag}:x", "null", "line\r\nPUB x 0"]
    await live.start("ledger", "scheduler")
    await live.publish(
        [[node(name, 1, labels={name: name}), workload(name, selector={name: name})] for name in names]
    )
    state = await live.until(all_decided(len(names)))
    assert all(state.workloads[name].node == name for name in names)
    await live.assert_redis_equals_the_log()
    info = await live.jetstream.stream_info(f"dunnage-log-{live.name}", subjects_filter=">")
    used = {subject.removeprefix(f"dunnage.log.{live.name}.") for subject in info.state.subjects}
    assert used == {"status.changed", "node.updated", "workload.updated", "workload.placed"}
    keys = {key.decode().rpartition("}:")[2] for key in await live.redis.keys(f"*{{{live.name}}}*")}
    assert keys == {"head", "status", "nodes", "workloads", "explanations"}


async def test_a_message_that_a_stranger_put_in_the_log_is_passed_over(live):
    await live.start("ledger", "scheduler")
    await live.publish(nodes(1))
    await live.jetstream.publish(f"dunnage.log.{live.name}.workload.placed", b"junk")
    assert (await live.place(workload("w")))["data"]["node"] == "n1"


async def test_a_request_is_answered_with_its_logged_decision_and_a_repeat_with_the_same(live):
    await live.start("ledger", "scheduler")
    await live.fleet.inbox.publish(nodes(1))
    placed, refused = await live.place(workload("a", 6)), await live.place(workload("b", 6))
    assert (placed["type"], placed["data"]["node"]) == ("workload.placed", "n1")
    assert (refused["type"], "lacks 2 cpu" in refused["data"]["reason"]) == ("workload.unschedulable", True)
    assert (
        (await live.place(workload("a", 6)))["id"]
        == placed["id"]
        == str((await live.facts("workload.placed"))[0].revision)
    )
    await live.fleet.inbox.publish([WorkloadRemoval(name="a")])
    assert (await live.place(workload("b", 6)))["type"] == "workload.placed"


@pytest.mark.parametrize(
    ("request_", "cause"),
    [
        (b"\xff\xfe", "not a CloudEvent"),
        (b"", "not a CloudEvent"),
        (b'{"type": "node.observed", "data": {}}', "takes 'workload.observed'"),
        (
            b'{"type": "workload.observed", "data": {"name": "w", "requests": {"memory": "much"}}}',
            "memory: 'much'",
        ),
    ],
)
async def test_a_bad_request_gets_an_error_reply(live, request_, cause):
    await live.start("ledger", "scheduler")
    reply = await live.place(request_)
    assert (reply["type"], reply["data"]["retry"]) == ("error", False)
    assert cause in reply["data"]["reason"]


async def test_a_request_waits_for_a_sync_and_says_so_if_that_takes_too_long(live):
    live.configure(requestTimeout=2)
    await live.start("ledger", "scheduler")
    await live.publish(SyncStart(), nodes(1))
    late = await live.place(workload("a"))
    assert (late["type"], late["data"]["retry"], "syncing" in late["data"]["reason"]) == ("error", True, True)
    waiting = asyncio.create_task(live.place(workload("b")))
    await live.until(lambda state: "b" in state.workloads)
    await live.publish(SyncFinish())
    assert (await waiting)["type"] == "workload.placed"


async def test_an_observing_scheduler_holds_nothing_and_records_what_it_would_choose(live):
    live.configure(modes={"scheduler": "observe"})
    await live.start("ledger", "scheduler")
    await live.publish(nodes(1), workload("a", 6))
    assert "mode is observe" in (await live.place(workload("b", 6)))["data"]["reason"]
    state = await live.until(lambda state: len(state.notes) == 2)
    assert sorted(note.text for note in state.notes.values()) == [
        "would find no node for b",
        "would place a on n1",
    ]
    assert (state.accounts, await live.facts("workload.placed")) == ({}, [])


async def test_a_silent_fleet_goes_stale_whatever_metrics_come_and_is_fresh_again_when_heard(live):
    live.configure(staleAfter="500ms")
    await live.start("ledger", "scheduler")

    async def stale_despite_metrics():
        await live.publish(Metric(name="m", value=1, node="n1"))
        return (await live.state()).status.stale

    await eventually(stale_despite_metrics)
    await live.publish(nodes(1))
    assert "the fleet is fresh" in [fact.reason for fact in await live.facts("status.changed")]


async def test_repeating_a_request_for_a_workload_that_now_runs_gives_its_node_and_frees_nothing(live):
    await live.start("ledger", "scheduler")
    await live.publish(nodes(1), workload("w", 8, on="n1"), workload("rival", 8, priority=1))
    assert (await live.place(workload("w", 8)))["data"]["node"] == "n1"
    assert (await live.state()).workloads["rival"].node is None


async def test_null_stands_for_an_absent_field(live):
    await live.start("ledger")
    data = {"name": "n", "capacity": {"cpu": 1}, "labels": None, "taints": [{"key": "k", "value": None}]}
    await live.judged([await live.send("node.observed", event("node.observed", data))])
    assert (await live.state()).nodes["n"].taints[0].key == "k"
