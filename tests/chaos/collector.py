"""Collects a fleet's whole log through a durable consumer, which trimming has to wait for."""

import asyncio
import json
from contextlib import suppress

import nats.errors
from nats.js import api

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
        # Every different event that was delivered.
        self.log = []
        # Up to here there is no gap, and `listeners` have been given each event once and in order.
        self.revision = 0
        self.listeners = []
        self._jetstream, self._fleet, self._stream = jetstream, fleet, f"dunnage-log-{fleet}"
        self._events = {}

    async def subscribe(self):
        config = api.ConsumerConfig(ack_wait=1, max_ack_pending=10_000)
        self._subscription = await insist(
            lambda: self._jetstream.pull_subscribe(
                f"dunnage.log.{self._fleet}.>", _DURABLE, self._stream, config
            )
        )
        return True

    async def bounds(self):
        """The first and last revision that the stream holds."""
        state = (await insist(lambda: self._jetstream.stream_info(self._stream))).state
        return state.first_seq, state.last_seq

    async def run(self):
        while True:
            for message in await insist(lambda: self._subscription.fetch(256, timeout=0.5)):
                event, sequence = json.loads(message.data), message.metadata.sequence.stream
                if self._events.get(sequence) != event:
                    self.log.append(event)
                    self._events[sequence] = event
                with suppress(*NATS_TROUBLE):
                    await message.ack()
            while event := self._events.get(self.revision + 1):
                self.revision += 1
                for listener in self.listeners:
                    listener(event["type"], event["data"])
