"""The addresses and credentials of NATS and Redis, and the clients that are made from them."""

import re
import ssl
from collections.abc import Iterable
from dataclasses import dataclass, field
from functools import partial
from pathlib import Path
from typing import Annotated, Any, cast
from urllib.parse import unquote, urlsplit

from msgspec import Meta
from nats.aio import client as nats_client
from nats.aio.transport import TcpTransport
from redis.asyncio import Redis, RedisCluster, Sentinel
from redis.asyncio.cluster import ClusterNode
from redis.asyncio.connection import parse_url
from redis.asyncio.retry import Retry
from redis.backoff import NoBackoff
from redis.credentials import CredentialProvider

from dunnage.files.text import read_secret
from dunnage.runtime.base.addresses import without_secrets
from dunnage.runtime.base.extras import missing_extra
from dunnage.runtime.base.tasks import Interrupted
from dunnage_schemas.base import Name, Schema


class _Transport(TcpTransport):
    """Drops a write to a connection that has just closed, as asyncio does, so that the client reconnects.

    uvloop raises a `RuntimeError`, which would come out of any call to NATS and pass for a fault of ours.
    """

    def write(self, payload: bytes) -> None:
        if self._io_writer and not self._io_writer.is_closing():
            self._io_writer.write(payload)

    def writelines(self, payload: Iterable[bytes]) -> None:
        self.write(b"".join(payload))


# The class is replaced inside nats-py, whose client takes no transport as an option.
vars(nats_client)["TcpTransport"] = _Transport

REDIS_SCHEMES = tuple(base + kind for base in ("redis", "rediss") for kind in ("", "+sentinel", "+cluster"))


class _Login(Schema, frozen=True, kw_only=True):
    """The credentials for one server. Their files are read for each new connection, so they may rotate."""

    ca_file: Name | None = None
    cert_file: Name | None = None
    key_file: Name | None = None
    user: Name | None = None
    password_file: Name | None = None

    def __post_init__(self) -> None:
        if self.key_file and not self.cert_file:
            raise ValueError("keyFile needs certFile")
        if self.user and not self.password_file:
            raise ValueError("user needs passwordFile")

    def tls(self) -> ssl.SSLContext | None:
        if not (self.ca_file or self.cert_file):
            return None
        try:
            context = ssl.create_default_context(cafile=self.ca_file)
            if self.cert_file:
                context.load_cert_chain(self.cert_file, self.key_file, password="")
        except OSError as error:
            files = ", ".join(filter(None, (self.ca_file, self.cert_file, self.key_file)))
            raise Interrupted(f"cannot set up TLS with {files}: {error.strerror}") from None
        return context


class NatsSettings(_Login, frozen=True, kw_only=True):
    token_file: Name | None = None
    # A user's JWT and seed, as `nsc` writes them.
    credentials_file: Name | None = None
    # New streams and buckets get this many replicas. By default it is 3 on a cluster.
    replicas: Annotated[int, Meta(ge=1, le=5)] | None = None

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.password_file and not self.user:
            raise ValueError("passwordFile needs user")
        if sum(map(bool, (self.user, self.token_file, self.credentials_file))) > 1:
            raise ValueError("give only one of user, tokenFile and credentialsFile")


class RedisSettings(_Login, frozen=True, kw_only=True):
    sentinel_password_file: Name | None = None


def _secret(path: str) -> str:
    try:
        return read_secret(path).strip()
    except OSError as error:
        raise Interrupted(f"cannot read {path}: {error.strerror}") from None


def _check_credentials(path: str) -> None:
    if not all(part in _secret(path) for part in ("USER JWT", "USER NKEY SEED")):
        raise Interrupted(f"{path} does not hold a NATS user's JWT and seed")
    # nats-py reads this file by itself, byte by byte.
    if re.search(rb"[\r\0]", Path(path).read_bytes()):
        raise Interrupted(f"{path} is in UTF-16 or has Windows line ends; save it as UTF-8 with LF")
    if advice := missing_extra("nkeys", "credentialsFile"):
        raise Interrupted(advice)


class _Password(CredentialProvider):
    def __init__(self, user: str | None, path: str) -> None:
        self._user, self._read = user, partial(_secret, path)

    def get_credentials(self) -> tuple[str] | tuple[str, str]:
        return (self._user, self._read()) if self._user else (self._read(),)

    async def get_credentials_async(self) -> tuple[str] | tuple[str, str]:
        return self.get_credentials()


@dataclass(frozen=True, slots=True)
class Endpoints:
    """How to reach NATS and Redis. Making one raises `Interrupted` if an address or a file is unusable."""

    # One address, or several with commas between them.
    nats_url: str = field(repr=False)
    redis_url: str = field(repr=False)
    nats: NatsSettings = field(default_factory=NatsSettings)
    redis: RedisSettings = field(default_factory=RedisSettings)
    # The context is made once, for all of the process's connections.
    _nats_tls: ssl.SSLContext | None = field(init=False, repr=False, compare=False)

    def __post_init__(self) -> None:
        nats, redis = self.nats, self.redis
        if "@" in self.nats_url and (nats.user or nats.token_file or nats.credentials_file):
            raise Interrupted("give the credentials for NATS in its address or under `nats`, not both")
        if "@" in self.redis_url and redis.password_file:
            raise Interrupted("give the credentials for Redis in its address or under `redis`, not both")
        for path in (nats.password_file, nats.token_file, redis.password_file, redis.sentinel_password_file):
            if path:
                _secret(path)
        if nats.credentials_file:
            _check_credentials(nats.credentials_file)
        object.__setattr__(self, "_nats_tls", nats.tls())
        scheme = urlsplit(self.redis_url).scheme
        # Redis's client takes only the names of these files, and would not open them until it connects.
        if redis.tls() and not scheme.startswith("rediss"):
            raise Interrupted("the settings give Redis certificates, so its address must start with rediss")
        try:
            if "+" not in scheme:
                parse_url(self.redis_url)
        except ValueError as error:
            raise Interrupted(f"the address of Redis cannot be used: {error}") from None

    @property
    def nats_servers(self) -> list[str]:
        return split_servers(self.nats_url)

    @property
    def nats_place(self) -> str:
        return ",".join(map(without_secrets, self.nats_servers))

    def nats_login(self) -> dict[str, Any]:
        """Return the options with which `nats.connect` logs in."""
        settings = self.nats
        options: dict[str, Any] = {"tls": self._nats_tls}
        if settings.user and settings.password_file:
            options |= {"user": settings.user, "password": partial(_secret, settings.password_file)}
        if settings.token_file:
            options["token"] = partial(_secret, settings.token_file)
        if settings.credentials_file:
            options["user_credentials"] = settings.credentials_file
        return options

    def open_redis(self) -> Redis:
        url, settings = urlsplit(self.redis_url), self.redis
        base, _, kind = url.scheme.partition("+")
        reach: dict[str, Any] = {"socket_connect_timeout": 2, "socket_timeout": 4}
        if settings.ca_file or settings.cert_file:
            files = settings.ca_file, settings.cert_file, settings.key_file
            reach |= dict(zip(("ssl_ca_certs", "ssl_certfile", "ssl_keyfile"), files, strict=True))
        login: dict[str, Any] = {}
        if settings.password_file:
            login["credential_provider"] = _Password(settings.user, settings.password_file)
        if not kind:
            client: Redis = Redis.from_url(self.redis_url, **reach, **login)
            return client
        # Every caller starts again by itself, and a write that is repeated here would be refused as stale.
        reach |= {"ssl": base == "rediss", "retry": Retry(NoBackoff(), 0)}
        user, password = unquote(url.username or ""), unquote(url.password or "")
        login = login or {"username": user or None, "password": password}
        hosts = redis_hosts(self.redis_url)
        if kind == "cluster":
            nodes = [ClusterNode(*host) for host in hosts]
            options = {"require_full_coverage": False, "dynamic_startup_nodes": False, **reach, **login}
            return cast(Redis, RedisCluster(startup_nodes=nodes, **options))
        name, _, database = url.path.strip("/").partition("/")
        watching = reach | {"socket_timeout": 2}
        if settings.sentinel_password_file:
            watching["credential_provider"] = _Password(None, settings.sentinel_password_file)
        sentinel = Sentinel(hosts, sentinel_kwargs=watching)
        return cast(Redis, sentinel.master_for(unquote(name), db=int(database or 0), **reach, **login))


def split_servers(url: str) -> list[str]:
    """Split a list of addresses. A password may hold a comma, so only a comma before a scheme divides."""
    return re.split(r"\s*,\s*(?=(?:nats|tls)://)", url)


def redis_hosts(url: str) -> list[tuple[str, int]]:
    """Return the hosts and ports in an address of Redis. Raises `ValueError` if one is malformed."""
    parts = urlsplit(url)
    hosts = [urlsplit(f"//{host}") for host in parts.netloc.rpartition("@")[2].split(",")]
    if not all(host.hostname for host in hosts):
        raise ValueError("a host is missing")
    default_port = 26379 if "sentinel" in parts.scheme else 6379
    return [(host.hostname or "", host.port or default_port) for host in hosts]
