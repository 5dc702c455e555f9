"""The settings of the HTTP API: its tokens, its certificate and where it may listen."""

from contextlib import suppress
from ipaddress import ip_address
from typing import Annotated, Literal

from msgspec import Meta

from dunnage.files.text import read_secret
from dunnage.runtime.base.tasks import Interrupted
from dunnage_schemas.base import Name, SecretSettings


def is_loopback(host: str) -> bool:
    with suppress(ValueError):
        return ip_address(host).is_loopback
    return host == "localhost"


class ApiSettings(SecretSettings, frozen=True, kw_only=True):
    SECRETS = ("token",)

    token: Annotated[str, Meta(min_length=1)] | None = None
    # The file is read for each request, so that a mounted Secret can be rotated.
    token_file: Name | None = None
    # A second token, which may read and do nothing else.
    read_token_file: Name | None = None
    # This lets the API listen beyond loopback with no token. `localhost` is for a port that is forwarded from
    # loopback.
    open: bool | Literal["localhost"] = False
    # A second address, `host:port`, that serves the same routes with this certificate.
    https: str | None = None
    cert_file: Name | None = None
    key_file: Name | None = None
    max_body_bytes: Annotated[int, Meta(ge=1024, le=2**30)] = 8 * 2**20

    def __post_init__(self) -> None:
        if self.token and self.token_file:
            raise ValueError("give either token or tokenFile")
        if not bool(self.https) == bool(self.cert_file) == bool(self.key_file):
            raise ValueError("give https, certFile and keyFile together, or none of them")
        if self.token and len(self.token.split()) != 1:
            raise ValueError("the token must be one word")

    def current_token(self) -> bytes | None:
        """Return the token, or None if callers need none. Raises `Interrupted` if its file is unusable."""
        if self.token_file is None:
            return self.token.strip().encode() if self.token else None
        return _token_in(self.token_file, "tokenFile")

    def current_read_token(self) -> bytes | None:
        """Return the read-only token, if there is one. Raises `Interrupted` if its file is unusable."""
        return _token_in(self.read_token_file, "readTokenFile") if self.read_token_file else None


def _token_in(path: str, key: str) -> bytes:
    try:
        token = read_secret(path).strip().encode()
    except OSError as error:
        raise Interrupted(f"cannot read api.{key} {path}: {error.strerror}") from None
    if len(token.split()) != 1:
        raise Interrupted(f"api.{key} {path} must hold one token and nothing else")
    return token
