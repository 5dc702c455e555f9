"""What `maintain --run` does and says when it stops halfway."""

import asyncio
import shlex
from types import SimpleNamespace

import pytest

from dunnage.cli.base.errors import Failure
from dunnage.cli.support.hooks import Hooks
from dunnage.cli.support.maintenance_run import MaintenanceRun
from dunnage.engine.rules.maintenance import at_stage
from dunnage_schemas.inbound import MaintenanceRequest
from tests.support.fleets import Fleet, node, nodes, vm, workload


def wave_of_two(*more):
    fleet = Fleet(nodes(2, labels={"rack": "a"}), node("other"), *more)
    fleet.see(MaintenanceRequest(key="rack", value="a", at_once=2))
    fleet.maintain()
    fleet.maintain()
    return fleet


def follow(fleet, hooks):
    async def until(_):
        return fleet.state

    async def publish(events):
        fleet.see(events)

    mirror = SimpleNamespace(state=fleet.state, until=until, follow=asyncio.Event().wait)
    handle = SimpleNamespace(name="test", mirror=mirror, inbox=SimpleNamespace(publish=publish))
    return asyncio.create_task(MaintenanceRun(handle, "rack=a", hooks).follow())


async def interrupt(task):
    await asyncio.sleep(0)
    task.cancel()
    await asyncio.wait([task])
    assert task.cancelled()


async def test_ctrl_c_waits_for_the_hooks_and_names_the_hosts_that_stay_closed(capsys):
    fleet, hooks = wave_of_two(), Hooks(shlex.join(["sh", "-c", "sleep 0.05; test $0 = n1"]))
    await interrupt(follow(fleet, hooks))
    assert (hooks.running, at_stage(fleet.state, "returning")) == ({}, ["n1"])
    assert [line[:2] for line in capsys.readouterr().out.splitlines() if "stays closed" in line] == ["n2"]


async def test_a_failure_names_the_other_hosts_of_the_wave_too():
    with pytest.raises(Failure) as failure:
        await follow(wave_of_two(vm("slow", 1, "n2")), Hooks("false"))
    assert failure.value.args[1:3] == ("the command exited with 1 for n1", "the command was not run for n2")


async def test_a_host_that_is_no_longer_empty_gets_no_hook_and_the_command_says_so(capsys):
    fleet, hooks = wave_of_two(), Hooks("true")
    fleet.see(workload("stray", on="n2"))
    await interrupt(follow(fleet, hooks))
    assert at_stage(fleet.state, "out") == ["n2"]
    assert "Waiting for n2: a workload has come to it" in capsys.readouterr().out
