"""One call to Dunnage.

Only the fields named here leave Nova. A request's context holds the user's token, and its destination's
cell holds the passwords of a database and a message queue.
"""

# `nova.objects` has its classes only once Nova has registered them.
from __future__ import annotations

import json
from pathlib import Path
from typing import Any, NamedTuple

import requests
from nova import objects

from dunnage_nova.hints import domain_hint, move_hints
from dunnage_nova.memory import Memory
from dunnage_nova.options import settings

_DATA = "nova_object.data"
_FENCES = "Dunnage-Fences"
_FIELDS = {
    "RequestSpec": "instance_uuid project_id availability_zone num_instances is_bfv ignore_hosts force_hosts "
    "force_nodes flavor image instance_group requested_destination",
    "Flavor": "name vcpus memory_mb root_gb ephemeral_gb swap extra_specs",
    "ImageMeta": "properties",
    "ImageMetaProps": "img_hv_type hw_cpu_policy hw_cpu_realtime_mask hw_mem_encryption traits_required",
    "InstanceGroup": "uuid policy _rules members hosts",
    "Destination": "host node aggregates forbidden_aggregates",
}


class NoAnswer(Exception):
    """Dunnage replied, but not with hosts."""


class Answer(NamedTuple):
    # The names of the hosts that may take the server.
    hosts: list[str]
    # Whether they come best first. If not, Dunnage only observes, and Nova ranks them itself.
    ranked: bool


class Caller:
    def __init__(self, memory: Memory) -> None:
        self._memory = memory
        # Whether Dunnage's last word was that its tenant filters read domain names.
        self._wants_domain = False

    def ask(self, spec: objects.RequestSpec, weighed: list[Any]) -> Answer:
        with_domain = self._wants_domain or settings().domain_names
        response = self._post(spec, weighed, with_domain)
        if response.status_code == 400 and not with_domain and "domains" in response.headers.get(_FENCES, ""):
            response = self._post(spec, weighed, True)
        if response.status_code != 200:
            raise NoAnswer(f"status {response.status_code}: {response.text.strip()[:300]}")
        order = response.json()["hosts"] or []
        if not (isinstance(order, list) and all(isinstance(name, str) for name in order)):
            raise NoAnswer("its `hosts` is not a list of names")
        return Answer(order, response.headers.get("Dunnage-Mode", "act") == "act")

    def _post(self, spec: objects.RequestSpec, weighed: list[Any], with_domain: bool) -> requests.Response:
        try:
            hints = move_hints(spec) | (domain_hint(spec) if with_domain else {})
        except Exception:
            # The next request finds out whether the name is still needed.
            self._wants_domain = False
            raise
        response = _send(spec, hints, weighed, {} if with_domain else {"Dunnage-Supplies": "domain_name"})
        if fences := response.headers.get(_FENCES):
            self._wants_domain = "domains" in fences
            self._memory.note(fences != "none")
        return response


def _send(
    spec: objects.RequestSpec, hints: dict[str, list[str]], weighed: list[Any], headers: dict[str, str]
) -> requests.Response:
    options, wrapped = settings(), _wrapped(spec)
    wrapped[_DATA]["scheduler_hints"] = hints
    token = _read_token(options.token_file) if options.token_file else options.token
    if token and not (token.isascii() and token.isprintable()):
        raise NoAnswer("the token is not one line of ASCII")
    with requests.Session() as session:
        # Neither a proxy nor a .netrc entry of the scheduler's user applies.
        session.trust_env = False
        return session.post(
            options.url.rstrip("/") + "/scheduler/nova/external",
            params={"fleet": options.fleet},
            headers=headers | ({"Authorization": f"Bearer {token.strip()}"} if token else {}),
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


def _read_token(path: str) -> str:
    """PowerShell and Notepad start a file with a mark that tells its encoding."""
    data = Path(path).read_bytes()
    return data.decode(json.detect_encoding(data)).strip()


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
