"""Sends instant queries to Prometheus over HTTP."""

import asyncio
import re
import ssl
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager
from urllib.parse import unquote, urlsplit

import httpx

from dunnage.files.text import read_secret
from dunnage.platforms.prometheus.answers import QueryFailed, Vector, read_vector
from dunnage.platforms.prometheus.settings import PrometheusSettings
from dunnage.runtime.base.tasks import describe

MAX_ANSWER = 32 * 2**20
_TOKEN = re.compile(r"[!-~]+")


@asynccontextmanager
async def connect(settings: PrometheusSettings) -> AsyncIterator[httpx.AsyncClient]:
    """Open a session for one poll, reading the token and the certificates anew. Raises `QueryFailed`."""
    headers, trust = await asyncio.to_thread(lambda: (_headers(settings), _trust(settings)))
    parts = urlsplit(settings.url)
    user = (unquote(parts.username or ""), unquote(parts.password or "")) if "@" in parts.netloc else None
    # With no redirects and no proxy from the environment, credentials go to the given address alone.
    async with httpx.AsyncClient(
        auth=user, headers=headers, verify=trust, timeout=None, follow_redirects=False, trust_env=False
    ) as http:
        yield http


async def ask(http: httpx.AsyncClient, settings: PrometheusSettings, promql: str) -> Vector:
    """Run one query. Raises `QueryFailed`."""
    parts, seconds, body = urlsplit(settings.url), settings.timeout.total_seconds(), bytearray()
    endpoint = f"{settings.origin}{parts.path.rstrip('/')}/api/v1/query"
    url = f"{endpoint}?{parts.query}" if parts.query else endpoint
    form = {"query": promql, "timeout": f"{seconds:.3f}"}
    try:
        # httpx's own time-outs are for each read, so an answer that trickles in would escape them.
        async with asyncio.timeout(seconds), http.stream("POST", url, data=form) as response:
            async for chunk in response.aiter_bytes():
                body += chunk
                if len(body) > MAX_ANSWER:
                    raise QueryFailed(f"the answer is over {MAX_ANSWER >> 20} MiB", "aggregate the query")
    except TimeoutError:
        raise QueryFailed(f"no answer within {settings.timeout}") from None
    except (httpx.NetworkError, OSError) as error:
        raise QueryFailed("the connection failed", describe(error)) from None
    except (httpx.HTTPError, httpx.InvalidURL) as error:
        # Their messages can quote a header or the URL.
        raise QueryFailed("the request failed", type(error).__name__) from None
    return read_vector(response.status_code, bytes(body))


def _headers(settings: PrometheusSettings) -> dict[str, str]:
    if settings.token_file is None:
        return {}
    try:
        token = read_secret(settings.token_file).strip()
    except OSError as error:
        raise QueryFailed(f"cannot read tokenFile {settings.token_file}", error.strerror or "") from None
    if not _TOKEN.fullmatch(token):
        raise QueryFailed(f"tokenFile {settings.token_file} must hold one token and nothing else")
    return {"Authorization": f"Bearer {token}"}


def _trust(settings: PrometheusSettings) -> ssl.SSLContext:
    if not settings.origin.startswith("https:"):
        return ssl.SSLContext(ssl.PROTOCOL_TLS_CLIENT)  # never used, so no certificates are loaded
    try:
        return ssl.create_default_context(cafile=settings.ca_file)
    except OSError as error:
        raise QueryFailed(f"cannot read caFile {settings.ca_file}", error.strerror or "") from None
