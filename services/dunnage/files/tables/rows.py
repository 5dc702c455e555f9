"""Splits a CSV file into rows of cells, however a spreadsheet saved it, and reads its header."""

import csv
import io
import re
from collections.abc import Iterator
from dataclasses import dataclass
from functools import cached_property
from itertools import islice
from pathlib import Path

from dunnage.files.errors import BadFile, BadValue, Place, Warn, describe
from dunnage.files.tables.columns import NODES, WORKLOADS, Column, Layout
from dunnage.files.text import read_text

AMOUNT_FIELDS = frozenset({"capacity", "devices", "requests", "gpuMilli"})
_DELIMITERS = ",;\t|"
# How far down the header may be, in rows that are not empty.
_HEADER_WITHIN = 20
_DECIMAL_COMMA = re.compile(r"[\d.]+,(?:\d\d?|\d{4,})\s*[A-Za-z]{0,3}|0,\d+")
_INVISIBLE = dict.fromkeys(map(ord, "\u200b\u200e\u200f\ufeff"))

# The line that a row starts on, and its cells without padding.
Row = tuple[int, list[str]]


@dataclass
class Table:
    """A header and rows of the same width, without the file's titles, comments and empty rows."""

    path: Path
    delimiter: str
    header_line: int
    header: list[str]
    rows: list[Row]
    # The columns that fill a field, by position.
    columns: dict[int, Column]

    @cached_property
    def has_decimal_commas(self) -> bool:
        """Whether a point in a number might separate thousands."""
        cells = (cell for _, row in self.rows for cell in row if "," in cell)
        return self.delimiter == ";" or any(map(_DECIMAL_COMMA.fullmatch, cells))


def read_table(path: Path, layout: Layout, warn: Warn) -> Table:
    """Reads a table whose header is the first row with the most known titles."""
    text = read_text(path).translate(_INVISIBLE)
    delimiter, header_line = _find_header(path, text)
    rows = list(_rows(path, text, delimiter))
    start = next(index for index, (line, _) in enumerate(rows) if line == header_line)
    header = rows[start][1]
    for line, cells in rows[:start]:
        if len(cells) >= len(header) and all(cells[:2]) and not cells[0].startswith("#"):
            warn(describe(path, Place(line), f"ignored, because the header is on line {header_line}"))
    body = _without_comments(path, [row for row in rows[start + 1 :] if row[1] != header], warn)
    body = _pad_rows(path, body, len(header), warn)
    columns = _match_header(path, rows[start], body, layout, warn)
    return Table(path, delimiter, header_line, header, body, columns)


def _find_header(path: Path, text: str) -> tuple[str, int]:
    head = text.lstrip("\n")
    if not head.strip():
        raise BadFile(path, "", "is empty; expected a header such as name,cpu,memory")
    best, found = 0, None
    for delimiter in _DELIMITERS:
        for line, cells in islice(_rows(path, text[:100_000], delimiter, strict=False), _HEADER_WITHIN):
            if (known := sum(NODES.knows(cell) or WORKLOADS.knows(cell) for cell in cells)) > best:
                best, found = known, (delimiter, line)
    if found is None:
        first = head.partition("\n")[0]
        raise BadFile(path, Place(1), f"expected a CSV header such as name,cpu,memory, found {first!r:.60}")
    return found


def _rows(path: Path, text: str, delimiter: str, *, strict: bool = True) -> Iterator[Row]:
    if '"' in text:
        # The csv module allows padding before a quoted cell, but not after it.
        mark = re.escape(delimiter)
        text = re.sub(rf'(?<!")" +(?={mark}|$)', '"', text, flags=re.MULTILINE)
    reader = csv.reader(io.StringIO(text), delimiter=delimiter, skipinitialspace=True, strict=strict)
    line = 1
    try:
        for cells in reader:
            if any(cells := [cell.strip() for cell in cells]):
                yield line, cells
            line = reader.line_num + 1
    except csv.Error as error:
        raise BadFile(path, Place(line), f"not valid CSV: {error}; check the quotes in this row") from None


def _without_comments(path: Path, rows: list[Row], warn: Warn) -> list[Row]:
    # A row with several cells may be data whose first cell happens to start that way.
    if doubtful := [line for line, cells in rows if cells[0].startswith("#") and any(cells[1:])]:
        warn(describe(path, Place(doubtful[0]), "rows that start with # are comments, and are ignored"))
    return [row for row in rows if not row[1][0].startswith("#")]


def _pad_rows(path: Path, rows: list[Row], width: int, warn: Warn) -> list[Row]:
    # Empty cells at the end are harmless when every row has them. In one row, its cells have shifted.
    uniform = len({len(cells) for _, cells in rows}) == 1
    warned = False
    for line, cells in rows:
        if len(cells) == width:
            continue
        count = f"this row has {len(cells)} cells and the header has {width}"
        if len(cells) > width and (any(cells[width:]) or not uniform):
            raise BadFile(path, Place(line), f"{count}; put quotes around a cell that holds the separator")
        if len(cells) < width and not warned:
            warned = True
            warn(describe(path, Place(line), f"{count}; the last cells of short rows count as empty"))
        cells[:] = (cells + [""] * width)[:width]
    return rows


def _match_header(path: Path, head: Row, rows: list[Row], layout: Layout, warn: Warn) -> dict[int, Column]:
    line, header = head
    other = WORKLOADS if layout is NODES else NODES
    ours = [title for title in header if layout.knows(title) and not other.knows(title)]
    theirs = [title for title in header if other.knows(title) and not layout.knows(title)]
    if len(theirs) > len(ours):
        cause = f"this looks like a file of {other.noun}s, not {layout.noun}s"
        raise BadFile(path, Place(line), f"{cause}: it has {', '.join(theirs):.200}")
    columns: dict[int, Column] = {}
    titles: dict[tuple[str, str | None], str] = {}
    ignored = []
    for index, title in enumerate(header):
        try:
            if not layout.knows(title):
                if meant := layout.near_miss(title):
                    raise BadValue(f"unknown column; did you mean {meant!r}?")
                if title or any(cells[index] for _, cells in rows):
                    ignored.append(f"{title!r:.60}" if title else f"number {index + 1} (no title)")
            elif (column := layout.column(title)).field:
                if earlier := titles.get((column.field, column.key)):
                    raise BadValue(f"says the same as the earlier column {earlier!r}; keep one")
                titles[column.field, column.key] = title
                columns[index] = column
        except BadValue as fault:
            raise BadFile(path, Place(line, f"column {title:.80}"), fault.cause) from None
    fields = {field for field, _ in titles}
    found = f"the header has {', '.join(filter(None, header)):.200}"
    if "name" not in fields:
        raise BadFile(path, Place(line), f"there is no name column; {found}")
    if not fields & AMOUNT_FIELDS:
        raise BadFile(path, Place(line), f"there is no column for a resource, such as cpu or memory; {found}")
    if ignored:
        noun = "columns" if len(ignored) > 1 else "column"
        warn(describe(path, Place(line), f"ignoring unknown {noun} {', '.join(ignored)}"))
    return columns
