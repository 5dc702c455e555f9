"""Tells an `events` fleet's platform, by request and reply, which orders stand."""

from itertools import islice
from uuid import uuid4

from dunnage.engine.planners.orders import standing_orders
from dunnage.files.storage.formats import cloud_event
from dunnage.runtime.base.tasks import now
from dunnage.runtime.fleet.handles import Fleet
from dunnage_schemas.codec import encode
from dunnage_schemas.facts import Error
from dunnage_schemas.orders import Orders

_MOST_ORDERS = 256
_ENVELOPE_BYTES = 1024


def orders_reply(fleet: Fleet) -> bytes:
    answer = _standing(fleet)
    return cloud_event(fleet.name, uuid4().hex, answer.TYPE, answer, now())


def _standing(fleet: Fleet) -> Orders | Error:
    state = fleet.mirror.state
    if fleet.platform.actuator:
        return Error(reason="Dunnage's own actuator carries out this fleet's orders", retry=False)
    if obstacle := state.undecidable if fleet.mirror.live else "the scheduler is catching up":
        return Error(reason=obstacle, retry=True)
    first = list(islice(standing_orders(state, with_pools=not fleet.platform.pools), _MOST_ORDERS + 1))
    listed = first[:_MOST_ORDERS]
    while len(encode(listed)) > fleet.nats.max_payload - _ENVELOPE_BYTES:
        listed = listed[: len(listed) // 2]
    return Orders(revision=state.revision, orders=tuple(listed), more=len(listed) < len(first))
