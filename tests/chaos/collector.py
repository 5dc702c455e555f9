"""Collects a fleet's whole log through a durable consumer, which trimming has to wait for."""

import asyncio
import json
from contextlib import suppress

import nats.errors
from nats.js import api

from tests.chaos.checker import digest

NATS_TROUBLE = (nats.errors.Error, TimeoutError)
_DURABLE = "chaos"


async def insist(call):
    """Repeat a call to NATS until it succeeds."""
    while True:
        with suppress(*NATS_TROUBLE):
            return await call()
        await asyncio.sleep(0.05)


class Collector:
    def __init__(self, jetstream, fleet):
        # Every different event that was delivered, with the true time at which it was stored.
        self.log = []
        # What a plain subscriber has heard, as each event's revision and digest.
        self.heard = []
        # Up to here there is no gap, and `listeners` have been given each event once and in order.
        self.revision = 0
        self.listeners = []
        self._jetstream, self._fleet, self._stream = jetstream, fleet, f"dunnage-log-{fleet}"
        self._events = {}

    async def listen(self, connection):
        async def hear(message):
            event = json.loads(message.data)
            self.heard.append([int(event["id"]), digest(event)])

        await connection.subscribe(f"dunnage.log.{self._fleet}.>", cb=hear)

    async def subscribe(self):
        """It has no filter, so that it is also given the facts that `recover` stores."""
        config = api.ConsumerConfig(durable_name=_DURABLE, ack_wait=1, max_ack_pending=10_000)
        await insist(lambda: self._jetstream.add_consumer(self._stream, config))
        self._subscription = await self._jetstream.pull_subscribe_bind(_DURABLE, self._stream)
        return True

    async def resume(self, first):
        """Go on where a recovered log starts. The consumer is gone if its stream was deleted."""
        self.revision = max(self.revision, first - 1)
        await self.subscribe()

    async def bounds(self):
        """The first and last revision that the stream holds."""
        state = (await insist(lambda: self._jetstream.stream_info(self._stream))).state
        return state.first_seq, state.last_seq

    async def _fetch(self):
        with suppress(*NATS_TROUBLE):
            return await self._subscription.fetch(256, timeout=0.5)
        await asyncio.sleep(0.05)
        return []

    async def run(self):
        while True:
            # `recover` uses up sequences with empty messages, which it purges at once.
            for message in [one for one in await self._fetch() if one.data]:
                event, sequence = json.loads(message.data), message.metadata.sequence.stream
                event["stored"] = message.metadata.timestamp.isoformat()
                if self._events.get(sequence) != event:
                    self.log.append(event)
                    self._events[sequence] = event
                with suppress(*NATS_TROUBLE):
                    await message.ack()
            while event := self._events.get(self.revision + 1):
                self.revision += 1
                for listener in self.listeners:
                    listener(event["type"], event["data"])
