"""Chooses the proxy that leads to an API server, by the rules of Go's `httpproxy`."""

import re
from collections.abc import Mapping
from ipaddress import IPv4Address, IPv6Address, ip_address, ip_network
from urllib.parse import urlsplit

from dunnage.platforms.kubernetes.access import BadCredentials
from dunnage.platforms.kubernetes.access.kubeconfig import Cluster
from dunnage.runtime.base.addresses import split_address

_SCHEMES = ("http", "https", "socks5")
_HOST_AND_PORT = re.compile(r"\[(.+)\]:(\d*)|([^:]+):(\d*)")


def proxy_for(cluster: Cluster, environment: Mapping[str, str]) -> str | None:
    """Return the proxy's address, if any. A cluster's own `proxy-url` wins, whatever `NO_PROXY` says."""

    def variable(name: str) -> str:
        return environment.get(name) or environment.get(name.lower(), "")

    if cluster.proxy_url:
        return _checked(cluster.proxy_url, "proxy-url")
    server = urlsplit(cluster.url)
    name, port = f"{server.scheme.upper()}_PROXY", server.port or (443 if cluster.has_tls else 80)
    if not (proxy := variable(name)) or _is_exempt(server.hostname or "", port, variable("NO_PROXY")):
        return None
    # Go leaves it to a SOCKS proxy to resolve names under either scheme.
    return _checked(proxy.replace("socks5h://", "socks5://") if "://" in proxy else f"http://{proxy}", name)


def _checked(proxy: str, name: str) -> str:
    if split_address(proxy, _SCHEMES) is None:
        raise BadCredentials(f"{name} is not an address that starts with http://, https:// or socks5://")
    return proxy


def _is_exempt(host: str, port: int, no_proxy: str) -> bool:
    address = _address(host)
    if host == "localhost" or (address and address.is_loopback):
        return True
    entries = filter(None, (entry.strip() for entry in no_proxy.lower().split(",")))
    return any(_matches(entry, host, port) for entry in entries)


def _matches(entry: str, host: str, port: int) -> bool:
    address = _address(host)
    if entry == "*":
        return True
    if "/" in entry:
        try:
            return address is not None and address in ip_network(entry, strict=False)
        except ValueError:
            return False
    if split := _HOST_AND_PORT.fullmatch(entry):
        if (split[2] or split[4]) not in (None, "", str(port)):
            return False
        entry = split[1] or split[3]
    if address:
        return address == _address(entry)
    domain = entry[1:] if entry.startswith("*.") else entry
    return host.endswith(domain) if domain.startswith(".") else f".{host}".endswith(f".{domain}")


def _address(text: str) -> IPv4Address | IPv6Address | None:
    try:
        return ip_address(text)
    except ValueError:
        return None
