"""The scheduler hints that SAP's fork of Nova sets and stock Nova does not.

A user can give a server any hint, so none of the request's own is passed on.
"""

# `nova.objects` has its classes only once Nova has registered them.
from __future__ import annotations

import time
from functools import lru_cache

from keystoneauth1 import adapter, exceptions, loading
from nova import context, objects
from nova.compute import task_states
from oslo_config import cfg
from oslo_log import log

from dunnage_nova.options import settings

LOG = log.getLogger(__name__)

_DOMAIN_SECONDS = 600
_INTENTS = {
    task_states.MIGRATING: "live_migrate",
    task_states.RESIZE_PREP: "resize",
    # A rebuild in place never gets this far.
    task_states.REBUILDING: "evacuate",
}


def domain_hint(spec: objects.RequestSpec) -> dict[str, list[str]]:
    """It raises if Keystone cannot tell. A deleted project has no domain, and its servers may still move."""
    name = _domain_name(spec.project_id, int(time.monotonic() // _DOMAIN_SECONDS))
    return {"domain_name": [name]} if name else {}


def move_hints(spec: objects.RequestSpec) -> dict[str, list[str]]:
    """Every move names a destination, if only a cell, so a plain boot costs no query."""
    if "requested_destination" not in spec or spec.requested_destination is None:
        return {}
    admin = context.get_admin_context()
    try:
        cell = objects.InstanceMapping.get_by_instance_uuid(admin, spec.instance_uuid).cell_mapping
        if cell is None:
            return {}
        with context.target_cell(admin, cell) as targeted:
            server = objects.Instance.get_by_uuid(targeted, spec.instance_uuid, expected_attrs=[])
    except Exception as error:  # noqa: BLE001 - Dunnage then infers the intent from its own state
        LOG.warning("The state of %s cannot be read: %s", spec.instance_uuid, type(error).__name__)
        return {}
    if not server.host or server.task_state not in _INTENTS:
        return {}
    return {"_nova_check_type": [_INTENTS[server.task_state]], "source_host": [server.host]}


@lru_cache(maxsize=4096)
def _domain_name(project: str, _period: int) -> str | None:
    try:
        domain = _keystone().get(f"/projects/{project}").json()["project"]["domain_id"]
    except exceptions.NotFound:
        return None
    return _keystone().get(f"/domains/{domain}").json()["domain"]["name"]


@lru_cache(maxsize=1)
def _keystone() -> adapter.Adapter:
    auth = loading.load_auth_from_conf_options(cfg.CONF, "placement")
    session = loading.load_session_from_conf_options(
        cfg.CONF, "placement", auth=auth, timeout=settings().timeout
    )
    return adapter.Adapter(session, service_type="identity", interface=["internal", "public"], version="3")
