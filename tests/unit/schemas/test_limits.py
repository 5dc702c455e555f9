"""What is at a limit is taken, and what is beyond it is refused with the cause."""

import json

import pytest
from hypothesis import given
from hypothesis import strategies as st

from dunnage.cli.config.inputs import read_input
from dunnage.engine.planners.dry_run import plan_fleet
from dunnage.engine.rules import Invalid
from dunnage.files import trees
from dunnage.files.errors import BadFile
from dunnage.files.syntax import parse_documents
from dunnage.platforms.openstack.cortex.request import Malformed, read_request
from dunnage.platforms.openstack.cortex.routes import review
from dunnage.runtime.store.inbox import parse_event
from dunnage_schemas.codec import decode, encode
from dunnage_schemas.limits import is_too_deep
from dunnage_schemas.records import NodeRecord
from tests.support.fleets import START
from tests.support.kubernetes import objects


def entries(count, value="v"):
    return {f"k{number}": value for number in range(count)}


def nested(levels):
    return json.loads("[" * levels + "]" * levels)


def parse(kind, data):
    return parse_event(kind, json.dumps({"type": kind, "data": data}).encode()).data


@pytest.fixture
def save(tmp_path):
    def saved(name, content):
        (tmp_path / name).write_text(content if isinstance(content, str) else json.dumps(content))
        return tmp_path / name

    return saved


def read(path):
    return read_input(path, None, None, None, None, None).fleet


NODE, WORKLOAD = {"name": "n", "capacity": {}}, {"name": "w", "requests": {}}


def excluding(count):
    return [{"anyOf": [[{"key": "@name", "operator": "NotIn", "values": list(entries(count))}]]}]


@pytest.mark.parametrize(
    ("kind", "make", "limit", "path"),
    [
        ("node", lambda n: NODE | {"labels": entries(n)}, 4096, ".labels"),
        ("node", lambda n: NODE | {"capacity": entries(n, 1)}, 256, ".capacity"),
        ("node", lambda n: NODE | {"devices": entries(n, 1)}, 256, ".devices"),
        ("node", lambda n: NODE | {"traits": list(entries(n))}, 16384, ".traits"),
        ("workload", lambda n: WORKLOAD | {"requests": entries(n, 1)}, 256, ".requests"),
        ("workload", lambda n: WORKLOAD | {"details": {"a": entries(n)}}, 4096, ".details.a"),
        (
            "workload",
            lambda n: WORKLOAD | {"nodeAffinity": excluding(n)},
            16384,
            ".nodeAffinity[0].anyOf[0][0].values",
        ),
        (
            "pool",
            lambda n: {"name": "p", "max": 1, "template": {"capacity": {}, "labels": entries(n)}},
            4096,
            ".template.labels",
        ),
    ],
)
def test_maps_and_lists_have_the_same_limits_in_events_and_files(save, kind, make, limit, path):
    taken = parse(f"{kind}.observed", make(limit))
    assert getattr(read(save("at.json", {f"{kind}s": [make(limit)]})), f"{kind}s") == (taken,)
    with pytest.raises(Invalid) as event:
        parse(f"{kind}.observed", make(limit + 1))
    with pytest.raises(BadFile) as file:
        read(save("beyond.json", {f"{kind}s": [make(limit + 1)]}))
    assert str(event.value).endswith(f"and the limit is {limit} - at `$.data{path}`")
    assert f":1: {kind}s[0]{path}: it has {limit + 1} " in str(file.value)


def test_listing_may_name_more_than_a_list_may_hold():
    assert len(parse("sync.finished", {"workloads": list(entries(50_000))}).workloads) == 50_000


def test_stored_record_beyond_the_limits_still_opens():
    stored = {"name": "n", "capacity": entries(300, 1), "labels": entries(5000)}
    assert json.loads(encode(decode(json.dumps(stored).encode(), NodeRecord))) == stored


def test_pod_beyond_a_limit_closes_its_node_and_is_not_left_uncounted(save):
    items = [objects.node("n1"), objects.pod("a/wordy", on="n1", labels=entries(4097))]
    (node,) = read(save("dump.json", {"kind": "List", "items": items})).nodes
    assert node.fault.endswith(
        "a/wordy could not be read: labels: it has 4097 entries, and the limit is 4096"
    )


def test_pipeline_may_have_100_filters(save):
    def fleet(count):
        filters = [{"name": "excluded-nodes", "alias": f"f{number}"} for number in range(count)]
        policy = {"pipeline": "p", "pipelines": {"p": {"filters": filters}}}
        return {"nodes": [NODE], "workloads": [WORKLOAD | {"requests": {"cpu": 1}}], "policy": policy}

    assert len(plan_fleet(read(save("at.json", fleet(100))), START).unschedulable) == 1
    with pytest.raises(
        BadFile, match=r"policy.pipelines.p.filters: it has more than the limit of 100 filters"
    ):
        read(save("beyond.json", fleet(101)))


def test_nesting_counts_in_the_unknown_fields_of_an_event():
    assert parse("node.observed", NODE | {"later": nested(62)}).name == "n"
    with pytest.raises(Invalid, match="the event is nested more than 64 levels deep"):
        parse("node.observed", NODE | {"later": nested(63)})


@pytest.mark.parametrize("reader", [read_request, review])
def test_deep_request_body_is_refused(reader):
    with pytest.raises(Malformed, match="the body is nested more than 64 levels deep"):
        reader(json.dumps({"request": {"uid": "u", "object": {"spec": nested(500)}}}).encode())


_TEXT = st.text('[]{}"\\a', max_size=6)


@given(st.lists(st.tuples(st.booleans(), _TEXT), min_size=62, max_size=67))
def test_brackets_and_quotes_in_text_are_no_nesting(levels):
    tree = "[[[["
    for as_map, text in levels:
        tree = {text: tree} if as_map else [text, tree, text]
    assert is_too_deep(json.dumps(tree).encode()) == (len(levels) > 64)


@pytest.mark.parametrize(
    "make",
    [
        lambda levels: json.dumps(nested(levels)),
        lambda levels: "- " + json.dumps(nested(levels - 1)),
        lambda levels: (
            f"- &a {nested(30)}\n- &b [[*a], x]\n- " + "[" * (levels - 33) + "*b" + "]" * (levels - 33)
        ),
        lambda levels: f"- &a {{k: {nested(levels - 3)}}}\n- [{{<<: *a}}]",
    ],
    ids=["json", "yaml", "aliases", "merge"],
)
def test_files_may_have_64_levels(save, make):
    assert len(parse_documents(save("at", make(64)))) == 1
    with pytest.raises(BadFile, match="nested more than 64 levels deep"):
        parse_documents(save("beyond", make(65)))


def test_aliases_of_long_text_count_by_its_length(save):
    bomb = f"- &a {'x' * 100_000}\n- &b [{'*a, ' * 300}]\n- [{'*b, ' * 300}]"
    with pytest.raises(BadFile, match=r":3: .*aliases expand to more than"):
        read(save("f.yaml", bomb))


def test_long_file_earns_no_more_aliases_than_the_largest_file_holds(save):
    bomb = f"- &a {'x' * 2**23}\n- [{'*a, ' * 150}]"
    with pytest.raises(BadFile, match=f"limit of {2**30 // trees.VALUE_SIZE:,} values"):
        read(save("f.yaml", bomb))
