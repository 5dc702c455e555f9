"""The SDK's configuration for a cluster, read anew at each call so that rotated credentials are seen."""

import os
from pathlib import Path
from urllib.parse import urlsplit
from urllib.request import getproxies, proxy_bypass

import yaml
from kubernetes.aio.client import Configuration
from kubernetes.aio.config import ConfigException, load_kube_config
from kubernetes.aio.config.incluster_config import InClusterConfigLoader

from dunnage.files.text import NOT_UTF8
from dunnage.platforms.kubernetes.settings import Access
from dunnage.runtime.tasks import Interrupted

TOKEN = "BearerToken"


class BadCredentials(Interrupted):
    """The kubeconfig or the service account's files cannot be used."""


async def load(access: Access) -> Configuration:
    configuration = Configuration()
    paths = access.kubeconfig or os.environ.get("KUBECONFIG")
    in_cluster = not paths and not access.context and "KUBERNETES_SERVICE_HOST" in os.environ
    source = access.service_account_dir if in_cluster else paths or "~/.kube/config"
    try:
        if in_cluster:
            loader = InClusterConfigLoader(f"{source}/token", f"{source}/ca.crt", try_refresh_token=False)  # type: ignore[no-untyped-call]
            loader.load_and_set(configuration)  # type: ignore[no-untyped-call]
        elif any(Path(path).expanduser().exists() for path in source.split(os.pathsep) if path):
            await load_kube_config(source, access.context, configuration, persist_config=False)  # type: ignore[no-untyped-call]
        else:
            raise BadCredentials(f"there is no kubeconfig at {source}")
    except yaml.YAMLError as error:
        # Its message quotes the file, which holds secrets.
        mark = getattr(error, "problem_mark", None)
        raise BadCredentials(f"{source}{f':{mark.line + 1}' if mark else ''} is not valid YAML") from None
    except (ConfigException, OSError) as error:
        raise BadCredentials(f"cannot use the credentials in {source}: {error}") from None
    except UnicodeDecodeError:
        raise BadCredentials(f"{source} {NOT_UTF8}") from None
    except (AttributeError, KeyError, TypeError, ValueError):
        raise BadCredentials(f"{source} is not a kubeconfig") from None
    if configuration.host == Configuration().host:
        raise BadCredentials(f"{source} names no server")
    if TOKEN in configuration.api_key:
        configuration.api_key[TOKEN] = configuration.api_key[TOKEN].strip()
    # Left to itself, the client would look for a proxy anew for each request, in another thread.
    server = urlsplit(configuration.host)
    proxied = server.scheme in getproxies() and not proxy_bypass(server.hostname or "")
    configuration.client_session_kwargs = {"trust_env": proxied}
    return configuration


def transport(configuration: Configuration) -> tuple[object, ...]:
    """All that a connection depends on. A token is not part of it."""
    files = (configuration.ssl_ca_cert, configuration.cert_file, configuration.key_file)
    return configuration.host, configuration.verify_ssl, *(Path(one).read_bytes() for one in files if one)
