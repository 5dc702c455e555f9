"""Wrong clocks. A test cannot set the machine's, so each worker process shifts what it reads from one."""

import multiprocessing
import time
from dataclasses import replace
from datetime import timedelta

from nats.aio.msg import Msg
from nats.js.api import RawStreamMsg

from dunnage.runtime.base import clock

_MOST_SKEWS = 4096
# Every process knows of a skew before it begins, so all of them read the same time on one message.
_NOTICE_SECONDS = 0.1


class SkewedClock:
    """One clock, which the run sets wrong and forked processes read."""

    def __init__(self):
        self._count = multiprocessing.RawValue("i")
        # For each skew, when it begins and ends by the true time, and how far ahead the clock is meanwhile.
        self._skews = multiprocessing.RawArray("d", 3 * _MOST_SKEWS)

    def skew(self, ahead, seconds):
        begin, at = time.time() + _NOTICE_SECONDS, 3 * self._count.value
        self._skews[at : at + 3] = begin, begin + seconds, ahead
        self._count.value += 1

    def ahead_at(self, moment):
        skews = self._skews[: 3 * self._count.value]
        return sum(skews[at + 2] for at in range(0, len(skews), 3) if skews[at] <= moment < skews[at + 1])


def read_through(host, nats):
    """Have this process take `host` for its machine's clock, and `nats` for the one that stamps messages."""
    parse_reply, parse_stored = Msg.Metadata._from_reply, RawStreamMsg.from_response

    def stamped(stamp):
        return stamp + timedelta(seconds=nats.ahead_at(stamp.timestamp()))

    def delivered(reply):
        metadata = parse_reply(reply)
        return replace(metadata, timestamp=stamped(metadata.timestamp))

    def stored(response):
        message = parse_stored(response)
        return replace(message, time=stamped(message.time))

    clock.host_time = lambda: (moment := time.time()) + host.ahead_at(moment)
    Msg.Metadata._from_reply, RawStreamMsg.from_response = staticmethod(delivered), staticmethod(stored)
