"""One call to Dunnage.

Only the fields named here leave Nova. A request's context holds the user's token, and its destination's
cell holds the passwords of a database and a message queue.
"""

# `nova.objects` has its classes only once Nova has registered them.
from __future__ import annotations

from pathlib import Path
from typing import Any

import requests
from nova import objects

from dunnage_nova.hints import hints_for
from dunnage_nova.options import settings

_DATA = "nova_object.data"
_FIELDS = {
    "RequestSpec": "instance_uuid project_id availability_zone num_instances is_bfv ignore_hosts force_hosts "
    "force_nodes flavor image instance_group requested_destination",
    "Flavor": "name vcpus memory_mb root_gb ephemeral_gb swap extra_specs",
    "ImageMeta": "properties",
    "ImageMetaProps": "img_hv_type hw_cpu_policy traits_required",
    "InstanceGroup": "uuid policy _rules members hosts",
    "Destination": "host node aggregates forbidden_aggregates",
}


class NoAnswer(Exception):
    """Dunnage replied, but not with hosts."""


def ask(spec: objects.RequestSpec, weighed: list[Any]) -> list[str] | None:
    """The names of the hosts that may take the server, best first. None leaves the choice to Nova."""
    options, wrapped = settings(), _wrapped(spec)
    wrapped[_DATA]["scheduler_hints"] = hints_for(spec)
    token = _read_token(options.token_file) if options.token_file else options.token
    if token and not (token.isascii() and token.isprintable()):
        raise NoAnswer("the token is not one line of ASCII")
    with requests.Session() as session:
        # Neither a proxy nor a .netrc entry of the scheduler's user applies.
        session.trust_env = False
        response = session.post(
            options.url.rstrip("/") + "/scheduler/nova/external",
            params={"fleet": options.fleet},
            headers={"Authorization": f"Bearer {token.strip()}"} if token else {},
            json={
                "spec": wrapped,
                "context": {},
                "hosts": [{"host": one.obj.host, "hypervisor_hostname": one.obj.nodename} for one in weighed],
                "weights": {one.obj.host: one.weight * options.send_weights for one in reversed(weighed)},
                "pipeline": options.pipeline or "",
            },
            timeout=options.timeout,
            verify=options.ca_file or True,
            allow_redirects=False,
        )
    if response.status_code != 200:
        raise NoAnswer(f"status {response.status_code}: {response.text.strip()[:300]}")
    order = response.json()["hosts"] or []
    if not (isinstance(order, list) and all(isinstance(name, str) for name in order)):
        raise NoAnswer("its `hosts` is not a list of names")
    return order if response.headers.get("Dunnage-Mode", "act") == "act" else None


def _read_token(path: str) -> str:
    """PowerShell and Notepad start a file with a mark that tells its encoding."""
    data = Path(path).read_bytes()
    return data.decode("utf-16" if data[:2] in (b"\xff\xfe", b"\xfe\xff") else "utf-8-sig").strip()


def _wrapped(value: Any) -> Any:
    if isinstance(value, (set, frozenset)):
        return sorted(value)
    if not hasattr(value, "obj_name"):
        return value
    names = (name for name in _FIELDS[value.obj_name()].split() if name in value)
    return {
        "nova_object.name": value.obj_name(),
        "nova_object.namespace": "nova",
        "nova_object.version": value.VERSION,
        _DATA: {name: _wrapped(getattr(value, name)) for name in names},
    }
