"""Reads and writes the schemas as JSON. Plain msgspec does not know their quantities and durations."""

from functools import cache
from typing import Any, TypeVar

import msgspec

from dunnage_schemas.quantities import Duration, Moment, Resources

T = TypeVar("T")


def _write(value: object) -> object:
    if type(value) is Resources:
        return value.written()
    if isinstance(value, Duration | Moment):
        return str(value)
    raise NotImplementedError(f"cannot write a {type(value).__name__}")


def _read(kind: type, value: object) -> object:
    if kind is Resources or kind is Duration or kind is Moment:
        # `isinstance` would be slow for `Resources`, which has an abstract base class.
        return value if type(value) is kind else kind.parse(value)
    raise NotImplementedError(f"cannot read a {kind.__name__}")


_encoder = msgspec.json.Encoder(enc_hook=_write)


@cache
def _decoder(kind: Any) -> msgspec.json.Decoder[Any]:
    return msgspec.json.Decoder(kind, dec_hook=_read)


def encode(value: object) -> bytes:
    return _encoder.encode(value)


def decode(payload: bytes | msgspec.Raw, kind: type[T]) -> T:
    """Read JSON as `kind`, ignoring unknown fields. Raises `msgspec.DecodeError` with the cause."""
    try:
        decoded: T = _decoder(kind).decode(payload)  # type: ignore[arg-type]
    except UnicodeDecodeError as error:
        raise msgspec.DecodeError(f"JSON is not UTF-8: {error.reason}") from None
    except RecursionError:
        raise msgspec.DecodeError("JSON is nested too deeply") from None
    return decoded


def convert(value: object, kind: type[T], *, strict: bool = True) -> T:
    """Read plain dicts and lists as `kind`. Raises `msgspec.ValidationError` with the cause.

    Without `strict`, text may stand for a number or a boolean.
    """
    return msgspec.convert(value, kind, dec_hook=_read, strict=strict)


def to_builtins(value: object) -> Any:
    """Returns the plain dicts and lists that `encode` would write."""
    return msgspec.json.decode(encode(value))
