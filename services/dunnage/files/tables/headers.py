"""Matches the header of a table to the known columns."""

from pathlib import Path

from dunnage.files.errors import BadFile, BadValue, Place, Warn, describe
from dunnage.files.tables.columns import NODES, WORKLOADS, Column, Layout
from dunnage.files.tables.rows import Table

AMOUNT_FIELDS = frozenset({"capacity", "devices", "requests", "gpuMilli"})


def is_column(title: str) -> bool:
    return NODES.knows(title) or WORKLOADS.knows(title)


def match_header(path: Path, table: Table, layout: Layout, warn: Warn) -> dict[int, Column]:
    """Returns the columns that fill a field, by position."""
    columns: dict[int, Column] = {}
    titles: dict[tuple[str, str | None], str] = {}
    ignored = []
    _refuse_other_kind(path, table, layout)
    for index, title in enumerate(table.header):
        try:
            if not layout.knows(title):
                if meant := layout.near_miss(title):
                    raise BadValue(f"unknown column; did you mean {meant!r}?")
                if title or any(cells[index] for _, cells in table.rows):
                    ignored.append(f"{title!r:.60}" if title else f"number {index + 1} (no title)")
            elif (column := layout.column(title)).field:
                if earlier := titles.get((column.field, column.key)):
                    raise BadValue(f"says the same as the earlier column {earlier!r}; keep one")
                titles[column.field, column.key] = title
                columns[index] = column
        except BadValue as fault:
            raise BadFile(path, Place(table.header_line, f"column {title:.80}"), fault.cause) from None
    place = Place(table.header_line)
    fields = {field for field, _ in titles}
    found = f"the header has {', '.join(filter(None, table.header)):.200}"
    if "name" not in fields:
        raise BadFile(path, place, f"there is no name column; {found}")
    if not fields & AMOUNT_FIELDS:
        raise BadFile(path, place, f"there is no column for a resource, such as cpu or memory; {found}")
    if ignored:
        warn(describe(path, place, f"ignoring unknown column{'s' * (len(ignored) > 1)} {', '.join(ignored)}"))
    return columns


def _refuse_other_kind(path: Path, table: Table, layout: Layout) -> None:
    other = WORKLOADS if layout is NODES else NODES
    ours = [title for title in table.header if layout.knows(title) and not other.knows(title)]
    theirs = [title for title in table.header if other.knows(title) and not layout.knows(title)]
    if len(theirs) > len(ours):
        cause = (
            f"this looks like a file of {other.noun}s, not {layout.noun}s: it has {', '.join(theirs):.200}"
        )
        raise BadFile(path, Place(table.header_line), cause)
