"""What `pack` prefers once it knows the fleet's mix of workloads, and how it learns that."""

from random import Random

import numpy as np
import pytest
from msgspec.structs import replace

from dunnage.engine.model.shape import shape_of
from dunnage.engine.scoring.node_rows import EVERY_ROW
from dunnage.engine.scoring.steps.fragmentation import Fragmentation
from dunnage.engine.usage.expected_fill import device_fill
from dunnage.engine.usage.sample import Sample, ticket_of
from dunnage.engine.usage.workload_profile import Profiles, WorkloadProfiles
from dunnage_schemas.inbound import WorkloadRemoval
from dunnage_schemas.quantities import MAX_AMOUNT, Resources
from tests.support import fragmentation, reference
from tests.support.fleets import Fleet, node, nodes, workload


def explained(fleet, newcomer):
    fleet.see(newcomer)
    fleet.schedule()
    return fleet.state.explanations[newcomer.name]


def elsewhere(count, prefix="old", **fields):
    """Workloads that only teach the profiles, on a node that takes no more."""
    host = node("closed", cpu=10_000, memory="100Ti", gpu=200, cordoned=True)
    return [host, *(workload(f"{prefix}{number}", on="closed", **fields) for number in range(count))]


def record(template, **fields):
    return replace(Fleet(template).state.workloads[template.name], **fields)


def lopsided_vm_hosts():
    return [
        node("short-of-cpu", cpu=16, memory="64Gi"),
        workload("a", cpu=12, memory="32Gi", on="short-of-cpu"),
        node("short-of-memory", cpu=16, memory="64Gi"),
        workload("b", cpu=2, memory="40Gi", on="short-of-memory"),
    ]


def test_a_vm_goes_where_it_leaves_cpu_and_memory_in_the_proportion_that_the_fleet_asks_for():
    fleet = Fleet(lopsided_vm_hosts(), elsewhere(100, cpu=2, memory="8Gi"))
    explanation = explained(fleet, workload("w", cpu=4, memory="4Gi"))
    assert explanation.winner.node == "short-of-memory"
    assert explanation.winner.scores["fragmentation"] > 0.25


def test_a_vm_leaves_a_gap_that_other_vms_fit():
    fleet = Fleet(
        [node(name, cpu=32) for name in "ab"],
        workload("on-a", cpu=16, on="a"),
        workload("on-b", cpu=10, on="b"),
        elsewhere(100, cpu=16),
    )
    assert explained(fleet, workload("w", cpu=6)).winner.node == "b"


@pytest.mark.parametrize("size", ["1m", "4000001m", MAX_AMOUNT // 1000])
def test_a_mix_of_extreme_sizes_still_ranks_nodes(size):
    odd = elsewhere(50, "odd", cpu=size, memory=MAX_AMOUNT, overcommit={"cpu": 1.5})
    fleet = Fleet(node("a"), odd, elsewhere(50, cpu=size), elsewhere(3, "share", cpu=size, gpu=0.001))
    fleet.see(node("b", gpu=1))
    assert explained(fleet, workload("plain")).winner.node == "a"
    assert explained(fleet, workload("w", gpu=0.5)).winner.node == "b"


def test_a_few_workloads_are_packed_by_fullness_alone():
    explanation = explained(Fleet(lopsided_vm_hosts()), workload("w", cpu=4, memory="4Gi"))
    assert (explanation.winner.node, list(explanation.winner.scores)) == ("short-of-cpu", ["fullness"])


def test_the_cpu_that_a_free_gpu_needs_is_left_to_it():
    fleet = Fleet(node("a", cpu=8, gpu=2), node("b", cpu=32, gpu=2), elsewhere(10, cpu=4, gpu=1))
    assert explained(fleet, workload("w", cpu=8, gpu=1)).winner.node == "b"


def test_a_share_leaves_a_gap_that_other_shares_fit():
    fleet = Fleet(
        [node(name, cpu=100, gpu=1) for name in "ab"],
        workload("on-a", gpu=0.5, on="a"),
        workload("on-b", gpu=0.2, on="b"),
        elsewhere(40, gpu=0.5),
    )
    assert explained(fleet, workload("w", gpu=0.3)).winner.node == "b"


def test_a_gap_does_not_count_on_shares_that_fit_beside_large_ones():
    large, small = elsewhere(40, "large", gpu=0.8), elsewhere(10, "small", gpu=0.1)
    (profile,) = Fleet(small, large).state.accounts.profiles.current().of_devices
    assert device_fill(profile.sizes)[[300, 900]].tolist() == [0, 800]


@pytest.mark.parametrize(
    "constraint",
    [
        {"selector": {"model": "x"}},
        {"traits": ["X"]},
        {"nodeAffinity": [{"anyOf": [[{"key": "model", "values": ["x"]}]]}]},
    ],
)
def test_a_workload_that_can_go_anywhere_leaves_the_nodes_that_others_are_bound_to(constraint):
    wanted = node("a", gpu=1, labels={"model": "x"}, traits=["X"])
    fleet = Fleet(wanted, node("b", gpu=2), elsewhere(20, gpu=1, **constraint))
    assert explained(fleet, workload("w", gpu=1)).winner.node == "b"


def test_empty_nodes_stay_empty_while_used_ones_have_room():
    fleet = Fleet(nodes(40, cpu=16, memory="64Gi"))
    sizes = Random(0).choices([1, 2, 4], k=100)
    fleet.see([workload(f"w{n}", cpu=size, memory=f"{4 * size}Gi") for n, size in enumerate(sizes)])
    fleet.schedule()
    assert len(set(fleet.where().values())) == -(-sum(sizes) // 16)


def test_a_preference_outweighs_any_stranding():
    fleet = Fleet(
        node("a", cpu=64, gpu=64),
        node("b", cpu=1000, gpu=1, taints=[{"key": "k", "effect": "PreferNoSchedule"}]),
        elsewhere(10, gpu=1),
    )
    winner = explained(fleet, workload("w", cpu=64, gpu=1)).winner
    assert winner.node == "a"
    assert -0.5 < winner.scores["fragmentation"] < -0.49


def test_waiting_workloads_and_daemons_teach_nothing():
    fleet = Fleet([workload(f"w{n}") for n in range(100)], elsewhere(100, daemon=True))
    assert fleet.state.accounts.profiles.current() == Profiles()


def mixed_workload(chance, name):
    gpu = chance.choice([None, None, None, None, 0.1, 0.25, 0.3, 0.5, 0.65, 1, 2])
    selector = chance.choice([{}, {}, {"zone": "a"}])
    return workload(
        name, chance.choice([1, 1.5, 4]), f"{chance.choice([1, 4, 16])}Gi", gpu, selector=selector
    )


def test_scores_agree_with_a_plain_reference_whichever_rows_are_asked_for():
    chance = Random(0)
    hosts = [
        node(f"n{n}", 48, f"{chance.choice([128, 256])}Gi", n % 3 * 4 or None, labels={"zone": "ab"[n % 2]})
        for n in range(12)
    ]
    state = (fleet := Fleet(hosts)).state
    for batch in range(15):
        fleet.see([mixed_workload(chance, f"w{batch}-{n}") for n in range(10)])
        fleet.schedule()
        probe = record(mixed_workload(chance, "probe"))
        ranking = state.pipeline.rank(shape := shape_of(probe))
        totals = dict(zip(map(state.columns.name, ranking.rows), ranking.totals, strict=True))
        assert totals == pytest.approx(reference.rank(state, probe)[1], abs=1e-8)
        together = Fragmentation().scores(state.columns, shape, EVERY_ROW)
        for row in ranking.rows:
            for rows in (np.array([row]), slice(row, row + 1)):
                assert Fragmentation().scores(state.columns, shape, rows).tolist() == [together[row]]
    assert all(state.accounts.profiles.current())


def many(count):
    """Running workloads, hardly any two of one size."""
    chance, template = Random(0), record(workload("w", on="n"))
    return [
        replace(
            template,
            name=f"w{n}",
            arrival=n,
            requests=Resources({"cpu": chance.randint(1, 8000), "memory": chance.getrandbits(34)}),
        )
        for n in range(count)
    ]


def test_the_sample_is_bounded_and_depends_only_on_which_workloads_there_are():
    everyone, members = many(30_000), set()
    sample = Sample(lambda one, sign: (members.add if sign > 0 else members.remove)(one.name))
    for one in Random(1).sample(everyone, len(everyone)):
        sample.enter(one, 1)
    for one in everyone[::3]:
        sample.enter(one, -1)
    del everyone[::3]
    assert sample.settle()
    assert members == {one.name for one in fragmentation.sample(everyone)}
    assert 500 < len(members) < 5000


def test_the_mix_seldom_changes_as_a_fleet_grows_and_turns_over():
    workloads, everyone, changes = {}, many(20_000), 0
    profiles = WorkloadProfiles(workloads)
    last = profiles.current()
    for number, one in enumerate(everyone):
        profiles.enter(workloads.setdefault(one.name, one), 1)
        if number >= 10_000:
            profiles.enter(workloads.pop(everyone[number - 10_000].name), -1)
        changes += profiles.current() != last
        last = profiles.current()
    assert 0 < changes < 100
    assert last == WorkloadProfiles(workloads).current()


def test_the_mix_is_learned_anew_when_all_that_were_kept_for_the_sample_have_left():
    workloads = {one.name: one for one in many(20_000)}
    profiles = WorkloadProfiles(workloads)
    assert profiles.current().of_cpu
    for name in sorted(workloads, key=ticket_of)[:-100]:
        profiles.enter(workloads.pop(name), -1)
    assert profiles.current().of_cpu
    assert profiles.current() == WorkloadProfiles(workloads).current()


def test_a_kind_of_device_is_forgotten_with_its_last_user_and_learned_again_from_the_next():
    fleet = Fleet(elsewhere(1, gpu=1))
    profiles = fleet.state.accounts.profiles
    learned = profiles.current()
    fleet.see(WorkloadRemoval(name="old0"))
    assert (profiles.current(), profiles._kinds, profiles._known) == (Profiles(), {}, {})
    fleet.see(elsewhere(1, gpu=1))
    assert profiles.current() == learned != Profiles()
