"""The workloads that arrive on a simulated platform. They follow from the seed and the tick alone."""

from collections.abc import Iterator
from random import Random
from typing import Any

from dunnage.platforms.simulated.settings import SimulatedSettings
from dunnage_schemas.codec import convert
from dunnage_schemas.model import Node, Workload

TICK_SECONDS = 0.25

# Each kind's weight and fields. A `db` asks for twice as much, part of the way through its life.
_KINDS: dict[str, tuple[int, dict[str, Any]]] = {
    "web": (8, {"requests": {"cpu": 1, "memory": "2Gi"}}),
    "job": (6, {"requests": {"cpu": 4, "memory": "8Gi"}}),
    "db": (5, {"requests": {"cpu": 2, "memory": "8Gi"}, "step": {"cpu": 1, "memory": "4Gi"}}),
    "model": (1, {"requests": {"cpu": 1, "memory": "4Gi", "gpu": 0.25}, "migratable": False}),
}


def fixed_nodes(settings: SimulatedSettings) -> Iterator[Node]:
    for number in range(settings.nodes):
        fields = {
            "name": f"node-{number + 1}",
            "capacity": {"cpu": 16, "memory": "64Gi"},
            "devices": {} if number % 4 else {"gpu": 2},
            "labels": {"zone": "abc"[number % 3]},
            "traits": ["CUSTOM_GPU" if number % 4 == 0 else "CUSTOM_GENERAL"],
        }
        yield convert(fields, Node)


def arrivals(settings: SimulatedSettings, tick: int, first_number: int) -> Iterator[tuple[Workload, float]]:
    """The workloads of one tick, each with its lifetime in seconds."""
    chance = Random(f"{settings.seed}/{tick}")
    count = int(settings.arrivals_per_second * TICK_SECONDS + chance.random())
    period = max(1, round(settings.spike_every.total_seconds() / TICK_SECONDS))
    if tick % period == period // 5:
        count += settings.spike
    kinds = chance.choices(list(_KINDS), [weight for weight, _ in _KINDS.values()], k=count)
    for number, kind in enumerate(kinds, first_number):
        workload = convert({"name": f"{kind}-{number}", "migratable": True, **_KINDS[kind][1]}, Workload)
        yield workload, settings.lifetime.total_seconds() * chance.uniform(0.5, 1.5)
