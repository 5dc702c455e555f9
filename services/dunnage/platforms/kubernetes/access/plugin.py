"""Runs a kubeconfig's exec plug-in, by the protocol of `client.authentication.k8s.io`."""

import asyncio
import errno
import os
import shutil
import sys
from contextlib import suppress
from datetime import datetime
from subprocess import DEVNULL, PIPE
from typing import Annotated, Any

import msgspec
from msgspec import Meta, Struct

from dunnage.platforms.kubernetes.access import BadCredentials
from dunnage.platforms.kubernetes.access.kubeconfig import Exec, Login

# The plug-in is ended after this long, unless a person may be typing into it.
_RUN_SECONDS = 120.0
_EXTENSION = "client.authentication.k8s.io/exec"


class Issued(Struct, frozen=True, rename="camel"):
    token: str | None = None
    client_certificate_data: str | None = None
    client_key_data: str | None = None
    expiration_timestamp: Annotated[datetime, Meta(tz=True)] | None = None


class _Answer(Struct, frozen=True, rename="camel"):
    api_version: str = ""
    kind: str = "ExecCredential"
    status: Issued | None = None


async def run_plugin(plugin: Exec, login: Login, authority: bytes, *, attended: bool) -> Issued:
    """Run a plug-in and return its credential. With `attended`, it may ask questions on the terminal."""
    name = f"the exec plug-in {plugin.command} of the user {login.user_name!r}"
    interactive = attended and plugin.interactive_mode != "Never" and bool(sys.stdin and sys.stdin.isatty())
    if plugin.interactive_mode == "Always" and not interactive:
        raise BadCredentials(f"{name} has interactiveMode: Always, but there is no terminal for it")
    spec: dict[str, Any] = {"interactive": interactive}
    if plugin.provide_cluster_info:
        spec["cluster"] = _cluster_info(login, authority)
    info = msgspec.json.encode({"kind": "ExecCredential", "apiVersion": plugin.api_version, "spec": spec})
    environment = {variable.name: variable.value for variable in plugin.env}
    try:
        process = await asyncio.create_subprocess_exec(
            _program(plugin, login),
            *plugin.args,
            env={**os.environ, **environment, "KUBERNETES_EXEC_INFO": info.decode()},
            stdin=None if interactive else DEVNULL,
            stdout=PIPE,
        )
    except (OSError, ValueError) as error:
        cause = error.strerror if isinstance(error, OSError) else "its args or env are not valid"
        hint = " ".join(plugin.install_hint.split()) if isinstance(error, FileNotFoundError) else ""
        raise BadCredentials(f"{name} cannot be run: {cause}. {hint}".strip()) from None
    try:
        async with asyncio.timeout(None if interactive else _RUN_SECONDS):
            output, _ = await process.communicate()
    except TimeoutError:
        raise BadCredentials(f"{name} did not end within {_RUN_SECONDS:g} s") from None
    finally:
        if process.returncode is None:
            with suppress(ProcessLookupError):
                process.kill()
    if process.returncode:
        raise BadCredentials(f"{name} failed with the exit status {process.returncode}")
    return _issued(output, plugin, name)


def _program(plugin: Exec, login: Login) -> str:
    """Find a plug-in's program. A bare name is looked for in our PATH, not in the one that `env` sets."""
    if os.sep in plugin.command:
        return str(login.user_file.parent / plugin.command)
    if found := shutil.which(plugin.command):
        return found
    raise FileNotFoundError(errno.ENOENT, "it is not on the PATH")


def _cluster_info(login: Login, authority: bytes) -> dict[str, Any]:
    cluster = login.cluster
    optional = {
        "tls-server-name": cluster.tls_server_name,
        "insecure-skip-tls-verify": cluster.insecure_skip_tls_verify,
        "certificate-authority-data": authority,
        "proxy-url": cluster.proxy_url,
        "disable-compression": cluster.disable_compression,
    }
    config = next((entry.extension for entry in cluster.extensions if entry.name == _EXTENSION), None)
    given = {key: value for key, value in optional.items() if value}
    return {"server": cluster.server, "config": config, **given}


def _issued(output: bytes, plugin: Exec, name: str) -> Issued:
    try:
        answer = msgspec.json.decode(output, type=_Answer)
    except (msgspec.DecodeError, UnicodeDecodeError):
        raise BadCredentials(f"{name} did not print an ExecCredential in JSON") from None
    if (answer.kind, answer.api_version) != ("ExecCredential", plugin.api_version):
        raise BadCredentials(f"{name} did not print an ExecCredential of {plugin.api_version}")
    issued = answer.status or Issued()
    if bool(issued.client_certificate_data) != bool(issued.client_key_data):
        raise BadCredentials(f"{name} printed only one of a certificate and its key")
    if not ((issued.token or "").strip() or issued.client_key_data):
        raise BadCredentials(f"{name} printed neither a token nor a certificate")
    return issued
