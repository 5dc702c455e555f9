"""The address of one server, which may hold a user and a password."""

from collections.abc import Container
from urllib.parse import SplitResult, urlsplit


def split_address(url: str, schemes: Container[str]) -> SplitResult | None:
    """None unless it has one of the schemes, a host, and no impossible port."""
    try:
        parts = urlsplit(url)
        reachable = parts.scheme in schemes and bool(parts.hostname) and parts.port != 0
    except ValueError:
        return None
    # A `/`, `?` or `#` in a password ends the host early, and part of the secret would pass for the host.
    return parts if reachable and "@" not in parts.path + parts.query + parts.fragment else None


def origin_of(parts: SplitResult) -> str:
    """Only the scheme, host and port, which are safe to show."""
    return f"{parts.scheme}://{parts.netloc.rpartition('@')[2]}"
