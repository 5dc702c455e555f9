"""Reads one scalar as the type that the schema expects."""

import math
import re
from collections.abc import Callable, Iterable
from datetime import datetime
from decimal import Decimal
from typing import Any

from dunnage.files.errors import BadValue, suggest
from dunnage.files.trees import Unquoted

Reader = Callable[[Any], Any]

NUMBER = re.compile(r"[+-]?(?:[0-9]{1,40}(?:\.[0-9]{0,40})?|\.[0-9]{1,40})(?:[eE][+-]?[0-9]{1,3})?")
_JSON_NUMBER = re.compile(r"-?(?:0|[1-9][0-9]{0,30})(\.[0-9]+)?([eE][+-]?[0-9]+)?")
_TIME = re.compile(r"(\d{4})[-/](\d\d?)[-/](\d\d?)(?:[Tt ]\s*(\d\d?)(:[\d:.,]+)\s*([Zz]|UTC|[+-][\d:]+)?)?")
_BOOLEANS = {"true": True, "yes": True, "on": True, "false": False, "no": False, "off": False}


def unexpected(expected: str, value: object) -> BadValue:
    """Returns the fault for a value of the wrong type."""
    if value is None or isinstance(value, dict | list):
        found = "nothing" if value is None else "a map" if isinstance(value, dict) else "a list"
        return BadValue(f"expected {expected}, found {found}")
    quoted = f"{read_string(value)!r:.60}"
    return BadValue(f"expected {expected}, found {quoted}", quoted=quoted)


def read_string(value: object, expected: str = "text") -> str:
    """Returns any scalar as the text that was typed."""
    if isinstance(value, str):
        return str(value)
    if isinstance(value, int | float):
        return str(value).lower()
    raise unexpected(expected, value)


def read_boolean(value: object) -> bool:
    answer = value if type(value) is bool else _BOOLEANS.get(read_string(value, "true or false").lower())
    if answer is None:
        raise unexpected("true or false", value)
    return answer


def read_integer(value: Any) -> int:
    if type(value) is not int:
        text = read_string(value, "a whole number")
        if not NUMBER.fullmatch(text) or (exact := Decimal(text)) != int(exact):
            raise unexpected("a whole number", value)
        value = exact
    if not -(2**63) <= value < 2**63:
        raise BadValue(f"{value!s:.60} does not fit in 64 bits")
    return int(value)


def read_number(value: object) -> float:
    text = read_string(value, "a number")
    if not NUMBER.fullmatch(text) or math.isinf(float(text)):
        raise unexpected("a number", value)
    return float(text)


def read_time(value: object) -> datetime:
    """Reads a date, or a date and time, with the year first. Any other order could be misread."""
    expected = "a date or a time with the year first, such as 2026-01-31 or 2026-01-31T08:00:00Z"
    match = _TIME.fullmatch(read_string(value, expected))
    if match is None:
        raise unexpected(expected, value)
    year, month, day, hour, rest, zone = match.groups("")
    time = f"T{hour:0>2}{rest}{'Z' if zone.isalpha() else zone}" if hour else ""
    try:
        return datetime.fromisoformat(f"{year}-{month:0>2}-{day:0>2}{time}")
    except ValueError as error:
        raise BadValue(f"{match[0]!r:.60} is not a valid time: {error}") from None


def infer_type(value: Any) -> Any:
    """Types a scalar where the schema allows several types: as JSON would, or else as text."""
    if type(value) is not Unquoted:
        return value
    if value.lower() in ("true", "false"):
        return value.lower() == "true"
    if match := _JSON_NUMBER.fullmatch(value):
        return float(value) if match[1] or match[2] else int(value)
    return str(value)


def choice_reader(allowed: Iterable[Any]) -> Reader:
    """Returns a reader that takes one of the allowed values, and suggests the closest to any other."""
    choices = {read_string(choice): choice for choice in allowed if choice is not None}
    expected = f"one of {', '.join(sorted(choices))}"

    def read(value: object) -> Any:
        text = read_string(value, expected)
        if text not in choices:
            quoted = f"{text!r:.60}"
            raise BadValue(f"{quoted} is not {expected}{suggest(text, choices)}", quoted=quoted)
        return choices[text]

    return read
