"""`run`, `up` and `demo`: the commands that run workers."""

import asyncio
import logging
import shlex
import signal
from collections.abc import Awaitable, Callable, Iterator
from contextlib import contextmanager, nullcontext
from importlib.resources import as_file, files
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Annotated
from urllib.parse import urlsplit

import uvloop
from msgspec.structs import replace
from typer import Argument, Option

from dunnage.cli.base.errors import BadInput, Failure
from dunnage.cli.base.options import Config, FleetName
from dunnage.cli.base.terminal import say
from dunnage.cli.config import oci, wiring
from dunnage.cli.config.settings import DEFAULT_FLEET, FleetEntry, Settings, host_and_port, read_settings
from dunnage.cli.local.logins import DEFAULT_DATA, DEFAULT_PORTS, given_login, with_login
from dunnage.cli.local.servers import LocalServers, ServerError, local_servers, port_is_free
from dunnage.cli.output.narration import narrate
from dunnage.runtime.app.process import Process
from dunnage.runtime.base import tracing
from dunnage.runtime.base.addresses import without_secrets
from dunnage.runtime.base.extras import missing_extra
from dunnage.runtime.base.tasks import Interrupted, task_group, wait
from dunnage.runtime.base.telemetry import configure_logging, log

_POLL_SECONDS = 0.05


def run(
    workers: Annotated[
        list[str], Argument(help=f"all, or some of: {', '.join(wiring.WORKERS)}.", metavar="WORKER...")
    ],
    config: Config = None,
    fleet: FleetName = None,
    nodes: oci.Nodes = None,
    discoveries: oci.Discoveries = None,
    cloud_config: oci.CloudConfig = None,
) -> None:
    """Run workers against your own NATS and Redis."""
    settings = read_settings(config)
    fleets, chosen = settings.served(fleet), wiring.named_workers(workers, settings)
    # No other worker calls a pool provider.
    if {"watcher", "actuator"}.intersection(chosen):
        fleets = oci.with_flags(fleets, nodes, discoveries, cloud_config)
    application = wiring.application(settings, fleets, chosen)
    configure_logging(logging.INFO, settings.log)

    async def ready(address: str) -> None:
        log.info("ready", workers=workers, fleets=list(fleets), http=address)

    _serve(application, settings, ready)


def up(
    data: Annotated[
        Path, Option(help="The folder that keeps the servers' data and passwords.", metavar="DIR")
    ] = DEFAULT_DATA,
    config: Config = None,
    fleet: FleetName = None,
    nodes: oci.Nodes = None,
    discoveries: oci.Discoveries = None,
    cloud_config: oci.CloudConfig = None,
) -> None:
    """Run private NATS and Redis servers and every worker, with the data kept in a folder."""
    settings = read_settings(config)
    fleets = oci.with_flags(settings.served(fleet), nodes, discoveries, cloud_config)
    configure_logging(logging.INFO, settings.log)
    _serve_privately(settings, fleets, data, f"Dunnage is up, with its data in {data}.")


def demo(
    duration: Annotated[float | None, Option(min=0, max=1e7, help="Stop after so many seconds.")] = None,
) -> None:
    """Run private servers, every worker and a busy simulated fleet, and tell what happens."""
    with as_file(files("dunnage.cli") / "demo.yaml") as path:
        settings = read_settings(path)
    configure_logging(logging.WARNING, settings.log)
    with TemporaryDirectory(prefix="dunnage-demo-") as data:
        headline = "The demo is running."
        _serve_privately(settings, settings.fleets, Path(data), headline, DEFAULT_FLEET, duration)


def _serve_privately(
    settings: Settings,
    fleets: dict[str, FleetEntry],
    data: Path,
    headline: str,
    narrated: str | None = None,
    duration: float | None = None,
) -> None:
    """Runs private servers and every worker, and tells what happens in the fleet that is `narrated`."""
    with _private_servers(settings, data) as (settings, servers):
        workers = wiring.all_workers(settings)
        application = wiring.application(settings, fleets, workers)

        async def ready(address: str) -> None:
            _announce(settings, data, address, headline, dashboard="api" in workers)
            main = application.main
            narration = [narrate(main.fleets[narrated])] if narrated and main else []
            async with task_group(*narration):
                await _fail_if_stopped(servers)

        _serve(application, settings, ready, duration)


def _serve(
    application: Process,
    settings: Settings,
    ready: Callable[[str], Awaitable[None]],
    duration: float | None = None,
) -> None:
    """Work until a signal comes. `ready` is called, with the HTTP address, once every worker is."""

    async def when_ready(address: str) -> None:
        while await application.unready():
            await asyncio.sleep(_POLL_SECONDS)
        await ready(address)

    async def main() -> None:
        stop = asyncio.Event()
        for number in (signal.SIGINT, signal.SIGTERM, signal.SIGHUP):
            asyncio.get_running_loop().add_signal_handler(number, stop.set)
        with wiring.listen(settings) as listener:
            host, port, *_ = listener.getsockname()
            host = f"[{host}]" if ":" in host else host
            async with task_group(application.serve(listener)), task_group(when_ready(f"{host}:{port}")):
                await (stop.wait() if duration is None else wait(stop, duration))
                await application.wind_down()

    is_traced = tracing.is_configured()
    if advice := is_traced and missing_extra("otel", "OpenTelemetry's exporter"):
        log.warning("no spans are sent", cause=advice)
    try:
        with tracing.exporting_spans() if is_traced and not advice else nullcontext():
            uvloop.run(main())
    except Interrupted as error:
        raise Failure(str(error)) from None


@contextmanager
def _private_servers(settings: Settings, data: Path) -> Iterator[tuple[Settings, LocalServers]]:
    """Runs servers at the settings' addresses, so that other commands find them by the same settings."""
    if (settings.nats, settings.redis) != (Settings().nats, Settings().redis):
        raise BadInput("private servers take no `nats` or `redis` settings; for your own use `dunnage run`")
    urls = {"nats": settings.nats_url, "redis": settings.redis_url}
    nats_port, redis_port = (_port(server, url) for server, url in urls.items())
    logins = {server: given_login(server, url) for server, url in urls.items()}
    # Until the workers take signals over, this lets a request to stop unwind the stack.
    signal.signal(signal.SIGTERM, signal.default_int_handler)
    try:
        with local_servers(data, nats_port, redis_port, logins) as servers:
            nats = with_login(servers.nats.url, servers.logins["nats"])
            redis = with_login(servers.redis.url, servers.logins["redis"]) + _database(settings)
            yield replace(settings, nats_url=nats, redis_url=redis), servers
    except ServerError as error:
        raise Failure(*str(error).splitlines()) from None


def _database(settings: Settings) -> str:
    return urlsplit(settings.redis_url or "").path


def _port(server: str, url: str | None) -> int | None:
    """Returns the port for a private server, or None if any free port will do."""
    if not url:
        return DEFAULT_PORTS[server] if port_is_free(DEFAULT_PORTS[server]) else None
    if "," in url.rpartition("@")[2] or "+" in url.partition("://")[0]:
        raise BadInput("private servers are single ones; for a cluster use `dunnage run`")
    host, port = host_and_port(url)
    if host not in ("127.0.0.1", "localhost"):
        raise BadInput(f"private servers listen on 127.0.0.1, not {host}; for others use `dunnage run`")
    return port or DEFAULT_PORTS[server]


def _announce(settings: Settings, data: Path, address: str, headline: str, *, dashboard: bool) -> None:
    say(f"{headline} Ctrl-C stops it.")
    if dashboard:
        say(f"Dashboard: http://{address}/")
    say(f"Health and metrics: http://{address}/readyz and /metrics")
    say("Try `dunnage get nodes` in another terminal, with:")
    nats, redis = (without_secrets(url or "") for url in (settings.nats_url, settings.redis_url))
    say(f"  export DUNNAGE_NATS_URL={nats} DUNNAGE_REDIS_URL={redis}{_database(settings)}")
    say(f"  export DUNNAGE_DATA={shlex.quote(str(data.absolute()))}")
    say()


async def _fail_if_stopped(servers: LocalServers) -> None:
    while servers.nats.running and servers.redis.running:
        await asyncio.sleep(1)
    raise Failure(f"{(servers.redis if servers.nats.running else servers.nats).name} has stopped by itself")
