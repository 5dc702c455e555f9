"""Parses a server's address, and shows it without the user and password that it may hold."""

import re
from collections.abc import Container
from urllib.parse import SplitResult, urlsplit

_HOST = re.compile(r"([\w.-]+|\[[^\]]+\])(:[0-9]*)?")


def split_address(url: str, schemes: Container[str]) -> SplitResult | None:
    """Split an address. Returns None unless it has one of the schemes, a host, and a possible port."""
    try:
        parts = urlsplit(url)
        reachable = parts.scheme in schemes and bool(parts.hostname) and parts.port != 0
    except ValueError:
        return None
    return parts if reachable and has_plain_hosts(parts) else None


def has_plain_hosts(parts: SplitResult) -> bool:
    """Whether the hosts are free of any part of a secret, and so may be shown and called.

    A `/`, `?` or `#` in a password ends the host early, and a mistyped `@` joins the secret to the host.
    """
    hosts = parts.netloc.rpartition("@")[2].split(",")
    return "@" not in parts.path + parts.query + parts.fragment and all(map(_HOST.fullmatch, hosts))


def without_secrets(url: str) -> str:
    """Return only the scheme, hosts and ports of an address, which are safe to show."""
    scheme, _, rest = url.partition("://") if "://" in url else ("", "", url)
    hosts = re.split(r"[/?#]", rest.rpartition("@")[2])[0]
    return f"{scheme.lower()}://{hosts}".removeprefix("://")
