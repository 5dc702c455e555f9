import pytest
import yaml
from hypothesis import HealthCheck, example, given, settings
from hypothesis import strategies as st

from dunnage.files.errors import BadFile
from dunnage.files.fleet import read_fleet
from dunnage.files.writing import write_fleet
from dunnage_schemas.codec import convert, to_builtins
from dunnage_schemas.fleetfile import FleetFile

NODE = "nodes:\n- {name: a, capacity: {cpu: 1}}\n"


def refusal(*files, **options):
    with pytest.raises(BadFile) as caught:
        read_fleet(*files, warn=pytest.fail, **options)
    return str(caught.value)


def test_documents_and_csv_files_join_in_order(save):
    file = save("f.yaml", f"{NODE}---\n---\n{NODE.replace('a,', 'b,')}policy: {{watermark: 0.5}}")
    nodes = [save("1.csv", "name,cpu\nd,1"), save("2.csv", "name,cpu\nc,1")]
    fleet = read_fleet(file, nodes, [save("w.csv", "name,cpu,node\nw,1,elsewhere")], warn=pytest.fail)
    assert [node.name for node in fleet.nodes] == ["a", "b", "d", "c"]
    assert (fleet.workloads[0].node, fleet.policy.watermark) == ("elsewhere", 0.5)


def test_two_policies_are_refused(save):
    file = save("f.yaml", "policy: {}\n---\npolicy: {}")
    assert refusal(file) == "f.yaml:3: policy: there is already a policy, on line 1; keep one"


def test_repeated_name_is_refused_with_both_places(save):
    file = save("f.yaml", NODE)
    assert refusal(file, [save("n.csv", "name,cpu\nb,1\na,1")]) == (
        "n.csv:3: there is already a node named 'a', at f.yaml:2 (nodes[0])"
    )


@pytest.mark.parametrize(
    ("written", "place"),
    [
        ("nodes[1].capacity", "f.yaml:5: nodes[0].capacity"),
        ("nodes[2].pool", "n.csv:2: pool"),
        ("policy.pipeline", "f.yaml:7: policy.pipeline"),
        ("pools", "f.yaml: pools"),
    ],
)
def test_callers_fault_is_reported_where_the_object_came_from(save, written, place):
    file = save("f.yaml", f"{NODE}---\n{NODE.replace('a,', 'b,')}policy:\n  pipeline: x")
    nodes = [save("n.csv", "name,cpu\nc,1")]
    assert refusal(file, nodes, check=lambda _: [(written, "wrong")]) == f"{place}: wrong"


def test_csv_given_as_the_fleet_file_points_to_the_flags(save):
    assert "--nodes or --workloads" in refusal(save("n.csv", "name,cpu\na,1"))


def test_doubtful_memory_warns_once_for_each_kind_and_file(save):
    sizes = ["0", "512m", "256m", "64", "128", "1073741824"]
    rows = [f"- {{name: w{size}, requests: {{memory: {size}}}}}" for size in sizes]
    file, table = save("f.yaml", "\n".join(["workloads:", *rows])), save("n.csv", "name,memory\na,64\nb,32")
    warnings = []
    read_fleet(file, [table], warn=warnings.append)
    assert warnings == [
        "f.yaml:3: workloads[1].requests: memory: 512m is in thousandths of a byte; did you mean 512Mi?",
        "f.yaml:5: workloads[3].requests: memory: 64 has no unit, so it is bytes; did you mean 64Mi or 64Gi?",
        "n.csv:2: column memory: 64 has no unit, so it is bytes; did you mean 64Mi or 64Gi?",
    ]


def fleet_full_of(text):
    node = {"name": text, "capacity": {"memory": "1Gi"}, "labels": {text: text, "a": ""}, "traits": [text]}
    workload = {
        "name": text,
        "requests": {"gpu": 0.46},
        "reserved": {},
        "selector": {"a": text, "b": [text]},
        "createdAt": "2026-01-01T00:00:00.5+05:30",
    }
    step = {"name": text, "params": {"a": text, "b": 1.0, "c": 1, "d": True, "e": 1e-9}}
    policy = {"detectors": [step], "moves": {"coolDown": "90s"}}
    return convert({"nodes": [node], "workloads": [workload], "policy": policy}, FleetFile)


AWKWARD = [
    "no",
    "1.10",
    "1e3",
    "null",
    "~",
    "<<",
    "true",
    "*a",
    "a: b",
    " a ",
    "a\r\nb",
    "\x85",
    "\ufeff",
    "\0",
]


@pytest.mark.parametrize("form", ["yaml", "json"])
@settings(suppress_health_check=[HealthCheck.function_scoped_fixture], deadline=None)
@given(text=st.sampled_from(AWKWARD) | st.text(min_size=1))
@example(text="é " * 256)
def test_written_fleet_reads_back_equal(save, form, text):
    fleet = fleet_full_of(text)
    assert read_fleet(save(f"f.{form}", write_fleet(fleet, form).encode()), warn=pytest.fail) == fleet


@pytest.mark.parametrize("text", AWKWARD)
def test_written_yaml_means_the_same_to_other_readers(text):
    fleet = fleet_full_of(text)
    assert yaml.safe_load(write_fleet(fleet, "yaml")) == to_builtins(fleet)


def test_name_is_written_first():
    fleet = convert({"nodes": [{"name": "n1", "capacity": {"cpu": 4, "memory": "8Gi"}}]}, FleetFile)
    assert write_fleet(fleet, "yaml") == "nodes:\n- name: n1\n  capacity: {cpu: 4, memory: 8Gi}\n"
    assert write_fleet(fleet, "json").split()[4] == '"name":'
