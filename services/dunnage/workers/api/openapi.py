"""The OpenAPI document: the routes of `openapi.yaml`, with the schemas of the code that answers them."""

import asyncio
import json
from functools import lru_cache
from importlib.metadata import version
from importlib.resources import files
from typing import Any

import msgspec
import yaml
from litestar import get
from litestar.handlers import HTTPRouteHandler

from dunnage.runtime.metrics.health import Health
from dunnage.workers.api.replies import Reply, reply
from dunnage_schemas.codec import encode
from dunnage_schemas.facts import FACTS
from dunnage_schemas.inbound import INBOUND

_SCHEMAS = "#/components/schemas/"


def _generated(name: str) -> Any:
    text = files("dunnage_schemas").joinpath("generated", name).read_text("utf-8")
    return json.loads(text.replace("#/$defs/", _SCHEMAS))


@lru_cache(maxsize=64)
def document() -> bytes:
    described = yaml.safe_load(files(__package__).joinpath("openapi.yaml").read_bytes())
    events = _generated("asyncapi.json")["components"]

    def one_of(prefix: str, types: list[str]) -> dict[str, object]:
        messages = (events["messages"][f"{prefix}.{name}"] for name in types)
        return {"oneOf": [one["payload"] | {"title": one["name"]} for one in messages]}

    described["info"]["version"] = version("dunnage")
    described["components"]["schemas"] |= (
        _generated("fleet-file.schema.json")["$defs"]
        | events["schemas"]
        | msgspec.json.schema_components([Health], ref_template=_SCHEMAS + "{name}")[1]
        | {"InboundEvent": one_of("in", list(INBOUND)), "LoggedEvent": one_of("out", list(FACTS))}
    )
    return encode(described)


def handler() -> HTTPRouteHandler:
    @get("/openapi.json")
    async def described() -> Reply:
        return reply(await asyncio.to_thread(document))

    return described
