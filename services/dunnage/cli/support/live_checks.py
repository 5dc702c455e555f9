"""Runs the checks of `check --live`, all of which only read."""

import asyncio
import logging
import ssl
from collections.abc import AsyncIterator
from contextlib import aclosing

import httpx
from nats.js.errors import NotFoundError

from dunnage.cli.base.errors import BadInput, Failure
from dunnage.cli.base.terminal import say, warn
from dunnage.cli.config import kubernetes, openstack
from dunnage.cli.config.cortex import cluster_follower
from dunnage.cli.config.settings import DEFAULT_HTTP, FleetEntry, Settings, host_and_port
from dunnage.engine.model.wording import counted
from dunnage.platforms.kubernetes.base.kinds import NODES, PODS
from dunnage.platforms.kubernetes.base.settings import Access
from dunnage.platforms.openstack.cortex.request import ROUTE, probe
from dunnage.runtime.base.addresses import split_address, without_secrets
from dunnage.runtime.base.tasks import OUTAGES, describe
from dunnage.runtime.base.telemetry import configure_logging
from dunnage.runtime.fleet.handles import visit

Finding = tuple[bool, str]

_CLUSTER_SECONDS = 10
_EVERY_ADDRESS = {"0.0.0.0": "127.0.0.1", "::": "::1"}


def run_live_checks(settings: Settings, fleet: str | None, url: str | None) -> None:
    """Prints a line for each check of each fleet, and raises `Failure` if any did not pass."""
    configure_logging(logging.WARNING)
    if url and not split_address(url, ("http", "https")):
        raise BadInput(f"--url is not an address like http://{DEFAULT_HTTP}")

    async def gathered(name: str, entry: FleetEntry) -> list[Finding]:
        return [finding async for finding in _findings(settings, name, entry, url or _own_url(settings))]

    failed = 0
    for name, entry in settings.served(fleet).items():
        for passed, line in asyncio.run(gathered(name, entry)):
            say(f"{'ok' if passed else 'failed'}: {name}: {line}")
            failed += not passed
    if failed:
        raise Failure(f"{counted(failed, 'check')} failed")


def _own_url(settings: Settings) -> str:
    host, port = host_and_port(settings.http or DEFAULT_HTTP)
    return str(httpx.URL(scheme="http", host=_EVERY_ADDRESS.get(host, host), port=port))


async def _findings(settings: Settings, name: str, entry: FleetEntry, url: str) -> AsyncIterator[Finding]:
    identity = None
    if entry.platform == "openstack":
        for finding in await openstack.verify(
            entry.openstack, entry.cortex.cluster if entry.cortex else None
        ):
            yield finding
    if entry.platform == "kubernetes":
        finding, identity = await _cluster(entry.kubernetes)
        yield finding
    if entry.cortex and entry.cortex.cluster:
        for finding in await _cluster_pipelines(entry.cortex.cluster, entry.lacks_hypervisors):
            yield finding
    try:
        async with visit(name, settings.endpoints()) as fleet:
            # A mirror would do without Redis.
            await fleet.snapshot.check()
            state = await fleet.mirror.catch_up()
    except NotFoundError:
        yield False, "NATS has no such fleet; `dunnage up` or `dunnage run` creates it"
    except OUTAGES as error:
        yield False, describe(error)
    else:
        yield True, f"NATS and Redis have it, with {counted(len(state.nodes), 'node')}"
        tied = state.status.origin
        if identity and tied and tied not in (identity, entry.kubernetes.replaces_cluster):
            yield False, kubernetes.mismatch(tied, identity)
        for pipeline in (None, *sorted(state.policy.pipelines)):
            yield (finding := await _ask(settings, name, url, sorted(state.nodes), pipeline))
            if not finding[0]:
                return


async def _cluster(access: Access) -> tuple[Finding, str | None]:
    """Checks that nodes and pods can be listed, and returns the cluster's identity if they can."""
    kubernetes.require_sdk()
    from dunnage.platforms.kubernetes.client.api import Api

    api = Api(access, attended=True)
    try:
        for kind in (NODES, PODS):
            await api.call("GET", kind.path(), query={"limit": "1"})
        return (True, "the cluster lists its nodes and pods"), await api.identity()
    except OUTAGES as error:
        return (False, describe(error)), None
    finally:
        await api.close()


async def _cluster_pipelines(access: Access, lacks_hypervisors: bool) -> list[Finding]:
    try:
        async with asyncio.timeout(_CLUSTER_SECONDS), aclosing(cluster_follower(access)()) as readings:
            reading = await anext(readings)
    except TimeoutError:
        return [(False, "the cluster did not list its Pipeline objects")]
    reading = reading.without_hypervisors() if lacks_hypervisors else reading
    for warning in reading.warnings:
        warn(warning)
    listed = True, f"the cluster has {counted(len(reading.manifests), 'usable Pipeline object')}"
    return [listed, *((False, fault) for fault in reading.faults.values())]


async def _ask(settings: Settings, fleet: str, url: str, hosts: list[str], pipeline: str | None) -> Finding:
    api = f"the api at {without_secrets(url)}"
    try:
        token = settings.api.current_token()
        async with httpx.AsyncClient(verify=ssl.create_default_context(), trust_env=False) as client:
            response = await client.post(
                url.rstrip("/") + ROUTE,
                params={"fleet": fleet},
                headers={b"Authorization": b"Bearer " + token} if token else {},
                json=probe(hosts, pipeline),
                timeout=settings.served(fleet)[fleet].request_timeout.total_seconds() + 5,
            )
        if response.status_code != httpx.codes.OK:
            return False, f"{api} answers {response.status_code}: {response.text.strip():.300}"
        ranked = list(response.json()["hosts"])
    except (httpx.HTTPError, httpx.InvalidURL, *OUTAGES) as error:
        return False, f"{api} cannot be asked: {describe(error)}"
    except (ValueError, TypeError, KeyError):
        return False, f"what answers at {without_secrets(url)} is not the api"
    used = f"the pipeline {pipeline}" if pipeline else "the fleet's pipeline"
    if (mode := response.headers.get("Dunnage-Mode", "act")) != "act":
        return True, f"{api} answers for {used} in Nova's order, since the scheduler's mode is {mode}"
    return True, f"{api} ranks {len(ranked)} of {counted(len(hosts), 'host')} with {used}"
