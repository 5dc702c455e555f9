"""`maintain` and `drain` on a running fleet."""

import asyncio
import json
import shlex
import sys

import pytest

from dunnage.engine.rules.maintenance import at_stage
from dunnage.engine.state import State
from dunnage.runtime.base.tasks import end
from dunnage.runtime.fleet.handles import Fleet
from dunnage.runtime.fleet.lease import alone
from dunnage_schemas.inbound import MoveFinish
from tests.support.fleets import node, nodes, vm, workload
from tests.support.live import eventually

WORKERS = "ledger", "descheduler"
# Notes its argument and variable, and fails while there is a file that names its node.
HOOK = """
import os, pathlib, sys
folder, node = pathlib.Path(sys.argv[1]), sys.argv[2]
with (folder / "patched").open("a") as log:
    print(node, os.environ["DUNNAGE_NODE"], sep="|", file=log)
sys.exit(3 if (folder / "broken").exists() and (folder / "broken").read_text() == node else 0)
"""


@pytest.fixture
async def stop(live):
    """Starts the workers and a platform whose moves all succeed. It gives a function to stop the workers."""

    async def finish_moves():
        while True:
            moves = (await platform.mirror.until(State.active_moves)).active_moves()
            await platform.inbox.publish([MoveFinish(id=move.id, outcome="succeeded") for move in moves])
            await platform.mirror.until(lambda state, last=moves[-1]: last not in state.active_moves())

    stop, platform = await live.start(*WORKERS), Fleet(live.name, live.nats, live.redis)
    tasks = [asyncio.create_task(work) for work in (platform.mirror.follow(), finish_moves())]
    yield stop
    await end(*tasks)


async def test_a_maintenance_goes_on_after_a_failing_hook_and_a_restart_of_everything(live, stop, tmp_path):
    names = ["h1", "h2", "h3", "h4; touch $HOME"]
    hosts = [node(name, labels={"rack": "a"}) for name in names]
    await live.publish(hosts, [vm(f"v{n}", 4, names[n // 2]) for n in range(2, 8)])
    first = live.spawn("maintain", "rack=a")
    await eventually(lambda: "h1 is empty and yours" in first.output.read_text())
    await live.cli("maintain", "--done", "h1")
    await live.until(lambda state: state.turns["h2"].stage != "due")
    first.kill()
    await stop()

    await live.start(*WORKERS)
    run = "maintain", "rack=a", "--run", shlex.join([sys.executable, "-c", HOOK, str(tmp_path)])
    (tmp_path / "broken").write_text("h3")
    assert "the command exited with 3 for h3" in (await live.cli(*run, status=1)).stderr
    shown = json.loads((await live.cli("maintain", "--status", "-o", "json")).stdout)
    assert [each["stage"] for each in shown["nodes"]] == ["done", "done", "out", "due"]
    assert (await live.state()).nodes["h3"].drain

    (tmp_path / "broken").unlink()
    assert "is finished, with 4 nodes: 4 done" in (await live.cli(*run)).stdout
    patched = (tmp_path / "patched").read_text().splitlines()
    assert patched == [f"{name}|{name}" for name in ("h2", "h3", "h3", names[3])]
    state = await live.state()
    assert sorted(move.workload for move in state.moves.values()) == [f"v{n}" for n in range(2, 8)]
    assert (state.turns, [each.drain for each in state.nodes.values()]) == ({}, [None] * 4)
    await live.assert_redis_equals_the_log()


async def test_a_stuck_host_is_named_and_one_command_at_a_time_runs_hooks(live, stop):
    await live.publish(nodes(2, labels={"rack": "a"}), workload("pinned", on="n1"))
    stuck = await live.cli("maintain", "rack=a", "--run", "true", status=1)
    assert "n1: pinned cannot leave: it is not migratable" in stuck.stderr
    assert at_stage(await live.state(), "done") == ["n2"]
    assert "1 done, 1 stuck" in (await live.cli("maintain", "--cancel")).stdout
    async with alone(live.fleet, "maintain"):
        assert "another" in (await live.cli("maintain", "rack=a", "--run", "true", status=1)).stderr
    assert (await live.state()).turns == {}


async def test_one_command_drains_several_hosts_and_none_onto_another(live, stop):
    await live.publish(
        nodes(6), [vm(f"{host}-{n}", 2, host) for host in ("n1", "n2", "n3") for n in range(2)]
    )
    assert (await live.cli("drain", "n1", "n2", "n3", "--wait")).stdout.count(" is empty") == 3
    moves = (await live.state()).moves.values()
    assert sorted(move.to for move in moves) == ["n4", "n4", "n5", "n5", "n6", "n6"]


@pytest.mark.parametrize(
    ("arguments", "words"),
    [
        ((), "give one of"),
        (("rack",), "KEY=VALUE"),
        (("rack=a", "--cancel"), "give one of"),
        (("rack=a", "--run", "no-such-program"), "names no program"),
        (("rack=a", "--run", "echo 'x"), "cannot be split"),
        (("rack=a", "--run", "true", "--detach"), "does not go with"),
    ],
)
def test_bad_options_are_refused_before_anything_is_sent(cli, arguments, words):
    assert words in cli("maintain", *arguments, status=2).err
