"""Amounts in the sentences of an answer."""

from collections.abc import Mapping

from dunnage_schemas.quantities import WHOLE, counts_bytes

_UNITS = ("", "Ki", "Mi", "Gi", "Ti", "Pi", "Ei")


def rounded(resource: str, amount: int) -> str:
    """An amount for people. A sum of many is seldom a whole number of any large unit."""
    if not counts_bytes(resource):
        return f"{amount / WHOLE:,.3f}".rstrip("0").rstrip(".")
    power = min(max(amount.bit_length() - 1, 0) // 10, len(_UNITS) - 1)
    return f"{amount / 1024**power:.1f}".removesuffix(".0") + _UNITS[power]


def amounts_text(amounts: Mapping[str, int]) -> str:
    return ", ".join(f"{rounded(name, amount)} {name}" for name, amount in sorted(amounts.items()))
