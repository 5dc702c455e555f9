"""Judges events and proposals one by one, and gathers what is to be logged and answered.

Work of any size is logged in pieces, so that the lease is renewed and others are served in between.
"""

from collections.abc import Awaitable, Callable, Iterable, Iterator
from contextlib import ExitStack
from datetime import datetime
from functools import partial
from time import monotonic
from typing import Any, NamedTuple, cast

from msgspec import Raw
from nats.aio.msg import Msg

from dunnage.engine.rules import Facts, Invalid, Refused, judge, misspelt_fields
from dunnage.engine.rules.judge import Piece
from dunnage.engine.rules.placements import early_placement
from dunnage.engine.state import State
from dunnage.files.misspellings import Misspellings
from dunnage.runtime.base import log_context
from dunnage.runtime.base.telemetry import log
from dunnage.runtime.base.tracing import span
from dunnage.runtime.fleet.handles import Fleet
from dunnage.runtime.store.log import Entry
from dunnage.workers.ledger.traces import Traces
from dunnage_schemas.codec import decode
from dunnage_schemas.facts import Fact, RecordsKept, RequestRefused
from dunnage_schemas.inbound import TYPE_OF
from dunnage_schemas.proposals import Proposal, Resize
from dunnage_schemas.records import Explanation

# A piece ends after this many facts or this long, but a rule with only a few facts is never split.
_PIECE_FACTS, _PIECE_SECONDS, _FEW_FACTS = 1000, 0.25, 16


class Memory(NamedTuple):
    """What lasts from one batch to the next."""

    traces: Traces
    misspellings: Misspellings


class Batch:
    def __init__(
        self,
        fleet: Fleet,
        state: State,
        memory: Memory,
        now: datetime,
        commit: Callable[["Batch"], Awaitable[None]],
        *,
        behind: bool = False,
    ) -> None:
        """`commit` logs what has been gathered, and is called whenever that is a whole piece.

        The ledger is `behind` if events have been waiting in the inbox for a while.
        """
        self._fleet, self._state, self._now, self._commit = fleet, state, now, commit
        self._memory, self._behind = memory, behind
        # The trace of the event that is being judged.
        self._traceparent: str | None = None
        self._begin_piece()

    def _begin_piece(self) -> None:
        self.entries: list[Entry] = []
        self.dead: list[tuple[Msg, str]] = []
        self.refused: list[tuple[Msg, str]] = []
        # Why events were rejected or their requests refused, by inbox sequence.
        self.refused_events: dict[int, str] = {}
        self._ends_at = monotonic() + _PIECE_SECONDS

    async def events(self, message: Msg, events: list[Msg], stored_at: datetime) -> None:
        """Judge the events that one message of the inbox holds. Only the last fact records it as judged."""
        sequence = message.metadata.sequence.stream
        if len(events) == 1:
            await self._event(events[0], stored_at, sequence)
            return
        for event in events:
            await self._event(event, stored_at, None)
        self._record_position(sequence)

    async def _event(self, message: Msg, stored_at: datetime, sequence: int | None) -> None:
        with ExitStack() as tracing:
            reason = await self._in_pieces(self._observe(message, stored_at, sequence, tracing), message)
            if not reason and (decision := self._fleet.inbox.decision(message)):
                self._place_early(decision)
        self._traceparent = None
        if reason:
            self.dead.append((message, reason))
            self.refused_events[message.metadata.sequence.stream] = reason
            # Logging its position keeps the next ledger from rejecting it again.
            if sequence:
                self._record_position(sequence)

    def _observe(
        self, message: Msg, stored_at: datetime, sequence: int | None, tracing: ExitStack
    ) -> Iterator[Piece]:
        state, inbox = self._state, self._fleet.inbox
        data, receipt, at, traceparent, written = inbox.parse(message)
        event_type = TYPE_OF[type(data)]
        if traceparent:
            self._traceparent = tracing.enter_context(span(event_type, traceparent, fleet=self._fleet.name))
        self._memory.traces.observe(data, self._traceparent)
        noted, meant = list[Fact](), self._memory.misspellings.of(type(data), written)
        if meant or misspelt_fields.WORKER in state.notes_by_worker:
            noted = judge.settle(
                state, misspelt_fields.review(state, event_type, getattr(data, "name", ""), meant)
            )
        envelope: dict[str, Any] = {
            "receipt": receipt,
            "at": at or stored_at,
            "asking": inbox.is_asking(message),
        }
        for piece in judge.observe_in_pieces(
            state, data, self._now, self._splits, sequence=sequence, **envelope
        ):
            if piece.facts and isinstance(refusal := piece.facts[-1], RequestRefused):
                self.refused.append((message, refusal.reason))
                self.refused_events[message.metadata.sequence.stream] = refusal.reason
            yield Piece(noted + piece.facts, piece.last)
            noted = []

    def _record_position(self, sequence: int) -> None:
        self._state.inbox = sequence
        self._whole_or_nothing(partial(judge.settle, self._state, [RecordsKept()]))

    def _place_early(self, decision: Explanation) -> None:
        """Place a workload as its request had decided. If that is refused, it waits for a scheduler."""
        acting = self._fleet.settings.modes.scheduler == "act"
        if acting and (proposal := early_placement(self._state, decision)):
            self._whole_or_nothing(partial(judge.accept, self._state, proposal, self._now))

    async def proposals(self, proposals: Iterable[Raw]) -> dict[int, str]:
        """Judge proposals, and return the reason for each refusal by its place among them."""
        reasons = {}
        for place, proposal in enumerate(proposals):
            if self._is_full():
                await self._end_piece()
            if reason := self._whole_or_nothing(partial(self._accept, proposal)):
                reasons[place] = reason
        return reasons

    def _accept(self, proposal: Raw) -> list[Fact]:
        decoded = decode(proposal, cast(type[Proposal], Proposal))
        if self._behind and isinstance(decoded, Resize) and (decoded.abandon or decoded.machines):
            raise Refused("events wait in the inbox, and may tell that the machines have joined")
        return judge.accept(self._state, decoded, self._now)

    async def rule(self, facts: Facts) -> None:
        if reason := await self._in_pieces(judge.settle_in_pieces(self._state, facts, self._splits)):
            log.error("the ledger could not keep up its own records", cause=reason)

    def _is_full(self, more: int = 0) -> bool:
        return len(self.entries) + more >= _PIECE_FACTS or monotonic() > self._ends_at

    def _splits(self, facts: int) -> bool:
        return facts >= _FEW_FACTS and self._is_full(facts)

    async def _end_piece(self) -> None:
        await self._commit(self)
        self._begin_piece()

    async def _in_pieces(self, pieces: Iterator[Piece], cause: Msg | None = None) -> str | None:
        """Log work piece by piece, and return why it was given up, if it was. Earlier pieces then stand."""
        last = False

        def advance() -> list[Fact]:
            nonlocal last
            facts, last = next(pieces)
            return facts

        if self._is_full():
            await self._end_piece()
        while not ((reason := self._whole_or_nothing(advance, cause)) or last):
            await self._end_piece()
        return reason

    def _whole_or_nothing(self, work: Callable[[], list[Fact]], cause: Msg | None = None) -> str | None:
        try:
            with self._state.speculation() as speculation:
                entries = [self._entry(fact) for fact in work()]
                for entry in entries:
                    if len(entry.payload) > self._fleet.log.max_entry:
                        raise Invalid(f"its fact is too large for the server: {len(entry.payload)} bytes")
                speculation.commit()
        except (Invalid, Refused) as refusal:
            return str(refusal)
        except Exception as error:  # noqa: BLE001 - one input must not stop the fleet, and it is kept as dead
            log.exception("a rule failed", **(log_context.of_message(cause) if cause else {}))
            return f"the ledger failed on it: {error!r}"
        self.entries += entries
        return None

    def _entry(self, fact: Fact) -> Entry:
        return self._fleet.log.entry(fact, self._now, self._traceparent or self._memory.traces.of(fact))
