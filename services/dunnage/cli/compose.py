"""Makes the logins of the Compose file's servers. Its service `credentials` runs this first, as root.

The containers share one volume with the logins. The data folder on the host gets the published addresses,
and belongs to whoever owns the Compose file.
"""

import os
from pathlib import Path
from typing import Annotated

import typer

from dunnage.cli.local import logins
from dunnage.cli.local.servers import SYNC_ALWAYS

# The workers run as this user in the image.
_IMAGE_USER = 10001


def prepare(
    shared: Annotated[Path, typer.Option()],
    host_data: Annotated[Path, typer.Option()],
    owner_of: Annotated[Path, typer.Option()],
    nats_port: Annotated[int, typer.Option()],
    redis_port: Annotated[int, typer.Option()],
) -> None:
    owner = owner_of.stat()
    _set_owner(host_data, owner.st_uid, owner.st_gid)
    host_data.chmod(0o700)
    for server, variable, port, settings in (
        ("nats", "DUNNAGE_NATS_URL", nats_port, lambda login: SYNC_ALWAYS + logins.nats_settings(login)),
        ("redis", "DUNNAGE_REDIS_URL", redis_port, logins.redis_settings),
    ):
        login = logins.generated_login(shared, server)
        logins.write_private(shared / f"{server}.conf", settings(login))
        for folder, url, user, group in (
            (shared, os.environ[variable], _IMAGE_USER, _IMAGE_USER),
            (host_data, f"{server}://127.0.0.1:{port}", owner.st_uid, owner.st_gid),
        ):
            logins.write_private(path := folder / logins.file_name(url), logins.with_login(url, login))
            _set_owner(path, user, group)
    # Redis runs as a user of its own, and its settings hold only a hash.
    (shared / "redis.conf").chmod(0o644)


def _set_owner(path: Path, user: int, group: int) -> None:
    if os.geteuid() == 0:
        os.chown(path, user, group)


if __name__ == "__main__":
    app = typer.Typer(add_completion=False, pretty_exceptions_enable=False)
    app.command()(prepare)
    app()
