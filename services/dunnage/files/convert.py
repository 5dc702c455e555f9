"""From an untyped tree to a schema's objects.

msgspec's own conversion cannot keep `1.10` as text, refuse unknown keys in files alone, or name the key
of a map that is at fault. So each type is turned once into a function that checks and builds its values.
"""

import re
from collections.abc import Callable
from typing import Any

import msgspec
from msgspec import inspect

from dunnage.files import scalars
from dunnage.files.amounts import AmountReader
from dunnage.files.errors import BadValue, suggest
from dunnage.files.scalars import Reader, unexpected
from dunnage_schemas.codec import convert
from dunnage_schemas.quantities import Resources

_LISTS: dict[type, Callable[[list[Any]], Any]] = {
    inspect.VarTupleType: tuple,
    inspect.ListType: list,
    inspect.SetType: set,
    inspect.FrozenSetType: frozenset,
}
_EXACT: dict[type, type] = {bool: inspect.BoolType, int: inspect.IntType, float: inspect.FloatType}


def struct_reader(kind: type, amounts: AmountReader) -> Reader:
    """A function that builds a `kind` from a tree, or raises `BadValue`."""
    return _Readers(amounts).of(inspect.type_info(kind))


class _Readers:
    def __init__(self, amounts: AmountReader) -> None:
        self._amounts = amounts
        self._structs: dict[type, Reader] = {}

    def of(self, kind: inspect.Type) -> Reader:
        match kind:
            case inspect.Metadata():
                return self.of(kind.type)
            case inspect.StructType():
                return self._structs.get(kind.cls) or self._struct(kind)
            case inspect.DictType():
                return self._map(kind)
            case inspect.CollectionType():
                return self._list(kind)
            case inspect.UnionType():
                return self._union(kind)
            case inspect.StrType():
                return scalars.string_reader(kind)
            case inspect.IntType() | inspect.FloatType():
                return scalars.number_reader(kind)
            case inspect.BoolType():
                return scalars.read_boolean
            case inspect.DateTimeType():
                return scalars.read_moment
            case inspect.LiteralType():
                return scalars.choice_reader(kind.values)
            case inspect.EnumType():
                choose = scalars.choice_reader(member.value for member in kind.cls)
                return lambda value: kind.cls(choose(value))
            case inspect.CustomType():
                return self._amounts.read if kind.cls is Resources else _custom_reader(kind.cls)
            case inspect.AnyType():
                return _read_any
        raise TypeError(f"files cannot hold a {kind}")

    def _struct(self, kind: inspect.StructType) -> Reader:
        fields: dict[str, tuple[str, Reader]] = {}
        required = [field for field in kind.fields if field.required]
        build = kind.cls

        def read(value: object) -> object:
            if type(value) is not dict:
                raise unexpected(f"a map with keys such as {', '.join(keys[:3])}", value)
            arguments = {}
            for key, entry in value.items():
                if key not in fields:
                    raise _unknown_key(key, keys)
                if entry is not None:
                    name, read_entry = fields[key]
                    try:
                        arguments[name] = read_entry(entry)
                    except BadValue as fault:
                        raise fault.under(key) from None
            for field in required:
                if field.name not in arguments:
                    raise BadValue(f"{field.encode_name} is missing")
            try:
                return build(**arguments)
            except ValueError as error:
                raise BadValue(str(error)) from None

        # Known before its fields are, so that a type can contain itself.
        self._structs[kind.cls] = read
        fields.update({field.encode_name: (field.name, self.of(field.type)) for field in kind.fields})
        keys = [field.encode_name for field in sorted(kind.fields, key=lambda field: not field.required)]
        return read

    def _map(self, kind: inspect.DictType) -> Reader:
        read_key, read_entry = self.of(kind.key_type), self.of(kind.value_type)
        # Naming an object and saying nothing more, as in `fleets: {prod: }`, asks for its defaults.
        holds_structs = isinstance(_inner(kind.value_type), inspect.StructType)

        def read(value: object) -> object:
            if type(value) is not dict:
                raise unexpected("a map", value)
            entries = {}
            for key, entry in value.items():
                try:
                    entries[read_key(key)] = read_entry({} if entry is None and holds_structs else entry)
                except BadValue as fault:
                    raise fault.under(key) from None
            scalars.check_length(kind, len(entries), "entries")
            return entries

        return read

    def _list(self, kind: inspect.CollectionType) -> Reader:
        read_item, build = self.of(kind.item_type), _LISTS[type(kind)]

        def read(value: object) -> object:
            if type(value) is not list:
                raise unexpected("a list", value)
            items: list[object] = []
            try:
                for item in value:
                    items.append(read_item(item))
            except BadValue as fault:
                raise fault.under(len(items)) from None
            scalars.check_length(kind, len(items), "items")
            return build(items)

        return read

    def _union(self, kind: inspect.UnionType) -> Reader:
        members = [_inner(member) for member in kind.types if not isinstance(member, inspect.NoneType)]
        readers = {type(member): self.of(member) for member in members}
        if len(readers) < len(members):
            raise TypeError(f"files cannot tell apart the members of {kind}")
        for_map = readers.pop(inspect.StructType, None) or readers.pop(inspect.DictType, None)
        for_list = next((readers.pop(form) for form in _LISTS if form in readers), None)
        # A value that fits no member goes to this one, which says what was expected.
        usual = readers.get(inspect.StrType) or next(filter(None, (*readers.values(), for_map, for_list)))
        optional = kind.includes_none
        words = {word for one in members if isinstance(one, inspect.LiteralType) for word in one.values}

        def read(value: object) -> object:
            if value is None and optional:
                return None
            if isinstance(value, str) and value in words:
                return str(value)
            if for_map and type(value) is dict:
                return for_map(value)
            if for_list and type(value) is list:
                return for_list(value)
            if len(readers) > 1 and (exact := _EXACT.get(type(scalars.natural(value)))):
                wider = inspect.FloatType if exact is inspect.IntType else exact
                return (readers.get(exact) or readers.get(wider) or usual)(value)
            return usual(value)

        return read


def _inner(kind: inspect.Type) -> inspect.Type:
    return kind.type if isinstance(kind, inspect.Metadata) else kind


def _unknown_key(key: str, known: list[str]) -> BadValue:
    shown = f"{key!r:.60}"
    hint = "; put a space after the colon" if ":" in key else suggest(key, known)
    cause = f"unknown key {shown}" + (hint or f"; the keys are {', '.join(known)}")
    # Such a key has run on into its value.
    return BadValue(cause, key, quoted=shown if re.search(r"[\s:=]", key) else "")


def _custom_reader(kind: type) -> Reader:
    def read(value: object) -> object:
        try:
            return convert(scalars.read_string(value, f"a {kind.__name__.lower()}"), kind)
        except msgspec.ValidationError as error:
            raise BadValue(str(error)) from None

    return read


def _read_any(value: object) -> object:
    if isinstance(value, dict):
        return {key: _read_any(entry) for key, entry in value.items()}
    return [_read_any(item) for item in value] if isinstance(value, list) else scalars.natural(value)
