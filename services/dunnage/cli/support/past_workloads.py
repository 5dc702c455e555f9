"""Finds in the log what became of a workload that the fleet no longer has."""

from dunnage.runtime.admin import log_range
from dunnage.runtime.admin.fact_filter import FactFilter
from dunnage.runtime.admin.log_range import Logged
from dunnage.runtime.fleet.handles import Fleet

SEARCHED, _SHOWN = 100_000, 50


async def last_facts(fleet: Fleet, workload: str) -> list[Logged]:
    """Return the last facts about a workload, oldest first, from the last `SEARCHED` revisions."""
    about = FactFilter(frozenset(), workload, None, None)
    revisions = (await log_range.kept_revisions(fleet))[-SEARCHED:]
    return await log_range.latest(fleet, revisions, lambda fact: about.matches(fact.event), _SHOWN)
