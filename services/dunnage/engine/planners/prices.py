"""What a node costs, as far as the input says. No price is ever guessed."""

import re
from collections.abc import Mapping

from dunnage.engine.state import State
from dunnage_schemas.records import NodeRecord, PoolRecord

# The price of one node of each instance type.
Prices = Mapping[str, float]

PRICE_LABEL = "dunnage/price"
TYPE_LABELS = ("node.kubernetes.io/instance-type", "beta.kubernetes.io/instance-type", "instance-type")
_PRICE = re.compile(r"[0-9]{1,12}(?:\.[0-9]+)?|\.[0-9]+")


def is_price(text: str) -> bool:
    return _PRICE.fullmatch(text) is not None


def instance_type(labels: Mapping[str, str]) -> str | None:
    return next((labels[key] for key in TYPE_LABELS if key in labels), None)


def _price_by_labels(labels: Mapping[str, str], prices: Prices) -> float | None:
    written = labels.get(PRICE_LABEL, "")
    return float(written) if is_price(written) else prices.get(instance_type(labels) or "")


def pool_price(pool: PoolRecord, prices: Prices) -> float | None:
    """The price of a node that the pool has yet to add."""
    known = pool.cost, _price_by_labels(pool.template.labels, prices), prices.get(pool.shape or "")
    return next((price for price in known if price is not None), None)


def node_price(state: State, node: NodeRecord, prices: Prices) -> float | None:
    """A pool's `cost` comes first, then the node's own labels, and then the pool's template."""
    pool = state.pools.get(node.pool or "")
    if pool and pool.cost is not None:
        return pool.cost
    own = _price_by_labels(node.labels, prices)
    return pool_price(pool, prices) if own is None and pool else own
