"""Writes the JSON Schema and AsyncAPI documents in `generated/`, or with `--check` finds them stale."""

import argparse
import inspect
import json
import sys
from collections.abc import Sequence
from pathlib import Path
from typing import Any
from unittest.mock import patch

import msgspec

from dunnage_schemas import subjects
from dunnage_schemas.codec import to_builtins
from dunnage_schemas.facts import FACTS, FORMAT, DeadLetter, Error, WorkloadPlaced, WorkloadUnschedulable
from dunnage_schemas.fleetfile import FleetFile
from dunnage_schemas.inbound import INBOUND
from dunnage_schemas.orders import Orders
from dunnage_schemas.quantities import Duration, Moment, Resources

FOLDER = Path(__file__).parent / "generated"

Json = dict[str, Any]
Messages = dict[str, Any]

_DIALECT = "https://json-schema.org/draft/2020-12/schema"
_OUTBOUND: Messages = {**FACTS, DeadLetter.TYPE: DeadLetter, Error.TYPE: Error, Orders.TYPE: Orders}
_AMOUNT = {"anyOf": [{"type": "number", "minimum": 0}, {"type": "string", "minLength": 1}]}


def _custom(kind: type) -> Json:
    if kind is Resources:
        return {
            "description": "Quantities by resource, such as 2, 0.46, 500m or 64Gi.",
            "type": "object",
            "additionalProperties": _AMOUNT,
        }
    if kind is Duration:
        return {"description": "Seconds, or a duration such as 90s, 10m or 1h30m.", **_AMOUNT}
    if kind is Moment:
        return {"description": "A date or a time, such as 2027-01-31T08:00:00Z.", "type": "string"}
    raise NotImplementedError(kind)


def components(kinds: Sequence[Any], prefix: str) -> tuple[Sequence[Json], Json]:
    # msgspec takes no hook for writing a field's default, and some defaults are durations.
    with patch("msgspec._json_schema.to_builtins", lambda value, **_: to_builtins(value)):
        references, definitions = msgspec.json.schema_components(
            kinds, schema_hook=_custom, ref_template=prefix + "{name}"
        )
    return references, dict(sorted(definitions.items()))


def envelope(event_type: str, data: Json, *, inbound: bool) -> Json:
    text = {"type": "string"}
    properties = {
        "specversion": {"const": "1.0"},
        "id": text,
        "source": text,
        "type": {"const": event_type},
        "time": {"type": "string", "format": "date-time"},
        "data": data,
    }
    required = ["type", "data"] if inbound else list(properties)
    optional = {"subject": text, "traceparent": text}
    return {"type": "object", "properties": properties | optional, "required": required}


def _events(title: str, messages: Messages, *, inbound: bool) -> Json:
    references, definitions = components(list(messages.values()), "#/$defs/")
    events = [envelope(name, data, inbound=inbound) for name, data in zip(messages, references, strict=True)]
    return {"$schema": _DIALECT, "title": title, "oneOf": events, "$defs": definitions}


def _fleet_file() -> Json:
    (root,), definitions = components([FleetFile], "#/$defs/")
    for definition in definitions.values():
        definition["additionalProperties"] = False
    return {"$schema": _DIALECT, "title": "A Dunnage fleet file", **root, "$defs": definitions}


def _in_draft_7(schema: Any) -> Any:
    """AsyncAPI's schemas extend that draft, which writes tuples differently and has no such discriminator."""
    if isinstance(schema, list):
        return list(map(_in_draft_7, schema))
    if not isinstance(schema, dict):
        return schema
    renamed = {"prefixItems": "items", "items": "additionalItems"} if "prefixItems" in schema else {}
    kept = (key for key in schema if key != "discriminator")
    return {renamed.get(key, key): _in_draft_7(schema[key]) for key in kept}


def _asyncapi() -> Json:
    kinds = {f"in.{name}": kind for name, kind in INBOUND.items()} | {
        f"out.{name}": kind for name, kind in _OUTBOUND.items()
    }
    references, schemas = components(list(kinds.values()), "#/components/schemas/")
    messages = {
        key: {
            "name": key.partition(".")[2],
            "summary": inspect.getdoc(kind),
            "payload": envelope(key.partition(".")[2], data, inbound=key.startswith("in.")),
        }
        for (key, kind), data in zip(kinds.items(), references, strict=True)
    }

    def channel(address: str | None, *keys: str) -> Json:
        fleet = {"parameters": {"fleet": {"description": "The fleet's name."}}} if address else {}
        listed = {key: {"$ref": f"#/components/messages/{key}"} for key in keys}
        return {"address": address, **fleet, "messages": listed}

    fleet = "{fleet}"
    received = {f"in.{name}": channel(subjects.inbox(fleet, name), f"in.{name}") for name in INBOUND}
    received["place"] = channel(subjects.place(fleet), "in.workload.observed")
    received["orders"] = channel(subjects.orders(fleet))
    sent = {f"log.{name}": channel(subjects.log(fleet, name), f"out.{name}") for name in FACTS}
    sent["dead"] = channel(subjects.dead(fleet), f"out.{DeadLetter.TYPE}")
    replies = (f"out.{name}" for name in (WorkloadPlaced.TYPE, WorkloadUnschedulable.TYPE, Error.TYPE))
    operations: Json = {
        key: {"action": action, "channel": {"$ref": f"#/channels/{key}"}}
        for action, channels in (("receive", received), ("send", sent))
        for key in channels
    }
    operations["place"]["reply"] = {"channel": {"$ref": "#/channels/place.reply"}}
    operations["orders"]["reply"] = {"channel": {"$ref": "#/channels/orders.reply"}}
    answers = {"place.reply": replies, "orders.reply": (f"out.{Orders.TYPE}", f"out.{Error.TYPE}")}
    return {
        "asyncapi": "3.0.0",
        "info": {"title": "Dunnage", "version": str(FORMAT), "description": "CloudEvents over NATS."},
        "defaultContentType": "application/cloudevents+json",
        "channels": received | sent | {key: channel(None, *keys) for key, keys in answers.items()},
        "operations": operations,
        "components": {"messages": messages, "schemas": _in_draft_7(schemas)},
    }


def documents() -> dict[str, str]:
    """The text of each generated file, by name."""
    built = {
        "fleet-file.schema.json": _fleet_file(),
        "inbound.schema.json": _events("An event for Dunnage", INBOUND, inbound=True),
        "outbound.schema.json": _events("An event from Dunnage", _OUTBOUND, inbound=False),
        "asyncapi.json": _asyncapi(),
    }
    return {name: json.dumps(document, indent=1) + "\n" for name, document in built.items()}


def main(arguments: Sequence[str] | None = None) -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--check", action="store_true", help="write nothing; exit 1 if a file is stale")
    parser.add_argument("--folder", type=Path, default=FOLDER)
    options = parser.parse_args(arguments)
    stale = False
    for name, text in documents().items():
        path = options.folder / name
        if not options.check:
            options.folder.mkdir(exist_ok=True)
            path.write_text(text)
        elif not path.exists() or path.read_text() != text:
            print(f"{path} is stale: run `make schemas`", file=sys.stderr)
            stale = True
    return int(stale)


if __name__ == "__main__":
    sys.exit(main())
