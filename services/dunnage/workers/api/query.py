"""Declares and reads a request's parameters. A bad one raises a `BadValue` that names it."""

import re
from collections.abc import Iterable
from typing import Any, Literal, NamedTuple
from urllib.parse import parse_qs

import litestar

from dunnage.files.errors import BadValue, suggest
from dunnage.runtime.admin.log_range import Moment, moment_of

Request = litestar.Request[Any, Any, Any]
JsonSchema = dict[str, Any]

TEXT: JsonSchema = {"type": "string"}
NATURAL: JsonSchema = {"type": "integer", "minimum": 0}
MOMENT = TEXT | {"description": "A revision, a time such as 2026-01-31T08:00:00Z, or a time ago such as 10m"}


def integer(least: int = 0, most: int = 10**9) -> JsonSchema:
    return {"type": "integer", "minimum": least, "maximum": most}


class Parameter(NamedTuple):
    name: str
    description: str = ""
    schema: JsonSchema = TEXT
    # It is in the query, or is a header of the request or of the reply.
    place: Literal["query", "header", "reply"] = "query"
    required: bool = False


FLEET = Parameter("fleet", "Needed if there are several")


class Query:
    def __init__(self, request: Request, parameters: Iterable[Parameter]) -> None:
        """Every route takes `fleet`. An unknown parameter is refused, since it may be a misspelt filter."""
        self.request = request
        in_query = (parameter for parameter in (*parameters, FLEET) if parameter.place == "query")
        self._known = known = {parameter.name: parameter for parameter in in_query}
        try:
            self._values = parse_qs(request.scope["query_string"].decode(), True, errors="strict")
        except UnicodeDecodeError:
            raise BadValue("the query is not UTF-8") from None
        for name in self._values:
            if name not in known:
                hint = suggest(name, known) or f"; it takes {', '.join(known)}"
                raise BadValue(f"this route has no parameter {name!r:.60}{hint}")
        for name, parameter in known.items():
            if parameter.required and not self.text(name):
                raise BadValue(f"{name}: give this parameter a value")
        self.fleet = self.text("fleet")

    def texts(self, name: str) -> list[str]:
        return self._values.get(name, [])

    def text(self, name: str) -> str | None:
        if len(values := self.texts(name)) > 1:
            raise BadValue(f"{name}: give it once")
        return values[0] if values else None

    def number(self, name: str) -> int | None:
        if (text := self.text(name)) is None:
            return None
        least, most = self._known[name].schema["minimum"], self._known[name].schema["maximum"]
        if not (re.fullmatch(r"[0-9]{1,10}", text) and least <= int(text) <= most):
            raise BadValue(f"{name}: {text!r:.60} is not a whole number from {least:,} to {most:,}")
        return int(text)

    def flag(self, name: str) -> bool:
        if (text := self.text(name)) not in (None, "", "true", "false"):
            raise BadValue(f"{name}: {text!r:.60} is neither true nor false")
        return text in ("", "true")

    def moment(self, name: str) -> Moment | None:
        return moment_of(name, self.text(name))
