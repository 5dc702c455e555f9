"""A node's start-up taints are reported for a moment after they have gone."""

import pytest

from dunnage.platforms.kubernetes.watch.startup_taints import HEAD_START_SECONDS, StartupTaints
from tests.support.fleets import node

STARTING = node("n", taints=[{"key": "example.com/starting"}])


def test_a_lost_taint_is_reported_until_the_head_start_is_over_however_often_the_node_changes():
    now = 0
    openings = StartupTaints(lambda: now)
    reported = openings.as_reported(STARTING, node("n"))
    now = HEAD_START_SECONDS / 2
    reported = openings.as_reported(reported, node("n", cpu=20))
    assert (reported.taints, reported.capacity["cpu"]) == (STARTING.taints, 20_000)
    assert (openings.due(), openings.seconds_left()) == ([], HEAD_START_SECONDS / 2)
    now = HEAD_START_SECONDS
    assert openings.due() == ["n"]
    assert openings.as_reported(reported, node("n")) == node("n")
    assert (openings.due(), openings.seconds_left()) == ([], None)


@pytest.mark.parametrize(
    "old",
    [
        None,
        node("n", taints=[{"key": "node.kubernetes.io/unschedulable"}]),
        node("n", taints=[{"key": "k", "effect": "NoExecute"}]),
        node("n", taints=[{"key": "k"}], uid="of-a-namesake"),
    ],
)
def test_a_cordon_or_a_taint_that_evicts_or_a_namesakes_taint_goes_at_once(old):
    openings = StartupTaints()
    assert (openings.as_reported(old, node("n")), openings.seconds_left()) == (node("n"), None)
