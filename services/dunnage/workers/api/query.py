"""A request's parameters. A fault is a `BadValue` that names the parameter."""

import re
from typing import Any
from urllib.parse import parse_qs

import litestar

from dunnage.files.errors import BadValue, suggest
from dunnage.runtime.admin.log_range import Moment, moment_of

Request = litestar.Request[Any, Any, Any]


class Query:
    def __init__(self, request: Request, *known: str) -> None:
        """Every route takes `fleet`. An unknown parameter is refused, since it may be a misspelt filter."""
        known = (*known, "fleet")
        try:
            self._values = parse_qs(request.scope["query_string"].decode(), True, errors="strict")
        except UnicodeDecodeError:
            raise BadValue("the query is not UTF-8") from None
        for name in self._values:
            if name not in known:
                hint = suggest(name, known) or f"; it takes {', '.join(known)}"
                raise BadValue(f"this route has no parameter {name!r:.60}{hint}")
        self.fleet = self.text("fleet")

    def texts(self, name: str) -> list[str]:
        return self._values.get(name, [])

    def text(self, name: str) -> str | None:
        if len(values := self.texts(name)) > 1:
            raise BadValue(f"{name}: give it once")
        return values[0] if values else None

    def number(self, name: str, least: int = 0, most: int = 10**9) -> int | None:
        if (text := self.text(name)) is None:
            return None
        if not (re.fullmatch(r"[0-9]{1,10}", text) and least <= int(text) <= most):
            raise BadValue(f"{name}: {text!r:.60} is not a whole number from {least:,} to {most:,}")
        return int(text)

    def flag(self, name: str) -> bool:
        if (text := self.text(name)) not in (None, "", "true", "false"):
            raise BadValue(f"{name}: {text!r:.60} is neither true nor false")
        return text in ("", "true")

    def moment(self, name: str) -> Moment | None:
        return moment_of(name, self.text(name))
