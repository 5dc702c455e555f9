"""The operators with which an extra spec compares a host's value, such as `>= 4` or `<or> a <or> b`."""

import operator
from collections.abc import Callable

_ORDERS = {"==": operator.eq, "!=": operator.ne, ">=": operator.ge, "<=": operator.le}
_OF_NUMBERS: dict[str, Callable[[float, float], bool]] = {"=": operator.ge, **_ORDERS}
_OF_TEXT: dict[str, Callable[[str, str], bool]] = {
    **{f"s{sign}": test for sign, test in _ORDERS.items()},
    "s<": operator.lt,
    "s>": operator.gt,
    "<in>": operator.contains,
}
_OPERATORS = {*_OF_NUMBERS, *_OF_TEXT, "<all-in>", "<or>"}


def matches(value: str, spec: str) -> bool:
    sign, *words = spec.split() or [""]
    if sign in _OF_TEXT and words:
        return _OF_TEXT[sign](value, words[0])
    if sign in _OF_NUMBERS and words:
        try:
            return _OF_NUMBERS[sign](float(value), float(words[0]))
        except ValueError:
            return False
    if sign == "<all-in>" and words:
        return all(word in value for word in words)
    return value in values_of(spec)


def values_of(spec: str) -> list[str]:
    """What an extra spec allows by equality or `<or>`. With another operator, nothing."""
    sign, *words = spec.split() or [""]
    if sign not in _OPERATORS:
        return [spec]
    return words[::2] if sign in ("<or>", "s==") else []
