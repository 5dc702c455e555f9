"""Puts the workers, platforms and settings together as one process."""

import socket
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import replace
from functools import partial
from pathlib import Path

from nats.aio.client import Client

from dunnage.cli.base.errors import BadInput, Failure
from dunnage.cli.base.terminal import warn
from dunnage.cli.config import kubernetes, oci, openstack
from dunnage.cli.config.cortex import CortexEntry, manifest_sources
from dunnage.cli.config.settings import DEFAULT_HTTP, FleetEntry, Settings, host_and_port
from dunnage.files.errors import suggest
from dunnage.platforms.oci import ANNOTATION_PREFIX
from dunnage.platforms.openstack.cortex.routes import CortexApi, CortexFleet
from dunnage.platforms.prometheus.settings import PrometheusSettings
from dunnage.platforms.simulated.adapter import Simulated
from dunnage.runtime.app.application import FleetWiring, Worker
from dunnage.runtime.app.process import Process
from dunnage.runtime.app.web import Certificate, Secure
from dunnage.runtime.base.access import ApiSettings, is_loopback
from dunnage.runtime.base.tasks import Interrupted
from dunnage.runtime.fleet.ports import Platform, Watcher
from dunnage.workers import (
    actuator,
    api,
    autoscaler,
    descheduler,
    ledger,
    overcommit,
    packleft,
    scheduler,
    watcher,
)

_WITHOUT_SETTINGS: dict[str, Worker] = {
    module.__name__.rpartition(".")[2]: module.WORKER
    for module in (ledger, watcher, scheduler, descheduler, overcommit, packleft, autoscaler, actuator)
}
WORKERS = (*_WITHOUT_SETTINGS, "api")


def all_workers(settings: Settings) -> Sequence[str]:
    """Returns the workers that `all` stands for.

    If the settings open `http` beyond loopback only for probes and metrics, the api is left out.
    """
    asked = settings.api != ApiSettings() or any(entry.cortex for entry in settings.fleets.values())
    if asked or settings.http is None or _is_loopback(settings.http):
        return WORKERS
    warn(f"the api is left out, since it needs a token to listen on {settings.http}")
    return tuple(_WITHOUT_SETTINGS)


def named_workers(names: Iterable[str], settings: Settings) -> list[str]:
    chosen: list[str] = []
    for name in names:
        if name != "all" and name not in WORKERS:
            hint = suggest(name, WORKERS) or f"; there are: all, {', '.join(WORKERS)}"
            raise BadInput(f"there is no worker {name!r}{hint}")
        chosen += all_workers(settings) if name == "all" else [name]
    return chosen


def application(settings: Settings, fleets: Mapping[str, FleetEntry], names: Iterable[str]) -> Process:
    workers = {name: _WITHOUT_SETTINGS.get(name) or _api(settings, fleets) for name in dict.fromkeys(names)}
    wirings = {name: FleetWiring(entry, partial(_platform, name, entry)) for name, entry in fleets.items()}
    return Process(settings.endpoints(), wirings, workers)


def _api(settings: Settings, fleets: Mapping[str, FleetEntry]) -> Worker:
    access, secure = settings.api, None
    for address in filter(None, (settings.http, access.https)):
        if not (access.token or access.token_file or access.open or _is_loopback(address)):
            raise BadInput(
                f"the api needs a token to listen on {address}, which is not loopback: "
                "set api.tokenFile or DUNNAGE_API_TOKEN, or opt out with api.open or DUNNAGE_API_OPEN=true"
            )
    if access.read_token_file and not (access.token or access.token_file):
        raise BadInput("api.readTokenFile restricts nobody without api.tokenFile or DUNNAGE_API_TOKEN")
    try:
        if (token := access.current_token()) and token == access.current_read_token():
            raise BadInput("api.readTokenFile holds the token that may also publish; give it another")
        if access.https and access.cert_file and access.key_file:
            certificate = Certificate(Path(access.cert_file), Path(access.key_file))
            certificate.context()
            secure = Secure(_listener(access.https), certificate)
    except Interrupted as error:
        raise BadInput(str(error)) from None
    cortex = CortexApi({name: _cortex(entry) for name, entry in fleets.items()})
    return api.worker(access, fleets, secure, cortex)


def _is_loopback(address: str) -> bool:
    return is_loopback(host_and_port(address)[0])


def _cortex(entry: FleetEntry) -> CortexFleet:
    sources = (
        manifest_sources(entry.cortex, lacks_hypervisors=entry.lacks_hypervisors) if entry.cortex else {}
    )
    protected = entry.openstack.protected_flavors
    return CortexFleet(entry.cortex or CortexEntry(), sources, entry.lacks_hypervisors, protected)


def _platform(fleet: str, entry: FleetEntry, nats: Client) -> Platform:
    provider = next(iter(entry.pool_providers), entry.platform)
    simulated = Simulated(nats, fleet, entry.simulated, pools_only=entry.platform != "simulated")
    pools = simulated if provider == "simulated" else None
    feeds = _metric_feeds(entry.prometheus)
    if entry.platform == "simulated":
        return Platform(watcher=simulated, actuator=simulated, evictor=simulated, pools=pools, feeds=feeds)
    # A pool provider that is not the platform reports its own nodes.
    own = Platform()
    if entry.platform == "kubernetes":
        own = kubernetes.platform(entry, entry.kubernetes, (ANNOTATION_PREFIX,) if provider == "oci" else ())
    if entry.platform == "openstack":
        own = openstack.platform(entry.openstack, entry.cortex.cluster if entry.cortex else None)
    own = replace(own, pools=pools, feeds=(*feeds, pools) if pools else feeds)
    return oci.with_pools(own, entry.oci) if provider == "oci" and entry.oci else own


def _metric_feeds(settings: PrometheusSettings | None) -> tuple[Watcher, ...]:
    if settings is None:
        return ()
    # Imported here, so that only a fleet that polls loads httpx.
    from dunnage.platforms.prometheus.watcher import QueryWatcher

    return tuple(QueryWatcher(settings, query) for query in settings.queries)


def listen(settings: Settings) -> socket.socket:
    """Opens the HTTP socket. If the default port is taken, as by another replica, any free port is used."""
    try:
        return _listener(settings.http or DEFAULT_HTTP)
    except Failure:
        if settings.http:
            raise
        return socket.create_server((host_and_port(DEFAULT_HTTP)[0], 0))


def _listener(address: str) -> socket.socket:
    host, port = host_and_port(address)
    try:
        return socket.create_server((host, port), family=socket.AF_INET6 if ":" in host else socket.AF_INET)
    except OSError as error:
        raise Failure(f"cannot listen on {address}: {error.strerror or error}") from None
