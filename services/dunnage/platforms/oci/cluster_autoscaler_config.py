"""Reads Cluster Autoscaler's flags, cloud-config file and variables into `OciSettings`.

The settings file wins over the cloud-config file, and that over the environment.
"""

import configparser
import re
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import Any

from msgspec import ValidationError
from msgspec.structs import asdict

from dunnage.files.errors import BadFile, Place, Warn, suggest
from dunnage.files.text import read_text
from dunnage.platforms.oci.settings import Discovery, ListedPool, OciSettings
from dunnage_schemas.codec import convert
from dunnage_schemas.quantities import Duration

_DISCOVERY_KEYS = ("compartmentId", "instancepoolTags", "min", "max")
_NANOSECONDS = 10**9


def _switch(text: str) -> bool:
    if text.lower() not in configparser.ConfigParser.BOOLEAN_STATES:
        raise ValueError(f"{text!r:.60} is neither true nor false")
    return configparser.ConfigParser.BOOLEAN_STATES[text.lower()]


def _interval(text: str) -> Duration:
    """Parse an interval. A small bare number is refused, since Cluster Autoscaler reads nanoseconds."""
    if not re.fullmatch(r"[0-9.]+", text):
        return Duration.parse(text)
    if not text.isdigit() or int(text) < _NANOSECONDS:
        raise ValueError(f"{text:.60} has no unit; write one like 120s or 2m")
    return Duration.parse(int(text) // _NANOSECONDS)


# The field that each key or variable sets, and how its text is read. Later variables win.
_Reader = tuple[str, Callable[[str], object]]
_KEYS: dict[str, _Reader] = {
    "compartment-id": ("compartment_id", str),
    "region": ("region", str),
    "refresh-interval": ("refresh_interval", _interval),
    "use-instance-principals": ("auth", lambda text: "instancePrincipal" if _switch(text) else None),
    "use-non-member-annotation": ("use_non_member_annotation", lambda text: _switch(text) or None),
}
_VARIABLES: dict[str, _Reader] = {
    "OCI_COMPARTMENT_ID": _KEYS["compartment-id"],
    "OCI_CONFIG_FILE": ("config_file", str),
    "OCI_REGION": _KEYS["region"],
    "OCI_REFRESH_INTERVAL": _KEYS["refresh-interval"],
    "OCI_USE_NON_POOL_MEMBER_ANNOTATION": _KEYS["use-non-member-annotation"],
    "OCI_USE_INSTANCE_PRINCIPAL": _KEYS["use-instance-principals"],
    "OCI_USE_WORKLOAD_IDENTITY": ("auth", lambda text: "workloadIdentity" if _switch(text) else None),
}


def _field(reader: _Reader, text: str) -> dict[str, Any]:
    """Return the field that some text sets. Empty text, like a switch that is off, sets nothing."""
    name, read = reader
    value: Any = read(text) if text else None
    OciSettings(**{name: value})
    return {} if value is None else {name: value}


def read_cloud_config(path: Path) -> dict[str, Any]:
    """The fields of `OciSettings` that an INI file sets."""
    # Indenting continues no value in this dialect, and names have no case.
    lines = [line.strip() for line in read_text(path).split("\n")]
    parser = configparser.ConfigParser(
        delimiters=("=",),
        inline_comment_prefixes=("#", ";"),
        allow_no_value=True,
        interpolation=None,
        default_section="",
    )
    try:
        parser.read_file(lines)
    except configparser.MissingSectionHeaderError as error:
        raise BadFile(path, Place(error.lineno), "this INI file must start with [Global]") from None
    except (configparser.DuplicateOptionError, configparser.DuplicateSectionError) as error:
        raise BadFile(path, Place(error.lineno), "this is given twice") from None
    except configparser.ParsingError as error:
        raise BadFile(path, Place(error.errors[0][0]), "this is not a line like key = value") from None
    fields: dict[str, Any] = {}
    for section in parser.sections():
        if section.strip().lower() != "global":
            raise BadFile(path, f"[{section:.60}]", "the only section is [Global]")
        for key, text in parser[section].items():
            line = next((n for n, line in enumerate(lines, 1) if line.lower().startswith(key)), None)
            if key not in _KEYS:
                # Only its first word is shown, as the rest of a stray line may be a secret.
                word = re.split(r"[\s:]", key)[0][:40]
                hint = "; write key = value" if word in _KEYS else suggest(word, _KEYS)
                raise BadFile(path, Place(line), f"cannot read the line that starts with {word!r}{hint}")
            if text is None and not key.startswith("use-"):
                raise BadFile(path, Place(line, key), "it has no value")
            try:
                fields |= _field(_KEYS[key], "true" if text is None else re.sub(r'^"(.*)"$', r"\1", text))
            except ValueError as error:
                raise BadFile(path, Place(line, key), str(error)) from None
    return fields


def _from_environment(environment: Mapping[str, str]) -> dict[str, Any]:
    fields: dict[str, Any] = {}
    for variable, reader in _VARIABLES.items():
        try:
            fields |= _field(reader, environment.get(variable, "").strip())
        except ValueError as error:
            raise ValueError(f"{variable}: {error}") from None
    return fields


def _sizes(low: str, high: str) -> dict[str, int]:
    if not all(re.fullmatch(r"[0-9]{1,9}", size) for size in (low, high)):
        raise ValueError("min and max must be whole numbers")
    return {"min": int(low), "max": int(high)}


def _listed(flag: str) -> dict[str, Any]:
    parts = [part.strip() for part in flag.split(":", 2)]
    if len(parts) != 3:
        raise ValueError("write it as MIN:MAX:OCID")
    return {"id": parts[2], **_sizes(parts[0], parts[1])}


def _discovery(flag: str) -> dict[str, Any]:
    given: dict[str, str] = {}
    for key, _, value in (part.strip().partition(":") for part in flag.split(",") if part.strip()):
        if key == "nodepoolTags":
            raise ValueError("nodepoolTags finds OKE node pools, and only instance pools can be scaled")
        if key in given:
            raise ValueError(f"{key} is given twice")
        given[key] = value.strip()
    # Cluster Autoscaler takes a clusterId here too, and has no use for it either.
    for key in given.keys() - {*_DISCOVERY_KEYS, "clusterId"}:
        raise ValueError(f"there is no key {key!r:.60}{suggest(key, _DISCOVERY_KEYS)}")
    if missing := [key for key in _DISCOVERY_KEYS if not given.get(key)]:
        raise ValueError(f"it lacks {' and '.join(missing)}")
    tags = [pair.partition("=") for pair in given["instancepoolTags"].split("&")]
    if not all(key and sign for key, sign, _ in tags):
        raise ValueError("write instancepoolTags as key=value&key2=value2")
    return {
        "compartmentId": given["compartmentId"],
        "tags": {key: value for key, _, value in tags},
        **_sizes(given["min"], given["max"]),
    }


def _read_flags(name: str, flags: Sequence[str], read: Callable[[str], object], kind: type) -> list[Any]:
    entries: list[Any] = []
    for flag in flags:
        try:
            entries.append(convert(read(flag), kind))
        except (ValueError, ValidationError) as error:
            raise ValueError(f"{name}={flag:.300}: {error}") from None
    return entries


def merged_settings(
    settings: OciSettings,
    environment: Mapping[str, str],
    warn: Warn,
    *,
    nodes: Sequence[str] = (),
    discoveries: Sequence[str] = (),
    cloud_config: Path | None = None,
) -> OciSettings:
    """Add the flags, the file and the variables to the settings. Raises `ValueError` or `BadFile`."""
    variables = _from_environment(environment)
    path = cloud_config or (Path(settings.cloud_config) if settings.cloud_config else None)
    fields = variables | (read_cloud_config(path) if path else {})
    if variables.get("auth") == "workloadIdentity":
        fields["auth"] = variables["auth"]
    fields |= {name: value for name, value in asdict(settings).items() if value is not None}

    # A flag for a pool that the settings list gives its bounds, and leaves the rest.
    unflagged, flagged = {pool.id: pool for pool in settings.pools}, []
    for pool in _read_flags("--nodes", nodes, _listed, ListedPool):
        pool_settings = asdict(unflagged.pop(pool.id, pool))
        flagged.append(ListedPool(**pool_settings | {"min": pool.min, "max": pool.max}))
    rules = _read_flags("--node-group-auto-discovery", discoveries, _discovery, Discovery)
    fields |= {"pools": (*unflagged.values(), *flagged), "discover": (*settings.discover, *rules)}
    whole = OciSettings(**fields)
    if not (whole.pools or whole.discover):
        raise ValueError(
            "no pool is named: give oci.pools, oci.discover, --nodes or --node-group-auto-discovery"
        )
    if not all(map(whole.compartment_of, whole.discover)):
        raise ValueError("oci.discover needs a compartmentId, in each rule or for all")
    return whole
