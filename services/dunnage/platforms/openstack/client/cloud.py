"""Calls to a cloud's services. The SDK finds the endpoints and renews tokens, on threads of its own.

Answers are decoded here and not by the SDK's resources, which cost far more and hide partial answers.
"""

import asyncio
import threading
from collections.abc import Awaitable, Callable, Iterable
from concurrent.futures import Future
from datetime import UTC, datetime
from email.utils import parsedate_to_datetime
from typing import Any, Literal, TypeVar
from urllib.parse import quote

import msgspec

from dunnage.platforms.openstack.base.errors import CloudError
from dunnage.platforms.openstack.base.settings import OpenStackSettings
from dunnage.platforms.openstack.client.credentials import Login, as_cloud_error
from dunnage.runtime.base.tasks import now, task_group
from dunnage.runtime.base.telemetry import log

T = TypeVar("T")
Service = Literal["compute", "placement", "image", "identity"]
Version = tuple[int, int]

_NAMES = {"compute": "Nova", "placement": "Placement", "image": "Glance", "identity": "Keystone"}
# The oldest microversion that will do, and the newest whose answers are known here.
_VERSIONS: dict[str, tuple[Version, Version]] = {
    "compute": ((2, 71), (2, 100)),
    "placement": ((1, 26), (1, 26)),
}
# As many as the SDK keeps connections to one host. No one job takes more than `_SIDE_BY_SIDE`.
_THREADS = 10
_SIDE_BY_SIDE = 4
_READ_RETRIES = {"connect_retries": 2, "status_code_retries": 2, "retriable_status_codes": (502, 503, 504)}


def segment(name: str) -> str:
    return quote(name, safe="")


async def for_each(items: Iterable[T], work: Callable[[T], Awaitable[None]]) -> None:
    """Work on the items, a few at a time. The first failure cancels the rest."""
    waiting, finished = iter(items), asyncio.Semaphore(0)

    async def take_turns() -> None:
        for item in waiting:
            await work(item)
        finished.release()

    async with task_group(*(take_turns() for _ in range(_SIDE_BY_SIDE))):
        for _ in range(_SIDE_BY_SIDE):
            await finished.acquire()


class Cloud:
    def __init__(self, settings: OpenStackSettings) -> None:
        self._settings, self._lock = settings, threading.Lock()
        self._turns = threading.Semaphore(_THREADS)
        self._login: Login | None = None
        # After a failure the next call logs in anew, since an endpoint may have moved.
        self._needs_login = False
        self._versions: dict[str, Version] = {}
        self._bad_files = ""
        # What Nova's clock read at its last answer.
        self.time: datetime = now()

    async def get(
        self, service: Service, path: str, kind: type[T], query: object = None, *, version: str = ""
    ) -> T:
        def read() -> T:
            body = self._request(service, "GET", path, version, params=query, **_READ_RETRIES)
            try:
                return msgspec.json.decode(body, type=kind)
            except (msgspec.DecodeError, UnicodeDecodeError) as error:
                cause = f"{_NAMES[service]}'s answer to GET {path} cannot be read: {error}"
                raise CloudError(cause) from None

        return await self._run(read)

    async def find(self, service: Service, path: str, kind: type[T]) -> T | None:
        """Like `get`, but return None if the service says that there is no such thing."""
        try:
            return await self.get(service, path, kind)
        except CloudError as error:
            if error.status == 404:
                return None
            raise

    async def send(
        self, service: Service, method: str, path: str, body: object, *, version: str = ""
    ) -> None:
        """Send a write, with no retries, since after a time-out it may have taken effect."""
        await self._run(lambda: self._request(service, method, path, version, json=body, connect_retries=0))

    async def version(self, service: Service) -> Version:
        return await self._run(lambda: self._version(service, getattr(self._connection(), service)))

    async def access(self) -> Any:
        """What Keystone says of the credentials: keystoneauth's `AccessInfo`."""

        def ask() -> Any:
            session = self._connection().session
            return session.auth.get_access(session)

        return await self._run(ask)

    async def _run(self, work: Callable[[], T]) -> T:
        """Run blocking work on a daemon thread, so that a hanging service cannot keep the process alive."""
        outcome = Future[T]()

        def run() -> None:
            with self._turns:
                if outcome.set_running_or_notify_cancel():
                    try:
                        outcome.set_result(work())
                    except CloudError as error:
                        outcome.set_exception(error)
                    except Exception as error:  # noqa: BLE001 - the SDK raises errors of any type
                        self._needs_login = True
                        outcome.set_exception(as_cloud_error(error))

        threading.Thread(target=run, name="openstack", daemon=True).start()
        return await asyncio.wrap_future(outcome)

    def _connection(self) -> Any:
        with self._lock:
            if (login := self._login) is None or self._needs_login or login.outdated:
                try:
                    login = self._login = Login(self._settings)
                    self._versions, self._bad_files, self._needs_login = {}, "", False
                except CloudError as error:
                    if login is None:
                        raise
                    if self._bad_files != str(error):
                        log.warning(
                            "the new credentials are unusable, so the old ones stay", cause=str(error)
                        )
                    self._bad_files = str(error)
            return login.connection

    def _version(self, service: Service, proxy: Any) -> Version:
        if (version := self._versions.get(service)) is None:
            (oldest, newest), found = _VERSIONS[service], proxy.get_endpoint_data()
            if not found or not found.max_microversion:
                self._needs_login = True
                raise CloudError(f"{_NAMES[service]} does not list its versions at {proxy.get_endpoint()}")
            if found.max_microversion < oldest:
                self._needs_login = True
                has, needed = (".".join(map(str, parts)) for parts in (found.max_microversion, oldest))
                raise CloudError(f"{_NAMES[service]} has microversion {has}, and Dunnage needs {needed}")
            version = self._versions[service] = min(newest, found.max_microversion)
        return version

    def _request(self, service: Service, method: str, path: str, version: str = "", **options: Any) -> bytes:
        proxy = getattr(self._connection(), service)
        if service in _VERSIONS:
            newest = self._version(service, proxy)
            options["microversion"] = version or ".".join(map(str, newest))
        # The log of a request would hold servers' user data.
        answer = proxy.request(path, method, raise_exc=False, skip_cache=True, log=False, **options)
        if not 200 <= answer.status_code < 300:
            cause = f"{_NAMES[service]} answered {method} {path} with {answer.status_code}"
            raise CloudError(cause + _why(answer.content), answer.status_code)
        if service == "compute":
            self.time = _date(answer.headers.get("Date", ""))
        return bytes(answer.content)


def _date(header: str) -> datetime:
    try:
        return parsedate_to_datetime(header).astimezone(UTC)
    except ValueError:
        return now()


def _why(body: bytes) -> str:
    """Return an error's message. Nova and Keystone wrap it under one key, and Placement has a list."""
    try:
        (error,) = msgspec.json.decode(body).values()
        words = error[0]["detail"] if isinstance(error, list) else error["message"]
        return ": " + " ".join(words.split())[:300]
    except (ValueError, LookupError, TypeError, AttributeError):
        return ""
