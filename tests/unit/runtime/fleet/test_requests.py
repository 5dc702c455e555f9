import asyncio

from dunnage.runtime.fleet import requests


async def test_a_request_over_the_limit_waits_for_room_and_none_outlives_its_process(monkeypatch):
    monkeypatch.setattr(requests, "_AT_ONCE", 2)
    answering, gates, begun = requests.Requests(), [asyncio.Event() for _ in range(3)], asyncio.Queue()

    async def answer():
        gate = gates.pop()
        begun.put_nowait((asyncio.current_task(), gate))
        await gate.wait()

    starting = asyncio.gather(*(answering.start(answer) for _ in range(3)))
    (_, first_gate), (second, _) = await begun.get(), await begun.get()
    assert len(gates) == 1
    first_gate.set()
    await starting
    third, _ = await begun.get()
    await answering.abandon()
    assert second.cancelled()
    assert third.cancelled()
