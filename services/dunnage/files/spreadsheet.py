"""Writes objects as CSV for a spreadsheet, so that no cell can start a formula."""

import csv
import io
import re
from collections.abc import Iterable, Iterator, Mapping
from typing import Any

import msgspec

# Matches where a formula could start. A spreadsheet that expects another separator ignores our quotes,
# so a cell may also begin after a separator or a line break within ours. Some take full-width signs too.
_CELL_START, _SIGN = r"(?:\A|(?<=[,;|\t\r\n]))", r"""(?=[\s"]*[=+\-@\uff1d\uff0b\uff0d\uff20])"""
_FORMULA, _ESCAPED = re.compile(_CELL_START + _SIGN), re.compile(f"{_CELL_START}'{_SIGN}")


def write_csv(objects: Iterable[Mapping[str, Any]]) -> bytes:
    """Writes a row for each object, and a column for each path to a value, such as `capacity.cpu`.

    It starts with a byte-order mark, without which Excel does not take it for UTF-8.
    """
    rows = [dict(_cells("", entry)) for entry in objects]
    titles = list(dict.fromkeys(title for row in rows for title in row))
    writer = csv.writer(text := io.StringIO())
    writer.writerows([list(map(_escape_formulas, titles))] if titles else [])
    writer.writerows([row.get(title, "") for title in titles] for row in rows)
    return text.getvalue().encode("utf-8-sig")


def _cells(title: str, value: object) -> Iterator[tuple[str, str]]:
    if isinstance(value, Mapping):
        for key, entry in value.items():
            yield from _cells(f"{title}.{key}" if title else key, entry)
    elif isinstance(value, str):
        yield title, _escape_formulas(value)
    elif isinstance(value, list | tuple):
        if value:
            yield title, _escape_formulas(msgspec.json.encode(value).decode())
    elif value is not None:
        yield title, msgspec.json.encode(value).decode()


def _escape_formulas(text: str) -> str:
    return _FORMULA.sub("'", text)


def unescape_formulas(text: str) -> str:
    return _ESCAPED.sub("", text)
