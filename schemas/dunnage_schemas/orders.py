"""What an `events` fleet's platform still has to carry out, as `dunnage.rpc.<fleet>.orders` answers."""

from msgspec import field

from dunnage_schemas.base import Devices, Schema
from dunnage_schemas.model import Workload
from dunnage_schemas.records import Method


class _Order(Schema, frozen=True, kw_only=True, tag_field="order"):
    pass


class Start(_Order, frozen=True, kw_only=True, tag="start"):
    """Start the workload on its `node` and `devices`."""

    workload: Workload
    # The fact that placed it.
    revision: int


class Resize(_Order, frozen=True, kw_only=True, tag="resize"):
    """Give the workload what it has in `reserved`."""

    workload: Workload


class Evict(_Order, frozen=True, kw_only=True, tag="evict"):
    """End the workload. One that has not `started` was placed, but never seen on its node."""

    workload: Workload
    reason: str
    started: bool
    # The fact that ordered it.
    revision: int


class Migrate(_Order, frozen=True, kw_only=True, tag="migrate"):
    """Move the workload. Until the move has `started`, it may be cancelled and must not be begun."""

    id: str
    workload: Workload
    source: str = field(name="from")
    to: str
    devices: Devices
    method: Method
    started: bool


class Scale(_Order, frozen=True, kw_only=True, tag="scale"):
    """Remove exactly the nodes in `remove`, and bring the pool's size to `target`."""

    pool: str
    target: int
    remove: tuple[str, ...]
    # The fact that asked for this size.
    revision: int


Order = Start | Resize | Evict | Migrate | Scale


class Orders(Schema, frozen=True, kw_only=True):
    """The orders that stand at a revision, most pressing first. With `more`, they are only the first ones."""

    TYPE = "orders"

    revision: int
    orders: tuple[Order, ...] = ()
    more: bool = False
