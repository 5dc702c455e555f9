"""Defines the base class and the field types of every schema."""

from collections.abc import Iterator
from datetime import UTC, datetime
from typing import Annotated, ClassVar, TypeVar

from msgspec import Meta, Struct

Name = Annotated[str, Meta(min_length=1, max_length=512)]
NonEmpty = Annotated[str, Meta(min_length=1)]
Text = Annotated[str, Meta(max_length=4096)]
Count = Annotated[int, Meta(ge=0, le=1_000_000)]
Positive = Annotated[int, Meta(ge=1, le=1_000_000)]
Integer = Annotated[int, Meta(ge=-(2**63), le=2**63 - 1)]
Share = Annotated[float, Meta(ge=0, le=1)]
Percent = Annotated[float, Meta(ge=0, le=100)]
Number = Annotated[float, Meta(ge=-1e18, le=1e18)]
Ratio = Annotated[float, Meta(ge=0.001, le=1000)]
# Device numbers by resource, such as {"gpu": [3]}.
Devices = dict[Name, tuple[Annotated[int, Meta(ge=0, lt=1024)], ...]]


class Schema(Struct, frozen=True, kw_only=True, rename="camel", omit_defaults=True, gc=False):
    """An immutable struct with camelCase keys. A field at its default is left out when written.

    No schema is ever part of a cycle, so the garbage collector does not track a fleet's millions of records.
    """


class SecretSettings(Schema, frozen=True, kw_only=True):
    """Settings with fields that may hold a secret, which no `repr` shows."""

    SECRETS: ClassVar[tuple[str, ...]]

    def __rich_repr__(self) -> Iterator[tuple[str, object]]:  # type: ignore[override]
        for name in self.__struct_fields__:
            value = getattr(self, name)
            yield name, "(not shown)" if value and name in self.SECRETS else value

    def __repr__(self) -> str:
        fields = ", ".join(f"{name}={value!r}" for name, value in self.__rich_repr__())
        return f"{type(self).__name__}({fields})"


def with_zone(moment: datetime | None) -> datetime | None:
    """Takes a time that was written without a zone as UTC."""
    return moment.replace(tzinfo=UTC) if moment and moment.tzinfo is None else moment


S = TypeVar("S", bound=Schema)


def as_reported(record: Schema, kind: type[S]) -> S:
    """Returns a record with only the fields of the report that it extends."""
    return kind(**{name: getattr(record, name) for name in kind.__struct_fields__})
