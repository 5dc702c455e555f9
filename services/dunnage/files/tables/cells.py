"""Parses CSV cells. Each function takes a cell that is not empty, and returns a value for a tree."""

import re
from collections.abc import Callable, Iterable
from decimal import Decimal

from dunnage.files.errors import BadValue, normalize
from dunnage.files.scalars import NUMBER, read_boolean, read_integer, read_number, unexpected
from dunnage_schemas.quantities import Duration

Parser = Callable[[str], object]

_DIGITS = re.compile(r"([+-]?)(\d[\d.,'\u2019\s]*\d|[.,]?\d+)(\s*[A-Za-z].*)?")
_ONE_GROUP = re.compile(r"[1-9]\d{0,2}([.,])\d{3}")
_GROUPED = re.compile(r"([1-9]\d{0,2}([.,'\u2019\s])\d{3}(?:\2\d{3})*)(?:(?!\2)[.,](\d+))?")
_PLACEHOLDERS = frozenset(
    {"-", "--", "\u2013", "\u2014", "n/a", "#n/a", "na", "nan", "null", "none", "<none>", "\\n"}
)
_FLAGS = {"1": "true", "y": "true", "t": "true", "0": "false", "n": "false", "f": "false"}
_NODE_STATES: dict[str, dict[str, bool]] = {
    **{word: {} for word in ("up", "ready", "active", "online", "connected", "enabled", "running", "ok")},
    **{word: {"ready": False} for word in ("down", "notready", "offline", "disconnected", "notresponding")},
    **{word: {"cordoned": True} for word in ("maintenance", "disabled", "cordoned", "schedulingdisabled")},
}
_IS_STOPPED = {
    **dict.fromkeys(("poweredon", "on", "running"), False),
    **dict.fromkeys(("poweredoff", "off", "stopped", "shutdown", "shutoff", "suspended"), True),
}


def thousands_marks(column: Iterable[str], has_decimal_commas: bool) -> str:
    """Returns the marks that separate thousands in a column that is expected to hold whole numbers."""
    marks, distinct = "", set(column)
    for mark in ".," if has_decimal_commas else ",":
        marked = [cell for cell in distinct if mark in cell]
        is_grouping = all((match := _GROUPED.fullmatch(cell)) and match[2] == mark for cell in marked)
        # A number that ends in 000 is whole either way.
        if is_grouping and not (has_decimal_commas and all(cell.endswith("000") for cell in marked)):
            marks += mark
    return marks


def normalize_number(cell: str, has_decimal_commas: Callable[[], bool], thousands: str = "") -> str:
    """Rewrites a number or a quantity with a decimal point and no thousands separators.

    `thousands` has the marks that are known to separate thousands.
    """
    cell = cell.replace("\N{MINUS SIGN}", "-")
    match = _DIGITS.fullmatch(cell)
    if match is None or match[2].isdigit():
        return cell
    sign, digits, unit = match.groups("")
    if (group := _ONE_GROUP.fullmatch(digits)) and group[1] not in thousands:
        if group[1] == "," or has_decimal_commas():
            whole, fraction = digits.split(group[1])
            number = f"{whole}.{fraction}"
            decimal = f"{number}0" if fraction[-1] != "0" else f"{Decimal(number).normalize():f}"
            raise BadValue(
                f"{cell!r} is ambiguous: {group[1]!r} may mark thousands or decimals; "
                f"write {sign}{whole}{fraction}{unit} or {sign}{decimal}{unit}"
            )
    elif grouped := _GROUPED.fullmatch(digits):
        digits = grouped[1].replace(grouped[2], "") + (f".{grouped[3]}" if grouped[3] else "")
    elif re.fullmatch(r"\d*,\d+", digits):
        digits = digits.replace(",", ".")
    return sign + digits + unit


def in_unit(unit: str) -> Parser:
    """Returns a parser for a column whose title gives the unit. A cell may repeat it, as in `512 GB`."""
    repeated = re.compile(rf"\s*{unit[0]}(?:i|i?b)\Z" if unit.endswith("i") else r"\s*m\Z", re.IGNORECASE)

    def parse(cell: str) -> str:
        if not NUMBER.fullmatch(number := repeated.sub("", cell)):
            raise unexpected("a number without a unit, which this column already has", cell)
        return number + unit

    return parse


def device_count(cell: str) -> int | None:
    return read_integer(cell) or None


def seconds(cell: str) -> float:
    if NUMBER.fullmatch(cell):
        if cell.startswith("-"):
            raise BadValue(f"{cell} is negative; times count from the start of the trace")
        return read_number(cell)
    try:
        return Duration.parse(cell).total_seconds()
    except ValueError:
        raise unexpected("seconds from the start of the trace, or a duration such as 10m", cell) from None


def length(cell: str) -> str:
    """Checks a length of time, which is written in seconds or like `10m`."""
    try:
        Duration.parse(cell)
    except ValueError as error:
        raise BadValue(str(error)) from None
    return cell


def flag(cell: str) -> str:
    return _FLAGS.get(cell.lower(), cell)


def is_true(cell: str) -> bool:
    return read_boolean(flag(cell))


def node_state(cell: str) -> dict[str, bool]:
    """Returns the fields of a node that words such as `down` or `Ready,SchedulingDisabled` stand for."""
    words = [normalize(word) for word in items(cell)]
    if not _NODE_STATES.keys() >= set(words):
        raise unexpected("a state such as up, down or maintenance (--column TITLE= ignores a column)", cell)
    return {field: value for word in words for field, value in _NODE_STATES[word].items()}


def is_stopped(cell: str) -> bool:
    if (word := normalize(cell)) not in _IS_STOPPED:
        raise unexpected("poweredOn or poweredOff (--column TITLE= ignores a column)", cell)
    return _IS_STOPPED[word]


def reference(cell: str) -> str:
    """Parses another object's name. A mark such as `N/A` is refused, since it would pass for a name."""
    if cell.lower() in _PLACEHOLDERS:
        raise BadValue(f"{cell!r} may be a name or stand for nothing; leave the cell empty for nothing")
    return cell


def items(cell: str) -> list[str]:
    """Returns the distinct items of `a|b`. A comma or a semicolon also separates them."""
    return list(dict.fromkeys(filter(None, (item.strip() for item in re.split(r"[|,;\n]", cell)))))


def allowed_values(cell: str) -> str | list[str]:
    values = items(reference(cell))
    return values[0] if len(values) == 1 else values


def taints(cell: str) -> list[dict[str, str]]:
    """Parses items written as for kubectl: `key`, `key=value`, `key:Effect` or `key=value:Effect`."""
    found = []
    for item in items(reference(cell)):
        pair, _, effect = item.partition(":")
        key, equals, value = pair.partition("=")
        taint = {"key": key.strip()}
        if equals:
            taint["value"] = value.strip()
        if effect:
            taint["effect"] = effect.strip()
        found.append(taint)
    return found


def tolerations(cell: str) -> list[dict[str, str]]:
    """Parses items like `taints`. Without a value any value is tolerated, and `*` stands for any key."""
    found = taints(cell)
    for toleration in found:
        if "value" not in toleration:
            toleration["operator"] = "Exists"
        if toleration["key"] == "*":
            del toleration["key"]
    return found
