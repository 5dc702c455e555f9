"""Says from a server's own record why it must not be live-migrated, cold-migrated or evacuated."""

from collections.abc import Mapping
from typing import Any

from dunnage.platforms.openstack.base.payloads import Image, Server
from dunnage.platforms.openstack.translate import flavors
from dunnage_schemas.records import Method

LIVE_MIGRATING = "migrating"
STOPPED = "SHUTOFF"
# An extra spec, and for `EVACUATE` also a key of a server's metadata.
OPT_OUT, EVACUATE = "dunnage:migratable", "dunnage:evacuate"
# Extra specs that give a server something which does not travel with it.
_FIXED = {"live": ("pci_passthrough:alias", "accel:device_profile"), "cold": ("accel:device_profile",)}
# An owner whose server does not answer tries these, and on a dead host they never end.
_POWER_TASKS = ("reboot", "powering-")
_EVACUABLE = ("ACTIVE", STOPPED, "ERROR", "REBOOT", "HARD_REBOOT")
_POWERED_OFF = 4


def why_pinned(server: Server, method: Method, in_glance: Mapping[str, Any] | None = None) -> str | None:
    """Return why a server must not be moved by a method, if so. A live migration is no bar to itself."""
    specs, image = server.flavor.extra_specs or {}, server.image_properties(in_glance)
    if method == "restart":
        return _why_not_evacuated(server, specs, image)
    is_live = method == "live"
    if server.task and not (is_live and server.task == LIVE_MIGRATING):
        return _busy(server)
    if server.status not in (("ACTIVE", "MIGRATING") if is_live else (STOPPED,)):
        return f"its status is {server.status:.100}"
    if server.locked:
        return "it is locked"
    if is_live and flavors.is_encrypted(specs, image):
        return "Nova does not live-migrate a server with encrypted memory"
    if flavors.tpm_secret(specs, image) not in (None, "host"):
        return "Nova migrates a server with a vTPM only if hw:tpm_secret_security is host"
    if choice := specs.get(OPT_OUT, "").lower():
        return None if choice == "true" else f"its flavor's {OPT_OUT} is not true"
    return next((f"its flavor has {key}" for key in _FIXED[method] if key in specs), None)


def _why_not_evacuated(server: Server, specs: Mapping[str, str], image: Mapping[str, Any]) -> str | None:
    """Nova would evacuate a server in the middle of a migration, although it may run on the destination."""
    if server.task and not server.task.startswith(_POWER_TASKS):
        return _busy(server)
    if server.status not in _EVACUABLE:
        return f"its status is {server.status:.100}"
    if server.status == "ERROR" and server.power_state == _POWERED_OFF:
        return "it is switched off and its status is ERROR, so an evacuation would switch it on"
    if flavors.tpm_secret(specs, image):
        return "Nova does not evacuate a server with a vTPM"
    return f"its {EVACUATE} is not true" if _wish(server) not in ("", "true") else None


def _busy(server: Server) -> str:
    return f"Nova is busy with it ({server.task:.100})"


def _wish(server: Server) -> str:
    return (server.metadata.get(EVACUATE) or (server.flavor.extra_specs or {}).get(EVACUATE, "")).lower()


def needs_host_disks(server: Server) -> bool:
    """Whether a server keeps data outside its volumes, and nobody has said that this may be lost.

    Where Nova does not find those disks, it builds the server anew from its image.
    """
    return (isinstance(server.image, Image) or bool(server.flavor.ephemeral)) and _wish(server) != "true"
