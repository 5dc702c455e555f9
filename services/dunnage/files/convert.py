"""Converts an untyped tree to a schema's objects.

msgspec builds the objects, and checks required fields, ranges, lengths and patterns. This pass goes before it
and adds what it cannot do: it gives each scalar the type that the schema expects, so that `1.10` can stay
text; it refuses unknown keys, which only files may not have; and it finds the exact key that is at fault.
"""

import re
from collections.abc import Callable
from datetime import datetime
from enum import EnumType
from functools import cache, partial
from types import NoneType, UnionType
from typing import Annotated, Any, Literal, Union, get_args, get_origin

from msgspec import Struct, ValidationError, structs

from dunnage.files import scalars
from dunnage.files.amounts import AmountReader
from dunnage.files.errors import BadValue, suggest
from dunnage.files.scalars import Reader, unexpected
from dunnage_schemas.codec import convert
from dunnage_schemas.quantities import Duration, Moment, Resources

_SCALARS: dict[object, Reader] = {
    str: scalars.read_string,
    int: scalars.read_integer,
    float: scalars.read_number,
    bool: scalars.read_boolean,
    datetime: scalars.read_time,
    Moment: scalars.read_time,
    Duration: partial(scalars.read_string, expected="a duration"),
}
_BOUNDS = {">=": "at least", ">": "more than", "<=": "at most", "<": "less than"}


def reader_for(annotation: Any, amounts: AmountReader, *, locating: bool = False) -> Reader:
    """Returns a function that reads a tree as `annotation`, or raises `BadValue`.

    msgspec is asked once for each struct. When it refuses one, the fields are read again with `locating`,
    which asks about every value separately, since msgspec's own message leaves out the keys of maps.
    """
    inner = partial(reader_for, amounts=amounts, locating=locating)
    kind = _unannotated(annotation)
    origin, arguments = get_origin(kind), get_args(kind)
    if _is_struct(kind):
        return _struct_reader(kind, amounts)
    if origin in (Union, UnionType):
        return _union_reader(arguments, inner)
    if origin is dict:
        read: Reader = partial(_read_map, inner(arguments[0]), inner(arguments[1]), _is_struct(arguments[1]))
    elif _tree_type(kind) is list:
        read = partial(_read_list, inner(arguments[0]))
    elif origin is Literal or isinstance(kind, EnumType):
        read = scalars.choice_reader(arguments or [member.value for member in kind])
    else:
        read = amounts.read if kind is Resources else _SCALARS.get(kind, scalars.infer_type)
    return partial(_read_and_check, read, annotation) if locating else read


def _struct_reader(kind: type[Struct], amounts: AmountReader) -> Reader:
    fields = sorted(structs.fields(kind), key=lambda field: not field.required)
    types = {field.encode_name: field.type for field in fields}
    field_reader = cache(lambda key: reader_for(types[key], amounts))

    def read_fields(value: dict[str, Any], reader_of: Callable[[str], Reader]) -> dict[str, Any]:
        entries = {}
        for key, entry in value.items():
            if key not in types:
                raise _unknown_key(key, list(types))
            if entry is not None:
                try:
                    entries[key] = reader_of(key)(entry)
                except BadValue as fault:
                    raise fault.under(key) from None
        return entries

    def read(value: object) -> object:
        if type(value) is not dict:
            raise unexpected(f"a map with keys such as {', '.join(list(types)[:3])}", value)
        try:
            return convert(read_fields(value, field_reader), kind)
        except ValidationError as error:
            read_fields(value, lambda key: reader_for(types[key], amounts, locating=True))
            raise _reworded(error, value) from None

    return read


def _read_map(read_key: Reader, read_entry: Reader, holds_structs: bool, value: object) -> object:
    if type(value) is not dict:
        raise unexpected("a map", value)
    entries = {}
    for key, entry in value.items():
        try:
            # Naming an object and saying nothing more, as in `fleets: {prod: }`, asks for its defaults.
            entries[read_key(key)] = read_entry({} if entry is None and holds_structs else entry)
        except BadValue as fault:
            raise fault.under(key) from None
    return entries


def _read_list(read_item: Reader, value: object) -> object:
    if type(value) is not list:
        raise unexpected("a list", value)
    items: list[object] = []
    try:
        for item in value:
            items.append(read_item(item))
    except BadValue as fault:
        raise fault.under(len(items)) from None
    return items


def _union_reader(members: tuple[Any, ...], reader_of: Callable[[Any], Reader]) -> Reader:
    readers = {_tree_type(member): reader_of(member) for member in members if member is not NoneType}
    words = {word for member in members if get_origin(member) is Literal for word in get_args(member)}
    # A value that fits no member goes to this reader, which says what was expected.
    usual = readers.get(str) or next(iter(readers.values()))

    def read(value: object) -> object:
        if value is None and NoneType in members:
            return None
        if len(readers) == 1:
            return usual(value)
        if isinstance(value, str) and value in words:
            return str(value)
        found = type(scalars.infer_type(value))
        return readers.get(float if found is int and int not in readers else found, usual)(value)

    return read


def _unannotated(annotation: Any) -> Any:
    return get_args(annotation)[0] if get_origin(annotation) is Annotated else annotation


def _is_struct(kind: Any) -> bool:
    return isinstance(kind, type) and issubclass(kind, Struct)


def _tree_type(annotation: Any) -> Any:
    """Returns the type that a value has in a tree: `dict` for a struct, and `list` for any collection."""
    kind = _unannotated(annotation)
    kind = get_origin(kind) or kind
    return dict if _is_struct(kind) else list if kind in (tuple, set, frozenset) else kind


def _read_and_check(read: Reader, annotation: Any, value: object) -> object:
    try:
        return convert(read(value), annotation)
    except ValidationError as error:
        raise _reworded(error, value) from None


def _reworded(error: ValidationError, value: Any) -> BadValue:
    """Puts msgspec's usual messages, which name Python's types, in the words of someone who edits a file."""
    if missing := re.fullmatch(r"Object missing required field `(.+)`", str(error)):
        return BadValue(f"{missing[1]} is missing")
    if not (bound := re.fullmatch(r"Expected `(\w+)`( of length)? ([<>]=?) (\S+)", str(error))):
        return BadValue(str(error))
    rule = f"{_BOUNDS[bound[3]]} {bound[4].removesuffix('.0')}"
    if not bound[2]:
        return BadValue(f"{value} is out of range; it must be {rule}")
    length, unit = (len(str(value)), "characters") if bound[1] == "str" else (len(value), "entries")
    return BadValue(f"has {length} {unit}; it must have {rule}" if length else "must not be empty")


def _unknown_key(key: str, known: list[str]) -> BadValue:
    shown = f"{key!r:.60}"
    hint = "; put a space after the colon" if ":" in key else suggest(key, known)
    cause = f"unknown key {shown}" + (hint or f"; the keys are {', '.join(known)}")
    # A key with such a character has run on into its value, which may be a secret.
    return BadValue(cause, key, quoted=shown if re.search(r"[\s:=]", key) else "")
