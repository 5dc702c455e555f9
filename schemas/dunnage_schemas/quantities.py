"""Parses and formats amounts, durations and dates, which are held as exact values."""

import re
from collections.abc import ItemsView, Iterator, Mapping
from datetime import UTC, datetime, timedelta
from fractions import Fraction
from functools import lru_cache
from math import ceil
from typing import Any, Self

# One whole device, core or other counted thing has this many base units.
WHOLE = 1000
# The largest amount, in base units, leaves room for overcommit in a 64-bit column.
MAX_AMOUNT = 2**60

_BYTE_RESOURCES = frozenset({"memory", "disk", "storage", "ephemeral-storage"})
_BINARY = {f"{letter}i": 1024 ** (power + 1) for power, letter in enumerate("KMGTPE")}
_DECIMAL = {letter: 1000 ** (power + 1) for power, letter in enumerate("kMGTPE")} | {"K": 1000}
_SUFFIXES: dict[str, int | Fraction] = {
    **{name + tail: size for name, size in (_BINARY | _DECIMAL | {"": 1}).items() for tail in ("", "B")},
    "m": Fraction(1, 10**3),
    "u": Fraction(1, 10**6),
    "n": Fraction(1, 10**9),
}
_NUMBER = r"(?:[0-9]{1,30}(?:\.[0-9]{0,30})?|\.[0-9]{1,30})"
_QUANTITY = re.compile(rf"\s*([+-]?{_NUMBER}(?:[eE][+-]?[0-9]{{1,3}})?)\s*([A-Za-z]*)\s*")
_SECONDS = {"d": 86400, "h": 3600, "m": 60, "s": 1, "ms": 0.001}
_DURATION_PART = re.compile(rf"({_NUMBER})\s*(ms|[dhms])\s*")
_MAX_SECONDS = 3650 * 86400

Written = int | float | str


def counts_bytes(resource: str) -> bool:
    """Whether the base unit is a byte. For every other resource it is a thousandth."""
    return resource in _BYTE_RESOURCES or resource.startswith("hugepages-")


def parse_amount(resource: str, written: object) -> int:
    """Turn a number or a quantity string into base units, rounding up."""
    match = _QUANTITY.fullmatch(str(written)) if isinstance(written, int | float | str) else None
    if match is None or match[2] not in _SUFFIXES:
        raise ValueError(
            f"{resource}: {written!r:.60} is not a quantity; write a number, or one like 500m or 64Gi"
        )
    if resource == "cpu" and match[2].endswith(("i", "B")):
        raise ValueError(f"cpu: {written!r} is a number of bytes; write cores, such as 2 or 500m")
    value = Fraction(match[1]) * _SUFFIXES[match[2]]
    if value < 0:
        raise ValueError(f"{resource}: {written!r} is negative")
    amount = ceil(value if counts_bytes(resource) else value * WHOLE)
    if amount > MAX_AMOUNT:
        raise ValueError(f"{resource}: {written!r} is too large")
    return amount


def format_amount(resource: str, amount: int) -> Written:
    """Returns the usual spelling of an amount, which `parse_amount` reads back exactly."""
    if counts_bytes(resource):
        for suffix, size in reversed(_BINARY.items()):
            if amount and amount % size == 0:
                return f"{amount // size}{suffix}"
        return amount
    if amount % WHOLE == 0:
        return amount // WHOLE
    return f"{amount}m" if resource == "cpu" or amount >= 10**15 else amount / WHOLE


_WRITTEN_TYPES = frozenset({int, float, str})


class Resources(Mapping[str, int]):
    """An immutable, hashable map from resource name to an amount in base units."""

    __slots__ = ("_amounts", "_hash", "_written")

    def __init__(self, amounts: Mapping[str, int]) -> None:
        self._amounts = dict(sorted(amounts.items()))
        self._hash = hash(tuple(self._amounts.items()))
        self._written: dict[str, Written] | None = None

    @staticmethod
    def parse(written: object) -> "Resources":
        """Read a map such as `{"cpu": "500m", "memory": "1Gi"}`."""
        if not isinstance(written, dict):
            raise ValueError("expected a map of resource names to quantities, such as {cpu: 2, memory: 4Gi}")
        for resource, value in written.items():
            if type(value) not in _WRITTEN_TYPES:
                raise ValueError(f"{resource}: {value!r:.60} is not a quantity")
        return _parse_shared(tuple(written.items())) if written else NOTHING

    def written(self) -> dict[str, Written]:
        if self._written is None:
            self._written = {name: format_amount(name, amount) for name, amount in self.items()}
        return self._written

    def items(self) -> ItemsView[str, int]:
        return self._amounts.items()

    def get(self, resource: str, default: Any = None) -> Any:
        return self._amounts.get(resource, default)

    def __getitem__(self, resource: str) -> int:
        return self._amounts[resource]

    def __contains__(self, resource: object) -> bool:
        return resource in self._amounts

    def __iter__(self) -> Iterator[str]:
        return iter(self._amounts)

    def __len__(self) -> int:
        return len(self._amounts)

    def __eq__(self, other: object) -> bool:
        return self._amounts == (other._amounts if type(other) is Resources else other)

    def __hash__(self) -> int:
        return self._hash

    def __str__(self) -> str:
        return ", ".join(f"{value} {name}" for name, value in self.written().items())

    def __repr__(self) -> str:
        return f"Resources.parse({self.written()})"


NOTHING = Resources({})


@lru_cache(maxsize=4096)
def _parse_shared(items: tuple[tuple[str, Written], ...]) -> Resources:
    """A fleet has few distinct shapes, so its records share them."""
    for resource, _ in items:
        if not isinstance(resource, str) or not resource:
            raise ValueError(f"{resource!r:.60} is not a resource name")
    return Resources({resource: parse_amount(resource, value) for resource, value in items})


class Duration(timedelta):
    """A length of time, written as seconds or like `90s`, `10m` or `1h30m`."""

    @classmethod
    def parse(cls, written: object) -> Self:
        text = str(written).strip() if isinstance(written, int | float | str) else ""
        if re.fullmatch(_NUMBER, text):
            text += "s"
        if not text or _DURATION_PART.sub("", text):
            raise ValueError(f"{written!r:.60} is not a duration; write seconds, or one like 90s or 10m")
        seconds = sum(float(count) * _SECONDS[unit] for count, unit in _DURATION_PART.findall(text))
        if seconds > _MAX_SECONDS:
            raise ValueError(f"{written!r} is longer than ten years")
        return cls(seconds=round(seconds, 3))

    def __str__(self) -> str:
        milliseconds = self // timedelta(milliseconds=1)
        for unit in "hms":
            size = int(_SECONDS[unit]) * 1000
            if milliseconds and milliseconds % size == 0:
                return f"{milliseconds // size}{unit}"
        return f"{milliseconds}ms" if milliseconds else "0s"


class Moment(datetime):
    """A time that people write, so a date alone will do. One without a zone is in UTC."""

    @classmethod
    def parse(cls, written: object) -> Self:
        try:
            moment = cls.fromisoformat(str(written))
            return moment.astimezone(UTC) if moment.tzinfo else moment.replace(tzinfo=UTC)
        except (ValueError, OverflowError):
            raise ValueError(
                f"{written!r:.60} is not a time; write one like 2027-01-31 or 2027-01-31T08:00:00Z"
            ) from None

    def __str__(self) -> str:
        return self.isoformat().replace("+00:00", "Z")
