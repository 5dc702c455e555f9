"""Splits a CSV file into rows of cells, however a spreadsheet saved it, and reads its header."""

import csv
import io
import re
from collections.abc import Iterator
from dataclasses import dataclass
from functools import cached_property
from itertools import islice
from pathlib import Path

from dunnage.files.errors import BadFile, Place, Warn, describe
from dunnage.files.tables.columns import Column, Layout
from dunnage.files.tables.header import Header, Renames, known_titles
from dunnage.files.text import read_text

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
    # A program wrote it, so a workload on a node may have no amounts.
    is_export: bool

    @cached_property
    def has_decimal_commas(self) -> bool:
        """Whether a point in a number might separate thousands."""
        cells = (cell for _, row in self.rows for cell in row if "," in cell)
        return self.delimiter == ";" or any(map(_DECIMAL_COMMA.fullmatch, cells))


def read_table(path: Path, layout: Layout, warn: Warn, renames: Renames) -> Table:
    """Reads a table whose header is the first row with the most known titles."""
    text = read_text(path).translate(_INVISIBLE)
    delimiter, header_line = _find_header(path, text, renames)
    rows = list(_rows(path, text, delimiter))
    start = next(index for index, (line, _) in enumerate(rows) if line == header_line)
    header = rows[start][1]
    for line, cells in rows[:start]:
        if len(cells) >= len(header) and all(cells[:2]) and not cells[0].startswith("#"):
            warn(describe(path, Place(line), f"ignored, because the header is on line {header_line}"))
    body = _without_comments(path, [row for row in rows[start + 1 :] if row[1] != header], warn)
    body = _pad_rows(path, body, len(header), warn)
    matched = Header(path, header_line, header, layout, renames)
    ignored = [
        f"{header[index]!r:.60}" if header[index] else f"number {index + 1} (no title)"
        for index in matched.ignored
        if header[index] or any(cells[index] for _, cells in body)
    ]
    if ignored:
        noun = "columns" if len(ignored) > 1 else "column"
        warn(describe(path, Place(header_line), f"ignoring unknown {noun} {', '.join(ignored)}"))
    return Table(path, delimiter, header_line, header, body, matched.columns, matched.is_export)


def _find_header(path: Path, text: str, renames: Renames) -> tuple[str, int]:
    head = text.lstrip("\n")
    if not head.strip():
        raise BadFile(path, "", "is empty; expected a header such as name,cpu,memory")
    best, found = 0, None
    for delimiter in _DELIMITERS:
        for line, cells in islice(_rows(path, text[:100_000], delimiter, strict=False), _HEADER_WITHIN):
            if (known := known_titles(cells, renames)) > best:
                best, found = known, (delimiter, line)
    if found is None:
        first = head.partition("\n")[0]
        cause = f"expected a CSV header such as name,cpu,memory, found {first!r:.60}"
        raise BadFile(path, Place(1), f"{cause}; --column TITLE=COLUMN says what other titles mean")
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
