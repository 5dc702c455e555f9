"""Keeps a fleet's policy in step with its Cortex manifests.

Every replica reads the sources, and the one with the lease logs what they say. What is in force is in the
log, so the last good pipeline outlives a restart.
"""

import asyncio
from collections.abc import Mapping
from contextlib import aclosing
from functools import partial

from msgspec.structs import replace

from dunnage.engine.model.policies import tenant_filters
from dunnage.engine.planners.notes import note_changes
from dunnage.engine.scoring.steps.catalog import PIPELINES
from dunnage.engine.state import State
from dunnage.platforms.openstack.cortex.manifests import extension
from dunnage.platforms.openstack.cortex.sources import Reading, Source
from dunnage.platforms.openstack.cortex.tenancy import fences_of, why_needs_hypervisors
from dunnage.runtime.base.tasks import supervise, task_group, wait
from dunnage.runtime.base.telemetry import log
from dunnage.runtime.fleet.context import FleetContext
from dunnage_schemas.facts import CURRENT
from dunnage_schemas.policy import Policy, PolicyExtension

_RECHECK_SECONDS = 1.0
_FAULTS_NOTED = 50


def _in_force(state: State, source: str) -> PolicyExtension:
    part: Policy = state.tables["policy"].get(f"from/{source}") or Policy()
    return PolicyExtension(source=source, pipelines=part.pipelines, steal=part.steal)


class Pipelines:
    def __init__(
        self, context: FleetContext, sources: Mapping[str, Source | None], *, lacks_hypervisors: bool
    ) -> None:
        """A source that is None has no manifests, so whatever it gave earlier is taken back."""
        self._context, self._lacks_hypervisors = context, lacks_hypervisors
        self._sources = {name: source for name, source in sources.items() if source}
        self._readings = {name: Reading() for name in sources.keys() - self._sources.keys()}
        # For each source: the extension that the ledger refused, the policy at that time, and the reason.
        self._refused: dict[str, tuple[PolicyExtension, Policy, str]] = {}
        self._changed = asyncio.Event()

    def why_fence_not_in_force(self, state: State) -> str | None:
        """Returns why a configured tenant filter would not be applied now, or None if all would."""
        if self._lacks_hypervisors and (cause := why_needs_hypervisors(fences_of(state.policy))):
            return cause
        own = self._context.fleet.settings.policy
        if own and fences_of(own) and CURRENT not in state.tables["policy"]:
            return "the ledger has not logged the settings' policy, which has fences"
        named = {step.alias for step in state.policy.fences}
        for source in self._sources:
            reading, loaded = self._readings.get(source, Reading()), _in_force(state, source).pipelines
            logged = (*tenant_filters(loaded.values()), *state.policy.fences)
            for step in tenant_filters(filter(None, (manifest.pipeline for manifest in reading.manifests))):
                if step not in logged:
                    return f"the tenant filter {step.alias} has not been loaded"
            for name, intended in reading.fences.items():
                if name not in loaded and (missing := intended - named):
                    return (
                        f"the tenant filter {min(missing)} has not been loaded: {reading.faults[name]:.500}"
                    )
        return None

    def why_fences_unsure(self, state: State) -> str | None:
        """Returns why every request must wait, or None. An unread manifest may hold a tenant filter."""
        for source in self._sources:
            reading = self._readings.get(source)
            if not (reading and reading.complete) and f"from/{source}" not in state.tables["policy"]:
                return f"the pipelines of {source} have not been loaded"
        return self.why_fence_not_in_force(state)

    def why_not_loaded(self, state: State, pipeline: str | None) -> str | None:
        """Returns why a request must wait for its pipeline or the fleet's default one, or None.

        Another pipeline, even one of the same name, could lack the manifest's filters.
        """
        names = {state.policy.pipeline, pipeline or state.policy.pipeline} - PIPELINES.keys()
        for source in self._sources:
            names -= _in_force(state, source).pipelines.keys()
        for reading in (reading for reading in self._readings.values() if reading.complete):
            written = (manifest.name for manifest in reading.manifests if manifest.pipeline)
            if due := names & {*reading.faults, *written}:
                return f"the pipeline {min(due)} has not been loaded"
        return None

    async def keep_loaded(self) -> None:
        reads = (supervise(f"reading {name}", partial(self._read, name)) for name in self._sources)
        async with task_group(self._publish_changes(), *reads):
            await asyncio.Event().wait()

    async def _read(self, source: str) -> None:
        async with aclosing(self._sources[source]()) as readings:
            async for read in readings:
                reading = read.without_hypervisors() if self._lacks_hypervisors else read
                earlier = self._readings.get(source, Reading())
                for warning in reading.warnings:
                    if warning not in earlier.warnings:
                        log.warning("a pipeline is not taken in full", cause=warning)
                for fault in reading.faults.values():
                    if fault not in earlier.faults.values():
                        log.error("a pipeline is refused, and the last good one stays in force", cause=fault)
                self._readings[source] = reading
                self._changed.set()

    async def _publish_changes(self) -> None:
        context = self._context
        async with context.lease():
            while True:
                self._changed.clear()
                await context.mirror.until(lambda state: state.revision)
                for source in list(self._readings):
                    await self._extend(source)
                if notes := note_changes(context.mirror.state, context.worker, self._obstacles(), ()):
                    await context.fleet.ledger.propose(notes)
                await wait(self._changed, _RECHECK_SECONDS)

    async def _extend(self, source: str) -> None:
        fleet, state, reading = self._context.fleet, self._context.mirror.state, self._readings[source]
        current, wanted = _in_force(state, source), extension(source, reading.manifests)
        kept = {name: spec for name, spec in current.pipelines.items() if name in reading.faults}
        # A faulty manifest that is no known pipeline may be the one that gave the limit of steal.
        steal = wanted.steal or (current.steal if reading.faults.keys() - kept.keys() else None)
        wanted = replace(wanted, pipelines=wanted.pipelines | kept, steal=steal)
        if self._refused.get(source, ())[:2] == (wanted, state.policy):
            return
        self._refused.pop(source, None)
        if reading.complete and wanted != current:
            verdict = await fleet.ledger.judged(await fleet.inbox.publish([wanted]))
            state = await fleet.mirror.until(lambda state: state.revision >= verdict.revision)
            for reason in verdict.refused_events.values():
                self._refused[source] = wanted, state.policy, reason
                log.error("the ledger refused the pipelines", source=source, cause=reason)

    def _obstacles(self) -> dict[tuple[str, str], str]:
        faults = {name: text for reading in self._readings.values() for name, text in reading.faults.items()}
        faults |= {source: f"{source}: {reason}" for source, (_, _, reason) in self._refused.items()}
        return {
            ("pipeline", name[:400]): f"{text[:1000]} (the last good pipelines stay in force)"
            for name, text in sorted(faults.items())[:_FAULTS_NOTED]
        }
