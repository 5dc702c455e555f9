"""The logins of private servers: making them, keeping them in the data folder, and finding them again.

A login is the part of an address before the `@`. While a private server runs, its whole address is in a
file such as `nats-4222.url`. The user's state folder links to that, so a command finds it from anywhere.
"""

import os
import re
import secrets
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from hashlib import sha256
from pathlib import Path
from tempfile import NamedTemporaryFile
from urllib.parse import SplitResult, unquote, unquote_to_bytes, urlsplit

from dunnage.cli.base.errors import BadInput

DEFAULT_DATA = Path("dunnage-data")
DEFAULT_PORTS = {"nats": 4222, "redis": 6379}
_USERS = {"nats": "dunnage", "redis": ""}
# NATS's clients differ on whether they decode `%`, and its settings give other signs a meaning.
_PLAIN = r"[A-Za-z0-9._~!*+=,;&()-]+"


def write_private(path: Path, text: str) -> None:
    """Replaces a file atomically with one that only its owner can read."""
    with NamedTemporaryFile("w", dir=path.parent, prefix=f"{path.name}.", delete=False) as file:
        file.write(text)
        file.flush()
        os.fsync(file.fileno())
    Path(file.name).replace(path)


def generated_login(data: Path, server: str) -> str:
    """Returns a server's login, which is made only once, so that programs keep access across restarts."""
    path = data / f"{server}-password"
    if not (path.exists() and re.fullmatch("[0-9a-f]{32,}", path.read_text(errors="replace"))):
        write_private(path, secrets.token_hex(24))
    return f"{_USERS[server]}:{path.read_text()}"


def given_login(server: str, url: str | None) -> str | None:
    """Returns the login in a private server's address. Raises `BadInput` if the server cannot use it."""
    parts = urlsplit(url or f"{server}://")
    if parts.scheme != server or parts.query:
        raise BadInput(
            f"a private server takes no TLS or options, so give its address as {server}://[USER:PASSWORD@]HOST"
            "; for your own use `dunnage run`"
        )
    if "@" not in parts.netloc:
        return None
    login = parts.netloc.rpartition("@")[0]
    if server == "nats" and not re.fullmatch(f"{_PLAIN}(:{_PLAIN})?", login):
        raise BadInput(
            "for a private NATS, give USER:PASSWORD or a token, of letters, digits and ._~!*+=,;&()-"
        )
    if server == "redis" and not re.fullmatch(f"({_PLAIN})?:.+", login):
        raise BadInput("for a private Redis, give :PASSWORD or USER:PASSWORD before the @")
    return login


def nats_settings(login: str) -> str:
    user, _, password = login.partition(":")
    demanded = f'user: "{user}", password: "{password}"' if password else f'token: "{user}"'
    return f"authorization {{ {demanded} }}\n"


def redis_settings(login: str) -> str:
    """Returns settings with a hash of the password. The default user keeps its rights, to load the data."""
    user, _, password = login.partition(":")
    digest = sha256(unquote_to_bytes(password)).hexdigest()
    closed = "" if user in ("", "default") else "user default off ~* &* +@all\n"
    return f"{closed}user {unquote(user) or 'default'} on #{digest} ~* &* +@all\n"


def with_login(url: str, login: str) -> str:
    return url.replace("://", f"://{login}@", 1)


def file_name(url: str) -> str:
    parts = urlsplit(url)
    return f"{parts.scheme}-{_host_and_port(parts)[1]}.url"


@contextmanager
def published(data: Path, url: str) -> Iterator[None]:
    """Let this user's commands find a server's whole address for as long as the block runs."""
    path = data.absolute() / file_name(url)
    write_private(path, url)
    links = [folder / path.name for folder in _state_folders()]
    for link in links:
        # Without a home that can be written, commands need DUNNAGE_DATA.
        with suppress(OSError):
            link.parent.mkdir(mode=0o700, parents=True, exist_ok=True)
            link.unlink(missing_ok=True)
            link.symlink_to(path)
    try:
        yield
    finally:
        for name in (*links, path):
            with suppress(OSError):
                name.unlink()


def with_saved_login(url: str) -> str:
    """Gives an address without a login that of the private server at the same host and port, if any."""
    parts = urlsplit(url)
    if parts.scheme not in DEFAULT_PORTS or re.search("[@,]", parts.netloc) or parts.query:
        return url
    found = []
    for folder in (Path(os.environ.get("DUNNAGE_DATA") or DEFAULT_DATA), *_state_folders()):
        with suppress(OSError, ValueError):
            path = folder / file_name(url)
            saved = urlsplit(path.read_text().strip())
            same_server = saved.scheme == parts.scheme and _host_and_port(saved) == _host_and_port(parts)
            if same_server and "@" in saved.netloc:
                found.append((path.stat().st_mtime, saved.netloc.rpartition("@")[0]))
    # A server that was killed has left an older file.
    return with_login(url, max(found)[1]) if found else url


def _host_and_port(parts: SplitResult) -> tuple[str | None, int]:
    host = "127.0.0.1" if parts.hostname == "localhost" else parts.hostname
    return host, parts.port or DEFAULT_PORTS[parts.scheme]


def _state_folders() -> list[Path]:
    """Returns the user's state folder, or none for a user without a home."""
    try:
        return [Path(os.environ.get("XDG_STATE_HOME") or Path.home() / ".local/state", "dunnage")]
    except RuntimeError:
        return []
