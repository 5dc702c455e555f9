"""Keeps one login's credentials fresh.

The context is resolved once. After that only credentials rotate: the files are read again every minute and
when a credential is refused, and a plug-in runs again when its credential nears its end or is refused.
Renewals run in the background, one at a time. Only a call that has no valid credential waits for one.
"""

import asyncio
import os
import re
import ssl
from base64 import b64decode, b64encode
from contextlib import suppress
from dataclasses import dataclass
from math import inf
from pathlib import Path
from time import time
from urllib.parse import quote

from dunnage.files.text import read_secret
from dunnage.platforms.kubernetes.access import BadCredentials
from dunnage.platforms.kubernetes.access.kubeconfig import Login, Source, User
from dunnage.platforms.kubernetes.access.plugin import Issued, run_plugin
from dunnage.platforms.kubernetes.access.proxies import proxy_for
from dunnage.platforms.kubernetes.access.tls import Tls
from dunnage.platforms.kubernetes.base.settings import Access
from dunnage.runtime.base.tasks import end
from dunnage.runtime.base.telemetry import log

_REREAD_SECONDS = 60.0
# However many calls are refused, a plug-in is started at most this often.
_PLUGIN_PAUSE_SECONDS = 1.0
_TOKEN = re.compile(r"[ -~]+")


@dataclass(frozen=True, slots=True, repr=False)
class Credential:
    """All that a request needs to reach the server and to be known there."""

    server: str
    proxy: str | None
    # It stays the same object for as long as connections that were made with it may be used.
    tls: ssl.SSLContext
    headers: tuple[tuple[str, str], ...]
    expires_at: float


class Credentials:
    def __init__(self, access: Access, *, attended: bool = False) -> None:
        """With `attended`, a person runs a command, and a plug-in may use the terminal."""
        self._source, self._attended = Source(access), attended
        self._login: Login | None = None
        if not attended:
            # A worker's first call may come hours from now, so the context is settled here. That call reports
            # any fault.
            with suppress(BadCredentials):
                self._login = self._source.read()
        self._current: Credential | None = None
        self._refused = False
        self._tls: tuple[Tls, ssl.SSLContext] | None = None
        # The plug-in's last answer, with the user's entry that it was run for.
        self._issued: tuple[User, Issued] | None = None
        self._renewal: asyncio.Task[Credential | BadCredentials] | None = None
        # These times are by the wall clock, since a plug-in's expiry is, and since it runs on during a
        # suspend.
        self._renew_at = self._plugin_ended_at = 0.0

    async def get(self) -> Credential:
        valid = self._current if self._is_valid() else None
        if valid and time() < self._renew_at:
            return valid
        if self._renewal is None or self._renewal.done():
            self._renewal = asyncio.create_task(self._renew())
        if valid:
            return valid
        outcome = await asyncio.shield(self._renewal)
        if isinstance(outcome, BadCredentials):
            raise BadCredentials(str(outcome))
        return outcome

    def refuse(self, credential: Credential) -> None:
        """Call when the server has answered 401. It changes nothing if the credential was renewed since."""
        self._refused = self._refused or credential is self._current

    async def close(self) -> None:
        if self._renewal:
            await end(self._renewal)

    def _is_valid(self) -> bool:
        return self._current is not None and not self._refused and time() < self._current.expires_at

    async def _renew(self) -> Credential | BadCredentials:
        try:
            self._login = await asyncio.to_thread(self._reread)
            self._current, self._refused = await self._credential(self._login), False
            return self._current
        except BadCredentials as error:
            if self._is_valid():
                log.warning("the last credentials stay in use", cause=str(error))
            return error
        finally:
            left = self._current.expires_at - time() if self._current else 0
            self._renew_at = time() + min(_REREAD_SECONDS, left / 2)

    def _reread(self) -> Login:
        # A command reads the kubeconfig only once, since it may have been given a pipe.
        if self._login is None or self._attended:
            return self._login or self._source.read()
        try:
            if (login := self._source.read()).fixed == self._login.fixed:
                return login
            cause = f"the context {login.context!r} now has another server or user, which takes a restart"
        except BadCredentials as error:
            cause = str(error)
        log.warning("the kubeconfig stays in use as it was", cause=cause)
        return self._login

    async def _credential(self, login: Login) -> Credential:
        cluster, user = login.cluster, login.user
        proxy, headers = proxy_for(cluster, os.environ), _plain_headers(login)
        authority = certificate = key = b""
        token, expires_at = None, inf
        # kubectl sends no credentials without TLS.
        if cluster.has_tls:
            path, data = cluster.certificate_authority, cluster.certificate_authority_data
            authority = _pem("certificate-authority", login.cluster_file, path, data)
            if user.has_own_credentials:
                token, (certificate, key) = _token(login), _certificate(login)
            else:
                issued = await self._from_plugin(login, authority)
                token, expires_at = issued.token, _expiry(issued)
                certificate = (issued.client_certificate_data or "").encode()
                key = (issued.client_key_data or "").encode()
            headers += _authorization(login, token)
        tls = Tls(cluster.tls_server_name, cluster.insecure_skip_tls_verify, authority, certificate, key)
        if self._tls is None or self._tls[0] != tls:
            self._tls = tls, tls.context()
        return Credential(cluster.url, proxy, self._tls[1], tuple(headers), expires_at)

    async def _from_plugin(self, login: Login, authority: bytes) -> Issued:
        assert login.user.exec is not None
        user, issued = self._issued or (None, Issued())
        if user == login.user and self._is_valid() and _expiry(issued) - time() > _REREAD_SECONDS:
            return issued
        await asyncio.sleep(min(self._plugin_ended_at - time(), 0) + _PLUGIN_PAUSE_SECONDS)
        try:
            issued = await run_plugin(login.user.exec, login, authority, attended=self._attended)
        finally:
            self._plugin_ended_at = time()
        self._issued = login.user, issued
        return issued


def _expiry(issued: Issued) -> float:
    return issued.expiration_timestamp.timestamp() if issued.expiration_timestamp else inf


def _plain_headers(login: Login) -> list[tuple[str, str]]:
    """The headers that hold no secret."""
    user, headers = login.user, [("User-Agent", "dunnage"), ("Accept", "application/json")]
    headers += [("Accept-Encoding", "identity" if login.cluster.disable_compression else "gzip")]
    headers += [("Impersonate-User", user.as_user)] if user.as_user else []
    headers += [("Impersonate-Uid", user.as_uid)] if user.as_uid else []
    headers += [("Impersonate-Group", group) for group in user.as_groups]
    for key, values in user.as_user_extra.items():
        headers += [(f"Impersonate-Extra-{quote(key, safe='')}", value) for value in values]
    return headers


def _authorization(login: Login, token: str | None) -> list[tuple[str, str]]:
    if token:
        if not _TOKEN.fullmatch(token.strip()):
            raise BadCredentials(f"the token of the user {login.user_name!r} is not one line of ASCII")
        return [("Authorization", f"Bearer {token.strip()}")]
    if login.user.username:
        pair = f"{login.user.username}:{login.user.password}"
        return [("Authorization", f"Basic {b64encode(pair.encode()).decode()}")]
    return []


def _token(login: Login) -> str:
    """Return the token in `tokenFile`, or else `token` while that file is missing or empty."""
    user = login.user
    if not user.token_file:
        return user.token
    path = login.user_file.parent / user.token_file
    try:
        token, cause = read_secret(path).strip(), "it is empty"
    except OSError as error:
        token, cause = "", error.strerror or "it cannot be read"
    if not (token or user.token):
        raise BadCredentials(f"cannot read the tokenFile{_place(login.user_file, user.token_file)}: {cause}")
    return token or user.token


def _certificate(login: Login) -> tuple[bytes, bytes]:
    user = login.user
    if not user.has_certificate:
        return b"", b""
    return (
        _pem("client-certificate", login.user_file, user.client_certificate, user.client_certificate_data),
        _pem("client-key", login.user_file, user.client_key, user.client_key_data),
    )


def _pem(field: str, holder: Path, path: str, data: str) -> bytes:
    """Return the PEM from a field's file or from its `-data` twin, or nothing if neither is set."""
    if not (path or data):
        return b""
    try:
        pem = (holder.parent / path).read_bytes() if path else b64decode("".join(data.split()), validate=True)
    except OSError as error:
        raise BadCredentials(f"cannot read the {field}{_place(holder, path)}: {error.strerror}") from None
    except ValueError:
        raise BadCredentials(f"{holder}: {field}{' is no path' if path else '-data is not base64'}") from None
    if not pem.strip():
        raise BadCredentials(f"{holder}: the {field} is empty")
    return pem


def _place(holder: Path, path: str) -> str:
    """Say where a file is, for a message. Only an existing folder is named, as the path may be a secret."""
    folder = (holder.parent / path).parent
    return f" in {folder}" if os.path.isdir(folder) else f" that {holder} names"  # noqa: PTH112
