"""How much of a gap is used, on average, if workloads come at random until none of them fits."""

from bisect import bisect_left, insort
from collections import Counter
from collections.abc import Mapping
from functools import lru_cache
from math import gcd
from typing import Any

import numpy as np
from numpy.typing import NDArray

from dunnage_schemas.quantities import WHOLE

# Amounts of one resource, rising, each with how common it is.
Sizes = tuple[tuple[int, float], ...]

# Gaps are told apart up to this many of the smallest size, in a table of at most so many entries.
_DEPTH = 16
_ENTRIES = 4096


@lru_cache(maxsize=64)
def device_fill(sizes: Sizes) -> NDArray[np.int64]:
    """The expected fill of a device, by its free thousandths. It is rounded, so sums are exact."""
    return _fill(sizes, WHOLE + 1).round().astype(np.int64)


def filled(sizes: Sizes, gaps: NDArray[np.floating[Any]]) -> NDArray[np.floating[Any]]:
    """The expected fill of each gap. A gap beyond the table wastes as much as the table's widest."""
    grain, waste = _waste(sizes)
    grains = np.floor(gaps / grain)
    grains -= waste.take(grains.astype(np.intp), mode="clip")
    return grains * grain


@lru_cache(maxsize=64)
def _waste(sizes: Sizes) -> tuple[int, NDArray[np.float64]]:
    """The sizes' common divisor and, in that unit, what stays unused of each gap."""
    grain = gcd(*(size for size, _ in sizes))
    entries = min(_DEPTH * sizes[0][0] // grain, _ENTRIES)
    fill = _fill(tuple((min(size // grain, entries), weight) for size, weight in sizes), entries)
    return grain, np.arange(entries) - fill


def _fill(sizes: Sizes, entries: int) -> NDArray[np.float64]:
    amounts, weights = np.array([size for size, _ in sizes]), np.array([weight for _, weight in sizes])
    fill, smallest = np.zeros(entries), sizes[0][0]
    # A gap depends only on those that are narrower by the smallest size or more.
    for start in range(smallest, entries, smallest):
        left = np.arange(start, min(start + smallest, entries))[:, None] - amounts
        chance = weights * (left >= 0)
        used = amounts + fill.take(left, mode="clip")
        fill[start : start + smallest] = (chance * used).sum(1) / chance.sum(1)
    return fill


def plentiful(shares: Mapping[int, int]) -> list[int]:
    """The sizes that can be expected to fill a new gap on a device.

    The smallest are left out if they all fit in the gaps that shares of over half a device leave anyway.
    """
    gaps = Counter({WHOLE - size: number for size, number in shares.items() if 2 * size > WHOLE})
    widths, smallest = sorted(gaps), WHOLE // 2 + 1
    for size in sorted((size for size in shares if 2 * size <= WHOLE), reverse=True):
        waiting = shares[size]
        while waiting and (place := bisect_left(widths, size)) < len(widths):
            width = widths[place]
            taken = min(waiting, gaps[width])
            waiting -= taken
            gaps[width] -= taken
            if not gaps[width]:
                del widths[place]
            if not gaps[width - size]:
                insort(widths, width - size)
            gaps[width - size] += taken
        if waiting:
            smallest = size
    return sorted(size for size in shares if size >= smallest)
