"""Signs in to OCI. Instance principals and workload identity call other hosts, so neither is a fallback."""

import configparser
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import oci

from dunnage.files.text import why_not_plain_utf8
from dunnage.platforms.oci.model import Busy, Denied
from dunnage.platforms.oci.settings import Auth, OciSettings

# The policy that gives a right in a place. Without its condition, the last would give it to everyone.
STATEMENTS: dict[Auth, str] = {
    "configFile": "Allow group <group> to {} in {}",
    "instancePrincipal": "Allow dynamic-group <group> to {} in {}",
    "workloadIdentity": (
        "Allow any-user to {} in {} where all {{request.principal.type='workload', "
        "request.principal.cluster_id='<cluster>', request.principal.namespace='<namespace>', "
        "request.principal.service_account='<account>'}}"
    ),
}


@dataclass(frozen=True, slots=True)
class Credentials:
    config: dict[str, Any] = field(repr=False)
    signer: Any
    # Messages use these two: where the credentials came from, and one of `STATEMENTS`.
    source: str
    statement: str


def sign_in(settings: OciSettings) -> Credentials:
    if settings.auth is None or settings.auth == "configFile":
        return _from_file(settings)
    workload = settings.auth == "workloadIdentity"
    source = "the workload identity" if workload else "the instance principal"
    try:
        if workload:
            signer = oci.auth.signers.get_oke_workload_identity_resource_principal_signer()
        else:
            signer = oci.auth.signers.InstancePrincipalsSecurityTokenSigner()
    except Exception as error:  # noqa: BLE001 - the SDK raises many kinds, whose text may hold a token
        raise Busy(f"cannot sign in with {source} ({type(error).__name__})") from None
    if not (region := settings.region or signer.region):
        raise Denied(f"{source} names no region; set OCI_REGION")
    return Credentials({"region": region}, signer, source, STATEMENTS[settings.auth])


def _from_file(settings: OciSettings) -> Credentials:
    path = settings.config_file or oci.config.DEFAULT_LOCATION
    source = f"the profile {settings.profile} of {path}"
    faults = oci.exceptions
    try:
        # Logged requests would show their signatures.
        config = oci.config.from_file(path, settings.profile) | {"log_requests": False}
        config |= {"region": settings.region} if settings.region else {}
        config["pass_phrase"] = config.get("pass_phrase") or None
        oci.config.validate_config(config)
        return Credentials(config, oci.signer.Signer.from_config(config), source, STATEMENTS["configFile"])
    except faults.ConfigFileNotFound:
        cause = "there is no such file; set oci.configFile, or choose another oci.auth"
    except faults.ProfileNotFound:
        cause = "there is no such profile"
    except faults.InvalidConfig as error:
        wrong = error.errors if isinstance(error.errors, dict) else {"authentication_type": "not supported"}
        cause = ", ".join(f"{key} is {fault}" for key, fault in sorted(wrong.items()))
    except (faults.InvalidKeyFilePath, OSError):
        cause = "its key_file cannot be read"
    except faults.InvalidPrivateKey:
        cause = "its key_file is no private key in PEM, or its pass_phrase is wrong"
    # Their own texts quote the file, which may hold a pass phrase.
    except (configparser.Error, ValueError, TypeError, KeyError) as error:
        miscoded = isinstance(error, UnicodeDecodeError) or getattr(error, "line", "").startswith("\ufeff")
        other = "it is not an OCI configuration file with an API key"
        cause = why_not_plain_utf8(Path(path).expanduser()) if miscoded else other
    raise Denied(f"cannot sign in with {source}: {cause}")
