"""The filters of `get` and of its routes."""

import pytest

from dunnage.files.errors import BadValue
from dunnage.runtime.admin import views
from dunnage.runtime.admin.list_filter import read_filter
from dunnage_schemas.inbound import CordonRequest, DrainRequest
from tests.support.fleets import Fleet, node, vm, workload

STATE = Fleet(
    node("a", labels={"zone": "x", "disk": "fast ssd"}),
    node("b", labels={"zone": "y", "spot": ""}, fault="a pod cannot be read"),
    node("c", ready=False),
    node("d"),
    vm("web", 1, "a", labels={"app": "web"}, project="shop"),
    workload("job"),
    CordonRequest(node="a"),
    DrainRequest(node="d"),
).state


def listed(plural, **given):
    wanted = read_filter(plural, {name: [value] for name, value in given.items()})
    return "".join(record.name for record in wanted.apply(STATE, views.listing(STATE, plural)[0]))


@pytest.mark.parametrize(
    ("selector", "names"),
    [
        ("zone=x", "a"),
        (" zone == x , disk=fast ssd ", "a"),
        ("zone!=x", "bcd"),
        ("zone in (x, y),!spot", "a"),
        ("zone notin (x)", "bcd"),
        ("spot", "b"),
        ("spot=", "b"),
        ("", "abcd"),
    ],
)
def test_selectors_are_read_as_kubectl_reads_them(selector, names):
    assert listed("nodes", selector=selector) == names


@pytest.mark.parametrize(
    ("state", "names"),
    [("ready", "ad"), ("faulty", "b"), ("Not-Ready,faulty", "bc"), ("cordoned", "ad"), ("drained", "d")],
)
def test_a_node_can_be_in_several_states(state, names):
    assert listed("nodes", state=state) == names


def test_all_filters_must_hold():
    assert listed("workloads", node="a", state="running", project="shop", selector="app") == "web"
    assert listed("workloads", node="a", state="pending") == ""


@pytest.mark.parametrize(
    ("given", "words"),
    [
        ({"selector": "zone in x"}, "'zone in x' is not KEY=VALUE"),
        ({"selector": "=x"}, "is not KEY=VALUE"),
        ({"selector": "a" * 5000}, "longer than 4,096"),
        ({"state": "redy"}, "did you mean 'ready'"),
        ({"project": "shop"}, "project is for workloads, not nodes"),
    ],
)
def test_a_bad_filter_is_refused(given, words):
    with pytest.raises(BadValue, match=words):
        listed("nodes", **given)
