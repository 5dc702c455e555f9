"""The settings of a simulated platform: its nodes, its demand and how often it fails."""

from typing import Annotated

from msgspec import Meta

from dunnage_schemas.base import Schema, Share
from dunnage_schemas.quantities import Duration

# The whole world has to fit in one NATS message.
MAX_WORKLOADS = 1000


class SimulatedSettings(Schema, frozen=True, kw_only=True):
    seed: int = 0
    # Nodes outside any pool, with 16 cores and 64Gi each. Every fourth has two GPUs.
    nodes: Annotated[int, Meta(ge=0, le=500)] = 8
    arrivals_per_second: Annotated[float, Meta(ge=0, le=200)] = 2
    # A workload lives between half and one and a half times this long, from its arrival.
    lifetime: Duration = Duration(seconds=20)
    # So many more workloads arrive at once, a fifth of the way into each period.
    spike: Annotated[int, Meta(ge=0, le=MAX_WORKLOADS)] = 0
    spike_every: Duration = Duration(minutes=1)
    boot_time: Duration = Duration(seconds=3)
    move_time: Duration = Duration(seconds=1)
    # The share of placements and moves that fail.
    failure_rate: Share = 0

    def __post_init__(self) -> None:
        if not self.spike_every:
            raise ValueError("spikeEvery must be more than 0")
