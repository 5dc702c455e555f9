"""Prometheus gauges for each node, read from the mirror when they are scraped."""

import asyncio
from collections.abc import Iterator
from concurrent.futures import wait
from contextlib import contextmanager

from prometheus_client import REGISTRY
from prometheus_client.core import GaugeMetricFamily
from prometheus_client.registry import Collector

from dunnage.engine.amounts import limits, watermarks
from dunnage.runtime.fleet import Fleet
from dunnage_schemas.quantities import WHOLE, counts_bytes

_PATIENCE_SECONDS = 5


class _NodeGauges(Collector):
    def __init__(self) -> None:
        # Each with the event loop that its mirror may be read on. A scrape runs in another thread.
        self.fleets: dict[Fleet, asyncio.AbstractEventLoop] = {}

    def collect(self) -> Iterator[GaugeMetricFamily]:
        resources = GaugeMetricFamily("dunnage_node_resources", "A node's CPU in cores and memory in bytes.")
        fullness = GaugeMetricFamily(
            "dunnage_pack_left_fullness", "The share of a packed node that is in use."
        )
        for fleet, loop in list(self.fleets.items()):
            if fleet.mirror.live and (chosen := fleet.settings.node_metrics):
                adding = asyncio.run_coroutine_threadsafe(
                    _add(fleet, chosen.labels, resources, fullness), loop
                )
                if not wait([adding], _PATIENCE_SECONDS).done:
                    adding.cancel()
        yield from (family for family in (resources, fullness) if family.samples)


async def _add(
    fleet: Fleet, chosen: dict[str, str], resources: GaugeMetricFamily, fullness: GaugeMetricFamily
) -> None:
    state = fleet.mirror.state
    shares = state.columns.fullness().tolist()
    for name, node in state.nodes.items():
        own = {label: node.labels.get(key, "") for label, key in chosen.items()} | {
            "fleet": fleet.name,
            "node": name,
        }
        account, offered = state.accounts.of(name), limits(node)
        fields = {"total": offered, "reserved": account.reserved, "migrating": account.migrating}
        if state.policy.watermark is not None:
            fields["watermark"] = watermarks(node, state.policy.watermark)
        for resource in offered.keys() & {"cpu", "memory"}:
            for field, amounts in fields.items():
                value = amounts.get(resource, 0) / (1 if counts_bytes(resource) else WHOLE)
                resources.add_sample(resources.name, own | {"resource": resource, "field": field}, value)
        for group, mark in node.marks.items():
            if mark.pack_left:
                place = {"group": group, "assignment": mark.assignment or "", "state": mark.pack_left}
                fullness.add_sample(fullness.name, own | place, shares[state.columns.row_of[name]])


_GAUGES = _NodeGauges()
REGISTRY.register(_GAUGES)


@contextmanager
def exporting(fleet: Fleet) -> Iterator[None]:
    """One process for each fleet does, so that sums over the gauges count each node once."""
    _GAUGES.fleets[fleet] = asyncio.get_running_loop()
    try:
        yield
    finally:
        del _GAUGES.fleets[fleet]
