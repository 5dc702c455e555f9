from dunnage.runtime.metrics.health import check_health
from tests.support.fleets import node, workload


def texts(state):
    return sorted(note.text for note in state.notes.values())


async def test_a_descheduler_that_acts_restarts_nothing_until_evacuation_does(live):
    live.configure(modes={"descheduler": "act"})
    stop = await live.start("ledger", "descheduler")
    await live.publish(node("h", fenced=True), node("n"), workload("db", on="h"))
    state = await live.until(lambda state: len(state.notes) == 2)
    assert [text.partition(":")[0] for text in texts(state)] == [
        "h is fenced, and holds db",
        "would restart db on n",
    ]
    assert "h is fenced, and holds db" in (await check_health(live.fleet, state)).warnings
    assert [(move["method"], move["state"]) for move in await live.get("moves")] == [("restart", "proposed")]
    await stop()

    live.configure(modes={"descheduler": "off", "evacuation": "off"})
    stop = await live.start("ledger", "descheduler")
    await live.until(lambda state: texts(state) == ["h is fenced, and holds db"])
    assert await live.facts("move.planned") == []
    await stop()

    simulated = {"nodes": 1, "arrivalsPerSecond": 0}
    live.configure(
        platform="simulated", simulated=simulated, modes={"descheduler": "off", "evacuation": "act"}
    )
    await live.start("ledger", "descheduler", "actuator")
    await live.until(lambda state: state.workloads["db"].node == "n" and not state.notes)
    assert [fact.method for fact in await live.facts("move.finished")] == ["restart"]
