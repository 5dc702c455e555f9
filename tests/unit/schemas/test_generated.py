import json
import re

import pytest
from jsonschema import Draft202012Validator

from dunnage.files.storage.formats import cloud_event
from dunnage_schemas import generate
from dunnage_schemas.facts import FACTS
from dunnage_schemas.inbound import INBOUND, encode_event
from tests.support.fleets import START, Fleet, nodes, policy, pool, vm, workload


def document(name):
    return json.loads((generate.FOLDER / name).read_text())


def test_the_committed_documents_are_fresh():
    assert generate.main(["--check"]) == 0


def test_a_stale_document_fails_the_check(tmp_path, capsys):
    assert generate.main(["--folder", str(tmp_path)]) == 0
    (tmp_path / "asyncapi.json").write_text("{}")
    assert generate.main(["--check", "--folder", str(tmp_path)]) == 1
    assert "asyncapi.json is stale" in capsys.readouterr().err


def test_real_events_and_facts_match_their_schemas():
    events = [
        policy(watermark=0.5, packLeft={}),
        pool(),
        *nodes(2, gpu=1),
        vm("a", 3, "n1"),
        vm("b", 3, "n1"),
        vm("e", 1, "n2"),
    ]
    events += [workload("c", gpu=0.5), workload("d", cpu=10)]
    fleet = Fleet(events)
    fleet.cycle()
    fleet.cycle()
    assert {"workload.placed", "workload.unschedulable", "move.planned", "pool.resized"} <= {
        f.TYPE for f in fleet.facts
    }
    inbound, outbound = (Draft202012Validator(document(f"{way}bound.schema.json")) for way in ("in", "out"))
    for event in events:
        inbound.validate(json.loads(encode_event(event)))
    for fact in {fact.TYPE: fact for fact in fleet.facts}.values():
        outbound.validate(json.loads(cloud_event("f", "1", fact.TYPE, fact, START)))
    assert not inbound.is_valid({"type": "node.observed", "data": {"name": "no capacity"}})


@pytest.mark.parametrize(("key", "valid"), [("capacity", True), ("capacty", False)])
def test_the_fleet_file_schema_refuses_unknown_keys(key, valid):
    fleet = {"nodes": [{"name": "n", "capacity": {"cpu": 1}, key: {"memory": "1Gi"}}]}
    assert Draft202012Validator(document("fleet-file.schema.json")).is_valid(fleet) is valid


def test_asyncapi_has_a_channel_for_every_subject_and_no_dangling_reference():
    api = document("asyncapi.json")
    addresses = {channel["address"] for channel in api["channels"].values()}
    assert {f"dunnage.in.{{fleet}}.{name}" for name in INBOUND} <= addresses
    assert {f"dunnage.log.{{fleet}}.{name}" for name in FACTS} <= addresses
    assert {"dunnage.dead.{fleet}", "dunnage.rpc.{fleet}.place"} <= addresses
    for reference in set(re.findall(r'"\$ref": "#/([^"]+)"', json.dumps(api))):
        target = api
        for key in reference.split("/"):
            target = target[key]
