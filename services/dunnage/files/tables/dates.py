"""Reads a column of dates that end with the year, when the column's own values show their order."""

import re
from collections.abc import Iterable

from dunnage.files.errors import BadValue
from dunnage.files.tables.cells import Parser

_YEAR_LAST = re.compile(
    r"(\d\d?)([/.-])(\d\d?)\2(\d{4})(?:[ ,T]+(\d\d?)(:[\d:.]+)\s*(?:([AP])M)?(.*))?", re.IGNORECASE
)
_MONTHS = 12


def date_parser(column: Iterable[str]) -> Parser:
    """Returns a parser that rewrites the column's dates with the year first."""
    dates = list(filter(None, map(_YEAR_LAST.fullmatch, column)))
    day_first = next((date[0] for date in dates if int(date[1]) > _MONTHS >= int(date[3])), None)
    month_first = next((date[0] for date in dates if int(date[3]) > _MONTHS >= int(date[1])), None)

    def parse(cell: str) -> str:
        if (match := _YEAR_LAST.fullmatch(cell)) is None:
            return cell
        first, _, second, year, hour, rest, half, zone = match.groups("")
        remedy = "write the year first, as in 2026-01-31"
        if day_first and month_first:
            raise BadValue(f"{day_first!r} has the day first and {month_first!r} the month; {remedy}")
        if not (day_first or month_first) and int(first) != int(second):
            raise BadValue(
                f"{cell!r} is ambiguous: no date here shows if the day or month is first; {remedy}"
            )
        day, month = (first, second) if day_first else (second, first)
        if half:
            hour = str(int(hour) % 12 + 12 * (half.upper() == "P"))
        return f"{year}-{month}-{day} {hour}{rest}{zone}".rstrip()

    return parse
