"""Recognises the files that other programs export, by titles that only they have together.

Such a file has many columns of no use here, and gives some usual titles a meaning of its own.
"""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import msgspec
from msgspec import inspect

from dunnage.files.errors import BadValue
from dunnage.files.spreadsheet import unescape_formulas
from dunnage.files.tables import cells
from dunnage.files.tables.columns import NODES, WORKLOADS, Column, Layout, amount_in, normal_title
from dunnage_schemas.model import Node, Workload
from dunnage_schemas.quantities import Resources


@dataclass(frozen=True)
class Export:
    layout: Layout
    # The columns of this file that are read, by their titles.
    columns: dict[str, Column]


_PLACES = ("cluster", "datacenter")
_RVTOOLS_HOSTS = {
    "host": Column("name"),
    "#cores": NODES.column("cpu"),
    "#memory": amount_in("capacity", "memory", "Mi"),
    "inmaintenancemode": NODES.column("cordoned"),
    **{place: Column("labels", place) for place in _PLACES},
    **{title: NODES.column(title) for title in ("pool", "price", "gpu")},
}
_RVTOOLS_VMS = {
    "vm": Column("name"),
    "cpus": WORKLOADS.column("cpu"),
    "memory": amount_in("requests", "memory", "Mi"),
    "template": Column("skip", parse=lambda cell: "templates" if cells.is_true(cell) else ""),
    **{place: Column("selector", place) for place in _PLACES},
    **{title: WORKLOADS.column(title) for title in ("host", "powerstate", "migratable", "gpu")},
}
# Each has its layout, the titles that give it away, and its columns.
_RVTOOLS = (
    (NODES, {"host", "#memory"}, _RVTOOLS_HOSTS),
    (WORKLOADS, {"vm", "powerstate", "cpus", "memory"}, _RVTOOLS_VMS),
)


def recognise(header: Sequence[str]) -> Export | None:
    normal = {normal_title(title): title for title in header}
    for layout, signature, columns in _RVTOOLS:
        if signature <= normal.keys():
            return Export(layout, {normal[title]: columns[title] for title in normal.keys() & columns})
    for layout, kind, amounts in (NODES, Node, "capacity."), (WORKLOADS, Workload, "requests."):
        if any(title.startswith(amounts) for title in header):
            return Export(layout, dict(_own_columns(kind, header)))
    return None


def _own_columns(kind: type, header: Sequence[str]) -> Iterator[tuple[str, Column]]:
    """Yields the columns of `get -o csv` that are fields of the model. A title is the path to its value."""
    struct = inspect.type_info(kind)
    assert isinstance(struct, inspect.StructType)
    types = {field.encode_name: field.type for field in struct.fields}
    for title in header:
        field, dot, key = unescape_formulas(title).partition(".")
        if title == "state" and kind is Workload:
            yield title, Column("skip", parse=lambda cell: "holds" if cell == "expected" else "")
        # These hold maps within maps, and a path does not say where one key ends.
        elif field in types and field not in ("shows", "shared", "details"):
            parts = list(_parts(types[field]))
            is_list = any(isinstance(part, inspect.VarTupleType) for part in parts)
            is_number = any(
                isinstance(part, inspect.FloatType) or getattr(part, "cls", None) is Resources
                for part in parts
            )
            parse = _list_or_text if is_list else unescape_formulas
            yield title, Column(field, key if dot else None, parse, is_number, dated=field == "createdAt")


def _parts(kind: inspect.Type) -> Iterator[inspect.Type]:
    """Yields a type, and those that a union or a map of that type holds."""
    yield kind
    inner = (getattr(kind, name, None) for name in ("type", "value_type"))
    for part in (*filter(None, inner), *getattr(kind, "types", ())):
        yield from _parts(part)


def _list_or_text(cell: str) -> Any:
    text = unescape_formulas(cell)
    try:
        return msgspec.json.decode(text) if text.startswith("[") else text
    except msgspec.DecodeError as error:
        raise BadValue(f"expected a list in JSON: {error}") from None
