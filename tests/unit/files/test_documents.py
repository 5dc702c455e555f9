from datetime import UTC, datetime, timedelta
from typing import Literal

import pytest

from dunnage.files.documents import read_document
from dunnage.files.errors import BadFile
from dunnage_schemas.base import Schema
from dunnage_schemas.fleetfile import FleetFile
from dunnage_schemas.model import Node, Workload
from dunnage_schemas.policy import Policy, Step
from dunnage_schemas.quantities import Duration


class Fleet(Schema, frozen=True, kw_only=True):
    modes: dict[str, Literal["off", "observe", "act"]] = {}
    stale_after: Duration | None = None
    policy: Policy = Policy()


class Settings(Schema, frozen=True, kw_only=True):
    fleets: dict[str, Fleet] = {}


def refusal(path, kind=FleetFile, **options):
    with pytest.raises(BadFile) as caught:
        read_document(path, kind, **options)
    return str(caught.value)


@pytest.mark.parametrize("typed", ["1.10", "010", "no", "true", "1e3", "0x1F", "2026-01-01", "1:30"])
def test_unquoted_text_stays_as_typed(save, typed):
    content = f"name: {typed}\ncapacity: {{}}\nlabels:\n  {typed}: {typed}\ntraits:\n- {typed}"
    node = read_document(save("n.yaml", content), Node)
    assert (node.name, node.labels, node.traits) == (typed, {typed: typed}, (typed,))


def test_json_numbers_and_booleans_stay_as_typed_where_text_is_expected(save):
    path = save("w.json", '{"name": 7, "requests": {}, "selector": {"a": 1.10, "b": [true, 1e3]}}')
    workload = read_document(path, Workload)
    assert (workload.name, workload.selector) == ("7", {"a": "1.10", "b": ("true", "1e3")})


def test_off_is_a_mode_and_a_named_fleet_may_be_empty(save):
    path = save("s.yaml", "fleets:\n  a: {modes: {descheduler: off}, staleAfter: 010}\n  b:\n")
    expected = Fleet(modes={"descheduler": "off"}, stale_after=Duration(seconds=10))
    assert read_document(path, Settings).fleets == {"a": expected, "b": Fleet()}


def test_numbers_are_decimal_and_quantities_exact(save):
    path = save("w.yaml", "{name: w, requests: {cpu: 010, memory: 1e9}, priority: 010, migratable: yes}")
    workload = read_document(path, Workload)
    assert dict(workload.requests) == {"cpu": 10_000, "memory": 10**9}
    assert (workload.priority, workload.migratable) == (10, True)


def test_parameter_of_several_types_is_read_as_json_would(save):
    path = save("s.yaml", "{name: s, params: {a: true, b: 2, c: 0.5, d: '2', e: no, f: [1]}}")
    params = read_document(path, Step).params
    assert repr(params) == repr({"a": True, "b": 2, "c": 0.5, "d": "2", "e": "no", "f": ("1",)})


@pytest.mark.parametrize(
    ("typed", "hours"),
    [
        ("2026-01-02", 0),
        ("2026-01-02 8:00", 8),
        ("2026-01-02T08:00:00Z", 8),
        ("2026-01-02T08:00:00+02:00", 6),
    ],
)
def test_created_at_takes_a_date_or_a_time(save, typed, hours):
    workload = read_document(save("w.yaml", f"name: w\nrequests: {{}}\ncreatedAt: {typed}"), Workload)
    assert workload.created_at == datetime(2026, 1, 2, tzinfo=UTC) + timedelta(hours=hours)


def test_empty_value_means_absent(save):
    node = read_document(save("n.yaml", "name: n\ncapacity: {}\nlabels:\nready:\npool: null"), Node)
    assert (node.labels, node.ready, node.pool) == ({}, True, None)


@pytest.mark.parametrize(("name", "content"), [("s.yaml", ""), ("s.yaml", "# a\n---\n"), ("s.json", " \n")])
def test_empty_file_is_an_empty_map(save, name, content):
    with pytest.warns(UserWarning, match="is empty"):
        assert read_document(save(name, content), Settings) == Settings()


def test_merged_keys_yield_to_own_keys_and_to_earlier_merges(save):
    content = """
        nodes:
          - &a {name: a, capacity: {cpu: 1}, pool: first}
          - &b {name: b, capacity: {cpu: 2}, pool: second, keep: true}
          - {name: c, <<: [*a, *b]}
    """
    node = read_document(save("f.yaml", content), FleetFile).nodes[2]
    assert (node.name, node.capacity["cpu"], node.pool, node.keep) == ("c", 1000, "first", True)


@pytest.mark.parametrize(
    ("lines", "message"),
    [
        ("capacity:\n    cpu: 1\n    memory: 64Qi", "6: nodes[1].capacity: memory: '64Qi' is not a quantity"),
        ("capacity:\n    cpu:", "5: nodes[1].capacity: cpu: expected a quantity, found nothing"),
        ("capacty: {}", "4: nodes[1]: unknown key 'capacty'; did you mean 'capacity'?"),
        ("name: c", "4: nodes[1]: the key 'name' appears twice"),
        ("ready: true", "3: nodes[1]: capacity is missing"),
        ("ready: maybe", "4: nodes[1].ready: expected true or false, found 'maybe'"),
        ("traits: A", "4: nodes[1].traits: expected a list, found 'A'"),
        ("labels: {zone:a}", "4: nodes[1].labels.zone:a: expected text, found nothing"),
        ("devices: {gpu: 1.5}", "4: nodes[1].devices.gpu: expected a whole number, found '1.5'"),
        ("overcommit: {cpu: .nan}", "4: nodes[1].overcommit.cpu: expected a number"),
        ("overcommit: {cpu: 0}", "4: nodes[1].overcommit.cpu: 0 is out of range; it must be at least 0.001"),
        ("devices: {a: 1, b: 1025}", "4: nodes[1].devices.b: 1025 is out of range; it must be at most 1024"),
        ("taints:\n  - key: a\n  - key: ''", "6: nodes[1].taints[1].key: must not be empty"),
        (f"pool: {'p' * 513}", "4: nodes[1].pool: has 513 characters; it must have at most 512"),
        ("taints:\n  - value: v", "5: nodes[1].taints[0]: key is missing"),
        ("version: 1e30", "4: nodes[1].version: 1E+30 does not fit in 64 bits"),
        ("capacity: {gpu: 1}\n  devices: {gpu: 1}", "3: nodes[1]: gpu is under both capacity and devices"),
        ("pool: !env POOL", "4: nodes[1]: the tag !env is not supported"),
        ("pool: {{ pool }}", "4: nodes[1].pool: a key must be text"),
        ("labels: &x {a: *x}", "4: nodes[1].labels: the alias *x has no complete anchor"),
        ("labels: {a: b", "4: not valid YAML"),
    ],
)
def test_fault_names_file_line_path_and_cause(save, lines, message):
    path = save("f.yaml", f"nodes:\n- {{name: a, capacity: {{}}}}\n- name: b\n  {lines}\n")
    assert refusal(path).startswith(f"f.yaml:{message}")


def test_wrong_choice_lists_the_allowed_ones_under_the_real_keys(save):
    path = save("s.yaml", "fleets:\n  prod:\n    modes:\n      packleft: Act")
    assert refusal(path, Settings) == (
        "s.yaml:4: fleets.prod.modes.packleft: 'Act' is not one of act, observe, off; did you mean 'act'?"
    )


@pytest.mark.parametrize(
    ("entry", "message"),
    [
        ('"ready": 3', "3: nodes[0].ready: expected true or false, found '3'"),
        ('"name": "b"', "3: nodes[0]: the key 'name' appears twice"),
        ('"pool": "a", "pool": "\\u003a"', "3: nodes[0]: the key 'pool' appears twice"),
        ('"ready": tru', "3: not valid JSON"),
    ],
)
def test_json_fault_has_a_line_too(save, entry, message):
    path = save("f.json", f'{{"nodes": [\n\t{{"name": "\\ud83d\\ude00:", "capacity": {{}},\n{entry} }}\n]}}')
    assert refusal(path).startswith(f"f.json:{message}")


def test_json_true_is_no_quantity_even_after_a_one(save):
    nodes = '{"name": "a", "capacity": {"cpu": 1}}, {"name": "b", "capacity": {"cpu": true}}'
    assert "nodes[1].capacity: cpu: 'true' is not" in refusal(save("f.json", f'{{"nodes": [{nodes}]}}'))


@pytest.mark.parametrize(
    ("written", "line"),
    [("fleets.eu.prod.policy.detectors[1]", 7), ("fleets.eu.prod.policy.pipeline", 4), ("fleets.eu", 2)],
)
def test_callers_fault_gets_the_line_of_the_nearest_written_value(save, written, line):
    content = """
        fleets:
          eu: {}
          eu.prod:
            policy:
              detectors:
                - name: a
                - name: b
    """
    message = refusal(save("s.yaml", content), Settings, check=lambda _: [(written, "wrong"), ("x", "later")])
    assert message == f"s.yaml:{line}: {written}: wrong"


def test_second_document_is_refused(save):
    assert refusal(save("s.yaml", "{}\n---\n{}"), Settings).startswith("s.yaml:3: a second document")


def test_aliases_that_multiply_are_refused(save):
    levels = [f"k{n}: &k{n} [{', '.join([f'*k{n - 1}'] * 10)}]" for n in range(1, 20)]
    assert "aliases expand to more than" in refusal(save("f.yaml", "\n".join(["k0: &k0 x", *levels])))


@pytest.mark.parametrize("name", ["f.yaml", "f.json"])
def test_deep_nesting_is_refused(save, name):
    assert "nested more than 64 levels" in refusal(save(name, "[" * 100_000 + "]" * 100_000))
