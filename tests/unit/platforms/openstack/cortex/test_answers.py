"""What Nova is answered: pipelines, weights, options, intents, and requests that are at fault."""

import json
from contextlib import suppress
from copy import deepcopy
from math import tanh

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from dunnage.platforms.openstack.cortex.request import Malformed, read_request
from dunnage_schemas.codec import decode, encode
from dunnage_schemas.inbound import NodeRemoval
from dunnage_schemas.proposals import Proposal, Request
from tests.support.cortex import (
    GENERAL,
    KVM,
    Region,
    binpack,
    group,
    host,
    hosts,
    manifest,
    request,
    server,
    step,
    wrapped,
)
from tests.support.fleets import node, policy

DATA = "nova_object.data"
HANA = {"trait:CUSTOM_HANA_EXCLUSIVE_HOST": "required"}
VMWARE = {"capabilities:hypervisor_type": "VMware vCenter Server"}


def intent(name, **hints):
    return {"hints": {"_nova_check_type": name} | hints}


@pytest.mark.parametrize(
    ("specs", "pipeline"),
    [
        (KVM, GENERAL),
        ({"capabilities:hypervisor_type": "ch", "trait:CUSTOM_HANA_EXCLUSIVE_HOST": "forbidden"}, GENERAL),
        (KVM | HANA, "kvm-hana-bin-packing"),
        (VMWARE, "vmware-general-purpose-load-balancing"),
        (VMWARE | HANA, "vmware-hana-bin-packing"),
        ({"capabilities:hypervisor_type": "xen"}, "pack"),
        ({}, "pack"),
    ],
)
def test_pipeline_is_inferred_from_the_flavor(specs, pipeline):
    purposes = "general-purpose-load-balancing", "hana-bin-packing"
    region = Region(host("a")).load(*(manifest(f"{a}-{b}") for a in ("kvm", "vmware") for b in purposes))
    region.ask("a", specs=specs)
    assert region.state.explanations["new"].pipeline == pipeline


def test_fleets_pipeline_stands_in_for_a_usual_one_but_not_for_any_other():
    region = Region(hosts("a b"), server("x", "a"), policy(pipeline="spread"))
    assert region.peek("a b", specs=KVM) == region.peek("a b", pipeline=GENERAL) == "b a"
    assert (region.peek("a b", pipeline="pack"), region.peek("a b", pipeline="")) == ("a b", "b a")
    with pytest.raises(
        Malformed, match="pipeline: there is no pipeline named 'sprad'; did you mean 'spread'"
    ):
        region.peek("a b", pipeline="sprad")


def test_total_is_the_tanh_of_the_incoming_weight_and_of_each_step():
    region = Region(hosts("a b"), server("x", "a", gb=31)).using(weighers=[binpack(0.5)])
    assert region.peek({"a": 0, "b": 0.2}) == "a b"
    assert region.ask({"a": 0, "b": 0.3}) == "b a"
    winner = region.state.explanations["new"].winner
    assert winner.scores == pytest.approx({"incoming": tanh(0.3), "kvm_binpack": tanh(1 / 64) / 2}, abs=1e-6)


def test_without_weighers_the_incoming_order_stands():
    region = Region(hosts("a b c")).using()
    assert region.peek({"a": 50, "b": 70, "c": 60}) == "b c a"
    assert region.peek("c a b") == "c a b"


def test_ties_break_the_same_way_whatever_the_order_of_the_offer():
    region = Region(hosts("a b c"))
    assert region.peek("c a b") == region.peek("b c a") == "a b c"


@pytest.mark.parametrize(("limited", "order"), [(True, "b a"), (False, "c b a")])
def test_ignore_preselection_gathers_every_host_at_weight_zero(limited, order):
    region = Region(hosts("a b c"), server("x", "b"), server("y", "c", gb=2), novaLimitHostsToRequest=limited)
    assert region.using(ignorePreselection=True, weighers=[binpack()]).ask({"a": 9, "b": -9}) == order
    assert region.held() == {"new": order[0]}


def test_unknown_hosts_come_last_in_novas_order_and_are_never_held():
    region = Region(hosts("a b"))
    assert region.ask({"x": 8, "y": 9, "b": 0, "a": 0}) == "a b y x"
    assert (region.ask("x", "second"), region.held()) == ("x", {"new": "a"})
    assert region.peek("x y a", ignore_hosts=["x"]) == "a y"


@pytest.mark.parametrize(
    "tenant_filter",
    [
        step("filter_allowed_projects"),
        step("filter_aggregate_metadata"),
        step("filter_external_customer", domainNamePrefixes=["ext-"]),
    ],
)
def test_unknown_hosts_are_left_out_where_there_are_tenant_filters(tenant_filter):
    assert Region(host("a")).using(filters=[tenant_filter]).peek("x a") == "a"


def test_answer_is_empty_when_nothing_fits_and_says_why():
    region = Region(host("a", 2), host("b", 3))
    assert (region.ask("a b", vcpus=4), region.ask("", "other")) == ("", "")
    assert "2 short of cpu; the nearest, b, lacks" in region.state.explanations["new"].reason


def test_what_the_fleet_says_nothing_of_is_left_to_nova():
    specs = KVM | {"resources:VGPU": "1", "hw:cpu_policy": "dedicated"}
    region = Region(node("a", 4), node("b", 1))
    assert region.ask("a b", vcpus=2, specs=specs, availability_zone="east") == "a"
    assert region.state.workloads["new"].requests.written() == {"cpu": 2}


def test_label_counts_for_just_as_long_as_some_node_has_it():
    region, answers = Region(host("a")), []
    for event in ([], host("b", labels={"zone": "west"}), NodeRemoval(name="b")):
        region.see(event)
        answers.append(region.peek("a", availability_zone="east"))
    assert answers == ["a", "", "a"]


def test_disk_counts_where_hosts_state_it_unless_the_root_is_a_volume():
    region = Region(node("a", capacity={"cpu": 4, "memory": "8Gi", "disk": "5Gi"}))
    assert (region.peek("a"), region.peek("a", is_bfv=True)) == ("", "a")


def test_pack_left_ranks_use_before_avoid_before_deny_and_vetoes_none():
    loads = server("x", "c", 8), server("y", "b", 4)
    region = Region(hosts("a b c"), *loads, policy(pipeline="spread", packLeft={}))
    assert region.peek("a b c") == "a b c"
    region.pack_left()
    assert region.peek("a b c") == region.using().peek({"a": 9, "b": 5, "c": 0}) == "c b a"


def test_max_candidates_cuts_the_answer():
    assert Region(hosts("a b c")).ask("x c b a", options={"max_candidates": 2}) == "a b"


@pytest.mark.parametrize(
    ("options", "logged"),
    [
        ({}, ["hold.taken"]),
        ({"read_only": True}, []),
        ({"skip_inflight": True}, ["offer.answered"]),
        ({"skip_inflight": True, "skip_history": True}, []),
        ({"assume_empty_hosts": True}, ["offer.answered"]),
        ({"read_only": None, "lock_reservations": True}, ["hold.taken"]),
    ],
)
def test_options_decide_what_is_held_and_logged(options, logged):
    region = Region(host("a"))
    region.facts.clear()
    assert (region.ask("a", options=options), [fact.TYPE for fact in region.facts]) == ("a", logged)


def test_assume_empty_hosts_judges_room_as_if_nothing_ran():
    region = Region(host("a"), host("b", 2), server("x", "a", 16))
    assert (region.ask("a b", vcpus=4), region.ask("a b", vcpus=4, options={"assume_empty_hosts": True})) == (
        "",
        "a",
    )


def test_observing_returns_novas_order_holds_nothing_and_logs_its_choice():
    region = Region(host("a"), host("b", ready=False), host("c"), server("x", "c"))
    assert (region.ask("b x a c", acting=False), region.held()) == ("b x a c", {})
    (fact,) = region.logged("offer.answered")
    assert (fact.proposed, fact.decision.winner.node) == (True, "c")


@pytest.mark.parametrize(("k", "firsts"), [(3, "abc"), (2, "ab"), (0, "a")])
def test_evacuations_shuffle_the_best_hosts_and_hold_the_one_drawn(k, firsts):
    region, drawn = Region(hosts("a b c d e"), evacuationShuffleK=k).using(), set()
    for _ in range(30):
        order = region.ask("a b c d e", **intent("evacuate")).split()
        assert (order[3:], region.held()) == (["d", "e"], {"new": order[0]})
        drawn.add(order[0])
    assert (drawn, region.peek("a b c d e")) == (set(firsts), "a b c d e")


@pytest.mark.parametrize(
    ("asked", "purpose"),
    [
        (intent("rebuild"), "a rebuild"),
        (intent("resize"), "a resize"),
        (intent("live_migrate"), "a live migration"),
        (intent("evacuate"), "an evacuation"),
        ({"scheduler_hints": {"_nova_check_type": "evacuate"}}, "an evacuation"),
        (intent("something else"), "a new server"),
        ({"scheduler_hints": None}, "a new server"),
        ({"server": "x", "ignore_hosts": ["a"]}, "a live migration"),
        ({"server": "x", "vcpus": 2}, "a resize"),
        ({"server": "y", "ignore_hosts": ["down"]}, "an evacuation"),
    ],
)
def test_intent_comes_from_the_hint_or_else_from_what_we_know(asked, purpose):
    region = Region(hosts("a b"), host("down", ready=False), server("x", "a"), server("y", "down"))
    region.ask("a b", options={"skip_inflight": True}, **asked)
    assert region.logged("offer.answered")[0].decision.reason.startswith(f"for {purpose},")


def test_rebuild_stays_on_its_host_even_if_that_is_full_and_disabled():
    region = Region(host("a", 1, cordoned=True), host("b"), server("x", "a"))
    assert (region.ask("b a", "x", **intent("rebuild")), region.held()) == ("a", {})
    assert region.ask("a", "unseen", force_hosts=["a"], **intent("rebuild")) == "a"


def test_hint_of_a_rebuild_gets_no_new_server_past_a_tenant_filter():
    region = Region(host("a", labels={"allowed_projects": "red"}), host("b"))
    assert region.using(filters=[step("filter_allowed_projects")]).ask("a b x", **intent("rebuild")) == "b"


@pytest.mark.parametrize("hints", [{"_nova_check_type": "rebuild"}, {"source_host": "a"}])
def test_hints_get_no_new_server_past_its_group_or_onto_a_full_host(hints):
    region = Region(hosts("a b"), host("full", 1), server("x", "full"))
    assert region.peek("a b", hints=hints, instance_group=group("affinity", "y", hosts=["a"])) == "a"
    assert region.peek("a b", hints=hints, instance_group=group("anti-affinity", "y", hosts=["a"])) == "b"
    assert (region.ask("full a", hints=hints), region.held()) == ("a", {"new": "a"})


@pytest.mark.parametrize(
    ("kind", "member_on", "order"),
    [
        ("affinity", "a", "a"),
        ("affinity", "x", "x"),
        ("affinity", None, "a x y"),
        ("anti-affinity", "x", "a y"),
        ("soft-anti-affinity", "x", "a x y"),
    ],
)
def test_unknown_hosts_are_left_out_where_they_would_break_a_group(kind, member_on, order):
    region = Region(host("a"), server("member", member_on))
    assert region.peek("x y a", instance_group=group(kind, "member")) == order


def changed(path, value):
    body = inner = request("a b")
    *above, last = path.replace("DATA", "\0").split(".")
    for key in above:
        inner = inner[int(key) if key.isdigit() else key.replace("\0", DATA)]
    if value is ...:
        del inner[last.replace("\0", DATA)]
    else:
        inner[last] = value
    return json.dumps(body).encode()


@pytest.mark.parametrize(
    ("body", "field"),
    [
        (b"", ""),
        (b"{", ""),
        (b"[]", ""),
        (b'{"spec": "\xff"}', "spec"),
        (changed("spec", ...), "spec"),
        (changed("spec.DATA", ...), f"spec.{DATA}"),
        (changed("spec.DATA.flavor", None), f"spec.{DATA}.flavor"),
        (changed("spec.DATA.flavor.DATA.vcpus", "two"), f"spec.{DATA}.flavor.{DATA}.vcpus"),
        (changed("spec.DATA.flavor.DATA.memory_mb", -1), f"spec.{DATA}.flavor.{DATA}.memory_mb"),
        (changed("hosts", "a"), "hosts"),
        (changed("hosts.1.host", ...), "hosts[1].host"),
        (changed("weights.b", ...), "weights"),
        (changed("weights.c", 1), "weights"),
        (changed("weights.a", "high"), "weights[...]"),
        (changed("options", {"max_candidates": -1}), "options.max_candidates"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_malformed_request_names_the_field_at_fault(body, field):
    with pytest.raises(Malformed) as caught:
        read_request(body)
    assert caught.value.field == field


FULL = request(
    "a b",
    specs=KVM | {"resources:VCPU": "1", "trait:X": "forbidden"},
    image={"img_hv_type": "kvm", "traits_required": []},
    hints={"_nova_check_type": "live_migrate", "source_host": "b", "domain_name": "d"},
    instance_group=group("anti-affinity", "x", hosts=["b"], max_server_per_host=1),
    requested_destination=wrapped("Destination", host="a", aggregates=["g"], forbidden_aggregates=["h"]),
    options={"max_candidates": 1},
)


def paths(tree):
    for key, value in tree.items() if isinstance(tree, dict) else enumerate(tree):
        yield (key,)
        if isinstance(value, dict | list):
            yield from ((key, *rest) for rest in paths(value))


@settings(max_examples=150, derandomize=True, deadline=None)
@given(
    st.sampled_from(list(paths(FULL))),
    st.sampled_from(
        [None, "", "x" * 600, "a.b *", 0, -1, 2**31 - 1, 2**70, 1e308, True, [], [None], [""], {}]
    ),
)
def test_any_value_anywhere_is_answered_or_called_malformed(path, value):
    body = inner = json.loads(json.dumps(FULL))
    for key in path[:-1]:
        inner = inner[key]
    inner[path[-1]] = deepcopy(value)
    region = Region(hosts("a b"), server("x", "b"))
    accept = region.accept
    # The ledger gets a proposal as JSON, and checks its fields then.
    region.accept = lambda proposals: accept(
        list(decode(encode(Request(proposals=tuple(proposals))), Request[Proposal]).proposals)
    )
    with suppress(Malformed):
        assert set(region.answer(body).split()) <= {"a", "b"}
