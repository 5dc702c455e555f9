"""Reads the settings file, and the environment variables that override it."""

import os
import re
from collections.abc import Iterator
from pathlib import Path
from typing import Literal, get_args
from urllib.parse import urlsplit

from msgspec.structs import force_setattr, replace

from dunnage.cli.base.errors import BadInput
from dunnage.cli.base.terminal import warn
from dunnage.cli.config.cortex import CortexEntry
from dunnage.cli.config.openstack import CloudEntry
from dunnage.cli.local.logins import with_saved_login
from dunnage.engine.rules.fleet_limits import given_policy_faults
from dunnage.files.documents import read_document
from dunnage.files.errors import suggest
from dunnage.platforms.kubernetes.base.settings import KubernetesSettings
from dunnage.platforms.oci.settings import OciSettings
from dunnage.platforms.openstack.cortex.tenancy import fences_of, why_needs_hypervisors
from dunnage.platforms.prometheus.settings import PrometheusSettings
from dunnage.platforms.simulated.settings import SimulatedSettings
from dunnage.runtime.base.access import ApiSettings
from dunnage.runtime.base.addresses import has_plain_hosts
from dunnage.runtime.base.settings import FleetSettings
from dunnage.runtime.base.tasks import Interrupted
from dunnage.runtime.base.telemetry import LogFormat, LogLevel, LogSettings
from dunnage.runtime.broker import endpoints
from dunnage.runtime.broker.endpoints import Endpoints, NatsSettings, RedisSettings, redis_hosts
from dunnage_schemas.base import SecretSettings
from dunnage_schemas.quantities import Duration
from dunnage_schemas.subjects import check_fleet_name

DEFAULT_FLEET = "default"
DEFAULT_NATS_URL = "nats://127.0.0.1:4222"
DEFAULT_REDIS_URL = "redis://127.0.0.1:6379"
DEFAULT_HTTP = "127.0.0.1:8480"

# Each address's field, key, variable, schemes and example.
_ADDRESSES = (
    ("nats_url", "natsUrl", "DUNNAGE_NATS_URL", ("nats", "tls"), DEFAULT_NATS_URL),
    ("redis_url", "redisUrl", "DUNNAGE_REDIS_URL", endpoints.REDIS_SCHEMES, DEFAULT_REDIS_URL),
    ("http", "http", "DUNNAGE_HTTP", ("",), DEFAULT_HTTP),
)
_LOG_VARIABLES = (
    ("level", "DUNNAGE_LOG_LEVEL", get_args(LogLevel)),
    ("format", "DUNNAGE_LOG_FORMAT", get_args(LogFormat)),
)

# A fault at these paths does not quote the value, which may be a secret. They include the top of the file,
# since the addresses are there.
_HOLDS_SECRETS = re.compile(
    r"^(api|nats|redis|$)|token|password|secret|notifications|prometheus$", re.IGNORECASE
)


class FleetEntry(FleetSettings, frozen=True, kw_only=True):
    platform: Literal["events", "simulated", "kubernetes", "openstack"] = "events"
    # Who resizes the pools. With none, it is the platform.
    pool_providers: tuple[Literal["events", "simulated", "oci"], ...] = ()
    simulated: SimulatedSettings = SimulatedSettings()
    kubernetes: KubernetesSettings = KubernetesSettings()
    openstack: CloudEntry = CloudEntry()
    oci: OciSettings | None = None
    # How Nova is answered, whatever the platform.
    cortex: CortexEntry | None = None
    # Metrics to poll, whatever the platform.
    prometheus: PrometheusSettings | None = None

    def __post_init__(self) -> None:
        if self.platform == "kubernetes" and self.stale_after is None:
            # Its watcher sends heartbeats, so silence means that it is gone.
            force_setattr(self, "stale_after", Duration(minutes=1))
        if self.platform == "openstack" and self.stale_after is None:
            rounds = 6 * self.openstack.interval.total_seconds()
            force_setattr(self, "stale_after", Duration(seconds=max(120, rounds)))
        if len(self.pool_providers) > 1:
            raise ValueError(
                "poolProviders: give one of events, simulated and oci, since each takes every pool"
            )
        if "oci" in self.pool_providers and self.platform not in ("events", "kubernetes"):
            raise ValueError(f"OCI instances cannot join a fleet whose platform is {self.platform}")
        if "oci" in self.pool_providers and self.pools:
            raise ValueError("OCI resizes every pool of this fleet, so list them under oci.pools, not pools")

    @property
    def lacks_hypervisors(self) -> bool:
        """Whether it is a cloud whose `Hypervisor` objects are not read."""
        return self.platform == "openstack" and not self.openstack.hypervisor_clusters


class Settings(SecretSettings, frozen=True, kw_only=True):
    SECRETS = ("nats_url", "redis_url")

    # None stands for the default, which gives way if its port is taken.
    nats_url: str | None = None
    redis_url: str | None = None
    http: str | None = None
    nats: NatsSettings = NatsSettings()
    redis: RedisSettings = RedisSettings()
    api: ApiSettings = ApiSettings()
    log: LogSettings = LogSettings()
    # With none, there is one `events` fleet, named `default`.
    fleets: dict[str, FleetEntry] = {}

    def endpoints(self) -> Endpoints:
        """Returns the servers' endpoints, after checking the files of credentials that they name."""
        nats, redis = self.nats_url or DEFAULT_NATS_URL, self.redis_url or DEFAULT_REDIS_URL
        if not (self.nats.user or self.nats.token_file or self.nats.credentials_file):
            nats = with_saved_login(nats)
        if not self.redis.password_file:
            redis = with_saved_login(redis)
        try:
            return Endpoints(nats, redis, self.nats, self.redis)
        except Interrupted as error:
            raise BadInput(str(error)) from None

    def served(self, only: str | None) -> dict[str, FleetEntry]:
        """Returns the fleets that a process works for."""
        if only is None:
            return self.fleets or {DEFAULT_FLEET: FleetEntry()}
        return {self.choose(only): self.fleets.get(only, FleetEntry())}

    def choose(self, fleet: str | None) -> str:
        """Returns the fleet that a command is about."""
        if fleet is None:
            if len(self.fleets) > 1:
                raise BadInput(f"there are several fleets; choose one with --fleet: {', '.join(self.fleets)}")
            return next(iter(self.fleets), DEFAULT_FLEET)
        if self.fleets and fleet not in self.fleets:
            raise BadInput(f"the settings have no fleet {fleet!r}{suggest(fleet, self.fleets)}")
        try:
            check_fleet_name(fleet)
        except ValueError as error:
            raise BadInput(str(error)) from None
        return fleet


def read_settings(path: Path | None) -> Settings:
    settings = Settings()
    if path:
        settings = read_document(path, Settings, warn=warn, check=_faults, secret=_HOLDS_SECRETS.search)
    for field, _, variable, schemes, example in _ADDRESSES:
        if value := os.environ.get(variable):
            if not _is_address(value, schemes):
                raise BadInput(f"{variable} is not an address like {example}")
            settings = replace(settings, **{field: value})
    api, log = settings.api, settings.log
    if token := os.environ.get("DUNNAGE_API_TOKEN"):
        if len(token.split()) != 1:
            raise BadInput("DUNNAGE_API_TOKEN must be one word")
        api = replace(api, token=token, token_file=None)
    if opened := os.environ.get("DUNNAGE_API_OPEN", "").lower():
        if opened not in ("true", "1", "false", "0", "localhost"):
            raise BadInput("DUNNAGE_API_OPEN must be true or false, or localhost")
        api = replace(api, open="localhost" if opened == "localhost" else opened in ("true", "1"))
    for field, variable, choices in _LOG_VARIABLES:
        if value := os.environ.get(variable, "").lower():
            if value not in choices:
                raise BadInput(f"{variable} must be one of {', '.join(choices)}")
            log = replace(log, **{field: value})
    return replace(settings, api=api, log=log)


def host_and_port(address: str) -> tuple[str, int | None]:
    parts = urlsplit(address if "://" in address else f"//{address}")
    return parts.hostname or "", parts.port


def _is_address(value: str, schemes: tuple[str, ...]) -> bool:
    if "nats" in schemes and len(servers := endpoints.split_servers(value)) > 1:
        return all(_is_address(server, schemes) for server in servers)
    scheme = value.rpartition("://")[0]
    try:
        parts = urlsplit(value if scheme else f"//{value}")
        if not has_plain_hosts(parts) or parts.fragment:
            return False
        if "+" in scheme:
            path = r"/[^/]+(/[0-9]+)?" if scheme.endswith("sentinel") else "/?"
            return scheme in schemes and bool(redis_hosts(value) and re.fullmatch(path, urlsplit(value).path))
        host, port = host_and_port(value)
        # What follows a host that takes no such thing may be the rest of a secret that lacks its `@`.
        if scheme.startswith("redis"):
            if not re.fullmatch("/?[0-9]*", parts.path) or (parts.query and "=" not in parts.query):
                return False
        elif parts.path.strip("/") or parts.query:
            return False
    except ValueError:
        return False
    return scheme in schemes and bool(host) and "," not in host and (port is not None or bool(scheme))


def _faults(settings: Settings) -> Iterator[tuple[str, str]]:
    for field, key, _, schemes, example in _ADDRESSES:
        if (value := getattr(settings, field)) is not None and not _is_address(value, schemes):
            yield key, f"this is not an address like {example}"
    if settings.api.https is not None and not _is_address(settings.api.https, ("",)):
        yield "api.https", "this is not an address like 127.0.0.1:9443"
    for name, fleet in settings.fleets.items():
        try:
            check_fleet_name(name)
        except ValueError as error:
            yield f"fleets.{name}", str(error)
        if fleet.policy:
            for path, cause in given_policy_faults(fleet.policy):
                yield f"fleets.{name}.policy.{path}", cause
            if fleet.lacks_hypervisors and (blind := why_needs_hypervisors(fences_of(fleet.policy))):
                yield f"fleets.{name}.policy", blind
        names = [pool.name for pool in fleet.pools]
        for number, pool in enumerate(names):
            if pool in names[:number]:
                yield f"fleets.{name}.pools[{number}]", f"there is already a pool named {pool!r}"
