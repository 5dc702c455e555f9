"""Reads kubeconfig files and merges them, by the rules of client-go's `clientcmd`."""

import json
import os
from collections.abc import Iterator
from contextlib import nullcontext, suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import msgspec
import yaml
from msgspec import Struct, field

from dunnage.files.errors import BadFile
from dunnage.files.text import read_text
from dunnage.platforms.kubernetes.access import BadCredentials
from dunnage.platforms.kubernetes.base.kinds import without_nulls
from dunnage.platforms.kubernetes.base.settings import Access
from dunnage.runtime.base.addresses import split_address

EXEC_V1, EXEC_BETA = "client.authentication.k8s.io/v1", "client.authentication.k8s.io/v1beta1"


class Extension(Struct, frozen=True):
    name: str = ""
    extension: Any = None


class Cluster(Struct, frozen=True, rename="kebab"):
    server: str = ""
    tls_server_name: str = ""
    insecure_skip_tls_verify: bool = False
    certificate_authority: str = ""
    certificate_authority_data: str = ""
    proxy_url: str = ""
    disable_compression: bool = False
    extensions: tuple[Extension, ...] = ()

    @property
    def url(self) -> str:
        return (self.server if "://" in self.server else f"http://{self.server}").rstrip("/")

    @property
    def has_tls(self) -> bool:
        return self.url.lower().startswith("https:")


class Variable(Struct, frozen=True):
    name: str = ""
    value: str = ""


class Exec(Struct, frozen=True, rename="camel"):
    command: str = ""
    args: tuple[str, ...] = ()
    env: tuple[Variable, ...] = ()
    api_version: str = ""
    install_hint: str = ""
    provide_cluster_info: bool = False
    interactive_mode: str = ""


class User(Struct, frozen=True, rename="kebab"):
    client_certificate: str = ""
    client_certificate_data: str = ""
    client_key: str = ""
    client_key_data: str = ""
    token: str = ""
    token_file: str = field(default="", name="tokenFile")
    username: str = ""
    password: str = ""
    as_user: str = field(default="", name="as")
    as_uid: str = ""
    as_groups: tuple[str, ...] = ()
    as_user_extra: dict[str, tuple[str, ...]] = {}
    auth_provider: dict[str, Any] | None = None
    exec: Exec | None = None

    @property
    def has_certificate(self) -> bool:
        return bool(self.client_certificate or self.client_certificate_data)

    @property
    def has_own_credentials(self) -> bool:
        """Whether it needs no plug-in. kubectl then runs none."""
        return bool(self.token or self.token_file or self.username or self.has_certificate)


class _Context(Struct, frozen=True):
    cluster: str = ""
    user: str = ""


class _Named(Struct, frozen=True):
    """An item of any of the three lists."""

    name: str = ""
    cluster: Cluster = Cluster()
    user: User = User()
    context: _Context = _Context()


class _File(Struct, frozen=True, rename="kebab"):
    kind: str = "Config"
    api_version: str = field(default="v1", name="apiVersion")
    current_context: str = ""
    clusters: tuple[_Named, ...] = ()
    users: tuple[_Named, ...] = ()
    contexts: tuple[_Named, ...] = ()


@dataclass(frozen=True, slots=True, repr=False)
class Login:
    """One context's cluster and user. A relative path in either starts at the folder of its own file."""

    context: str
    cluster: Cluster
    cluster_file: Path
    user_name: str
    user: User
    user_file: Path

    @property
    def fixed(self) -> tuple[object, ...]:
        """The server and the identity, which must not change while a process runs. Credentials may rotate."""
        cluster, user = self.cluster, self.user
        place = cluster.url, cluster.tls_server_name, cluster.insecure_skip_tls_verify, cluster.proxy_url
        role = user.as_user, user.as_uid, user.as_groups, user.as_user_extra
        return place, self.user_name, self.user_file, role


class Source:
    """Finds the login where the settings and the environment pointed when this object was made."""

    def __init__(self, access: Access) -> None:
        named = access.kubeconfig or os.environ.get("KUBECONFIG")
        self._context, self._account = access.context, Path(access.service_account_dir).absolute()
        self._service = None if named else _service_address()
        self._name = named or "~/.kube/config"
        # Unlike `Path.expanduser`, this leaves the name of an unknown user as it is.
        paths = (os.path.expanduser(path) for path in self._name.split(os.pathsep) if path)  # noqa: PTH111
        self._paths = list(dict.fromkeys(Path(path).absolute() for path in paths))

    def read(self) -> Login:
        """Read the login. The first success settles the context, whatever `current-context` says later.

        As for kubectl, a pod's service account serves only if ~/.kube/config chooses no context.
        """
        files = {path: _read_file(path) for path in self._paths if os.path.exists(path)}  # noqa: PTH110
        if self._service and not (self._context or any(file.current_context for file in files.values())):
            self._paths = []
            cluster = Cluster(server=self._service, certificate_authority="ca.crt")
            token = self._account / "token"
            return Login("in-cluster", cluster, token, "service account", User(token_file="token"), token)
        if not files:
            raise BadCredentials(f"there is no kubeconfig at {self._name}")
        login = self._resolve(files)
        context = login.context
        for fault in _cluster_faults(login.cluster):
            raise BadCredentials(f"{login.cluster_file}: the cluster of the context {context!r} {fault}")
        for fault in _user_faults(login.user, login.cluster):
            raise BadCredentials(f"{login.user_file}: the user {login.user_name!r} {fault}")
        self._context = context
        return login

    def _resolve(self, files: dict[Path, _File]) -> Login:
        def first(section: str, name: str) -> tuple[_Named, Path]:
            for path, file in files.items():
                for entry in getattr(file, f"{section}s"):
                    if entry.name == name:
                        return entry, path
            raise BadCredentials(f"{self._name} has no {section} {name!r}")

        current = (file.current_context for file in files.values() if file.current_context)
        if not (name := self._context or next(current, "")):
            raise BadCredentials(f"{self._name} has no current-context; name a context")
        context, context_file = first("context", name)
        cluster, cluster_file = first("cluster", context.context.cluster)
        user, user_file = _Named(), context_file
        # A server without TLS, such as `kubectl proxy`, is sent no credentials and so needs no user.
        with nullcontext() if cluster.cluster.has_tls else suppress(BadCredentials):
            user, user_file = first("user", context.context.user)
        return Login(name, cluster.cluster, cluster_file, user.name, user.user, user_file)


def _service_address() -> str | None:
    host, port = os.environ.get("KUBERNETES_SERVICE_HOST"), os.environ.get("KUBERNETES_SERVICE_PORT")
    if not (host and port):
        return None
    return f"https://[{host}]:{port}" if ":" in host else f"https://{host}:{port}"


class _Loader(yaml.SafeLoader):
    """Leaves a date as text, as kubectl does."""


_Loader.add_constructor("tag:yaml.org,2002:timestamp", lambda _, node: node.value)


def _read_file(path: Path) -> _File:
    try:
        # An extension is passed to a plug-in as it is.
        file = msgspec.convert(without_nulls(_parse(read_text(path)), verbatim="extension") or {}, _File)
    except BadFile as error:
        raise BadCredentials(str(error)) from None
    except (yaml.YAMLError, ValueError, RecursionError) as error:
        if isinstance(error, msgspec.ValidationError):
            raise BadCredentials(f"{path} is not a kubeconfig: {error}") from None
        # Its message quotes the file, which holds secrets.
        mark = getattr(error, "problem_mark", None)
        raise BadCredentials(f"{path}{f':{mark.line + 1}' if mark else ''} is not valid YAML") from None
    if (file.kind or "Config", file.api_version or "v1") != ("Config", "v1"):
        raise BadCredentials(f"{path} is not a kubeconfig, whose kind is Config and whose apiVersion is v1")
    for section, entries in (("cluster", file.clusters), ("user", file.users), ("context", file.contexts)):
        names = [entry.name for entry in entries]
        if len(set(names)) < len(names):
            raise BadCredentials(f"{path} has the {section} {max(names, key=names.count)!r} twice")
    return file


def _parse(text: str) -> Any:
    """Parse the first document. JSON is tried first, since PyYAML refuses its tabs."""
    with suppress(ValueError):
        return json.loads(text)
    return next(yaml.load_all(text, _Loader), None)


def _cluster_faults(cluster: Cluster) -> Iterator[str]:
    if not cluster.server:
        yield "names no server"
    parts = split_address(cluster.url, ("http", "https"))
    if parts is None or parts.query or parts.fragment or len(cluster.server.split()) != 1:
        yield "has a server that is not an address like https://host:6443"
    elif "@" in parts.netloc:
        yield "has a user or a password in its server's address; give those under `users`"
    if cluster.certificate_authority and cluster.certificate_authority_data:
        yield "has both certificate-authority and certificate-authority-data"
    has_authority = cluster.certificate_authority or cluster.certificate_authority_data
    if cluster.has_tls and has_authority and cluster.insecure_skip_tls_verify:
        yield "has both a certificate-authority and insecure-skip-tls-verify"


def _user_faults(user: User, cluster: Cluster) -> Iterator[str]:
    if not user.as_user and (user.as_uid or user.as_groups or user.as_user_extra):
        yield "has as-uid, as-groups or as-user-extra without `as`"
    extras = (value for values in user.as_user_extra.values() for value in values)
    if not all(text.isprintable() for text in (user.as_user, user.as_uid, *user.as_groups, *extras)):
        yield "has a control character in as, as-uid, as-groups or as-user-extra"
    if not cluster.has_tls:
        return
    if user.auth_provider is not None:
        yield "has an auth-provider, which is not supported; use an exec plug-in, such as kubelogin for OIDC"
    if (user.token or user.token_file) and (user.username or user.password):
        yield "has both a token and a username or password"
    if user.client_certificate and user.client_certificate_data:
        yield "has both client-certificate and client-certificate-data"
    if user.has_certificate and bool(user.client_key) == bool(user.client_key_data):
        yield "needs exactly one of client-key and client-key-data for its certificate"
    if user.exec:
        yield from _exec_faults(user.exec)
    elif not user.has_own_credentials:
        yield "has no credentials: no token, tokenFile, client-certificate, username or exec"


def _exec_faults(plugin: Exec) -> Iterator[str]:
    if not plugin.command:
        yield "has an exec without a command"
    if plugin.api_version not in (EXEC_V1, EXEC_BETA):
        yield f"has an exec whose apiVersion is neither {EXEC_V1} nor {EXEC_BETA}"
    mode = plugin.interactive_mode or ("IfAvailable" if plugin.api_version == EXEC_BETA else "")
    if mode not in ("Never", "IfAvailable", "Always"):
        yield "has an exec whose interactiveMode is not Never, IfAvailable or Always"
    if not all(variable.name for variable in plugin.env):
        yield "has an exec with an env that has no name"
