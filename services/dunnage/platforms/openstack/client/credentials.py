"""Logs in with openstacksdk, from files that may be replaced while Dunnage runs. Every call blocks."""

import json
import logging
import os
from collections.abc import Hashable, Iterator
from pathlib import Path
from typing import Any

import yaml
from keystoneauth1.exceptions import HttpError
from openstack.config import OpenStackConfig
from openstack.config.cloud_region import CloudRegion
from openstack.config.loader import CONFIG_FILES, SECURE_FILES
from openstack.connection import Connection

from dunnage.files.text import read_secret, why_not_plain_utf8
from dunnage.platforms.openstack.base.errors import BadCredentials, CloudError
from dunnage.platforms.openstack.base.settings import OpenStackSettings
from dunnage.runtime.base.tasks import describe

# The keys of Cortex's Secret that are not the variable's name in camel case.
_ALIASES = {"url": "auth_url", "availability": "interface"}
_NOT_AUTH = ("auth_type", "interface", "region_name")
_AUTH = frozenset(
    {"auth_url", "username", "user_id", "password", "project_name", "project_id"}
    | {f"{owner}_domain_{field}" for owner in ("user", "project") for field in ("name", "id")}
    | {f"application_credential_{field}" for field in ("id", "name", "secret")}
)

# A failure is reported once, with its cause, in place of their warnings at every try.
for _library in ("keystoneauth", "openstack"):
    logging.getLogger(_library).setLevel(logging.ERROR)


class Login:
    """One connection, and what the files that it was made from looked like then."""

    def __init__(self, settings: OpenStackSettings) -> None:
        self._stamps: dict[str, Hashable] = {}
        try:
            self._watch(settings.secret_folder, *_secret_files(settings))
            self.connection = Connection(config=self._region(settings))
        except yaml.YAMLError as error:
            # Its own text may quote a secret.
            mark = getattr(error, "problem_mark", None)
            where = f"{mark.name}, line {mark.line + 1}," if mark else "a clouds.yaml"
            raise BadCredentials(f"cannot log in to OpenStack: {where} is not valid YAML") from None
        except (AttributeError, TypeError):
            cause = "a key of the cloud has no value, or one of the wrong kind"
            raise BadCredentials(f"cannot log in to OpenStack: {cause}") from None
        except Exception as error:  # noqa: BLE001 - the SDK answers a bad file with errors of any type
            raise BadCredentials(f"cannot log in to OpenStack: {describe(error)}") from None

    @property
    def outdated(self) -> bool:
        return any(_stamp(file) != stamp for file, stamp in self._stamps.items())

    def _watch(self, *files: str | None) -> None:
        for file in filter(None, files):
            self._stamps.setdefault(file, _stamp(file))

    def _region(self, settings: OpenStackSettings) -> CloudRegion:
        loader = _loader(settings)
        self._watch(loader.config_filename, loader.secure_config_filename)
        given = {
            "region_name": settings.region,
            "interface": settings.interface,
            "cacert": settings.ca_file,
            "cert": settings.cert_file,
            "key": settings.key_file,
            "api_timeout": settings.timeout.total_seconds(),
        }
        options: dict[str, Any] = _secret(settings) | {name: value for name, value in given.items() if value}
        if settings.cloud is None and loader.default_cloud is None:
            raise ValueError(f"name one of the clouds: {', '.join(loader.get_cloud_names())}")
        region = loader.get_one(settings.cloud, **options)
        for file in filter(None, map(region.config.get, ("cacert", "cert", "key"))):
            self._watch(path := str(Path(file).expanduser()))
            Path(path).stat()
        return region


class _Config(OpenStackConfig):
    def auth_config_hook(self, config: dict[str, Any]) -> dict[str, Any]:
        given = (config.get("auth") or {}) | config
        if config.get("auth_type") == "password":
            if "application_credential_secret" in given:
                config["auth_type"] = "v3applicationcredential"
            elif "auth_url" not in given:
                raise ValueError("there is no auth_url; name a cloud of clouds.yaml, or set OS_AUTH_URL")
            elif "password" not in given:
                raise ValueError("there is neither a password nor an application_credential_secret")
        return config


def as_cloud_error(error: BaseException) -> CloudError:
    """Convert an error of the SDK, without the layers that its HTTP libraries wrap around the cause."""
    if isinstance(error, HttpError):
        if error.http_status == 401:
            return CloudError("Keystone does not accept the credentials")
        return CloudError(f"{error.url} answered {error.http_status}: {error.message:.300}")
    url, cause = None, error
    while deeper := cause.__cause__ or cause.__context__:
        cause = deeper
        url = url or getattr(getattr(cause, "request", None), "url", None)
    if url:
        why = getattr(cause, "strerror", None) or describe(cause)
        return CloudError(f"cannot reach {url.partition('?')[0]}: {why}")
    if absent := describe(error).partition("not present in the service catalog: ")[2]:
        return CloudError(f"Keystone lists no such endpoint; check region, interface and project: {absent}")
    return CloudError(f"OpenStack: {describe(error)}")


def _loader(settings: OpenStackSettings) -> OpenStackConfig:
    if settings.secret_folder:
        return _Config(load_yaml_config=False, load_envvars=False, app_name="dunnage")
    if settings.clouds_file is None:
        _check_readable([os.environ.get("OS_CLIENT_CONFIG_FILE", ""), *CONFIG_FILES])
        _check_readable([os.environ.get("OS_CLIENT_SECURE_FILE", ""), *SECURE_FILES])
        return _Config(app_name="dunnage")
    (clouds := Path(settings.clouds_file)).stat()
    files, secure = [str(clouds)], [str(clouds.with_name("secure.yaml"))]
    _check_readable(files)
    _check_readable(secure)
    return _Config(files, secure_files=secure, load_envvars=False, app_name="dunnage")


def _check_readable(candidates: list[str]) -> None:
    """Raise if the first file that exists is unreadable. The SDK would silently use another one."""
    if path := next((Path(name) for name in candidates if name and Path(name).exists()), None):
        try:
            with path.open() as file:
                (json.load if path.suffix == ".json" else yaml.safe_load)(file)
        except UnicodeDecodeError:
            raise ValueError(why_not_plain_utf8(path)) from None


def _secret_files(settings: OpenStackSettings) -> Iterator[str]:
    for path in sorted(Path(settings.secret_folder).iterdir()) if settings.secret_folder else ():
        if path.is_file() and not path.name.startswith("."):
            yield str(path)


def _secret(settings: OpenStackSettings) -> dict[str, Any]:
    """Read the options in a secret folder, whose files are named like `OS_PROJECT_NAME` or `projectName`."""
    auth = {}
    for path in map(Path, _secret_files(settings)):
        name = path.name.removeprefix("OS_").lower() if path.name.isupper() else path.name
        name = "".join(f"_{letter.lower()}" if letter.isupper() else letter for letter in name)
        name = _ALIASES.get(name, name)
        if (name in _AUTH or name in _NOT_AUTH) and (value := read_secret(path)):
            auth[name] = value
    options: dict[str, Any] = {name: auth.pop(name) for name in _NOT_AUTH if name in auth}
    return options | {"auth": auth} if auth else options


def _stamp(file: str) -> Hashable:
    try:
        found = Path(file).stat()
    except OSError:
        return None
    return found.st_ino, found.st_mtime_ns, found.st_size
