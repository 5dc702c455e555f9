"""Judges events and proposals one by one, and gathers what is to be logged and answered."""

from collections.abc import Callable, Iterable
from datetime import datetime
from functools import partial
from typing import cast

from msgspec import Raw
from nats.aio.msg import Msg

from dunnage.engine.rules import Facts, Invalid, Refused, judge
from dunnage.engine.rules.placements import foreseen
from dunnage.engine.state import State
from dunnage.runtime import causes
from dunnage.runtime.fleet import Fleet
from dunnage.runtime.log import Entry
from dunnage.runtime.telemetry import log
from dunnage_schemas.codec import decode
from dunnage_schemas.facts import Fact, RecordsKept, RequestRefused
from dunnage_schemas.proposals import Proposal
from dunnage_schemas.records import Explanation


class Batch:
    def __init__(self, fleet: Fleet, state: State, now: datetime) -> None:
        self.entries: list[Entry] = []
        self.dead: list[tuple[Msg, str]] = []
        self.refused: list[tuple[Msg, str]] = []
        # Why events were rejected or their requests refused, by inbox sequence.
        self.refused_events: dict[int, str] = {}
        self._fleet, self._state, self._now = fleet, state, now

    def event(self, message: Msg) -> None:
        state, sequence = self._state, message.metadata.sequence.stream

        def observe() -> list[Fact]:
            data, receipt, at = self._fleet.inbox.parse(message)
            at, asking = at or message.metadata.timestamp, self._fleet.inbox.is_asking(message)
            facts = judge.observe(
                state, data, self._now, sequence=sequence, receipt=receipt, at=at, asking=asking
            )
            if facts and isinstance(facts[-1], RequestRefused):
                self.refused.append((message, facts[-1].reason))
                self.refused_events[sequence] = facts[-1].reason
            return facts

        if reason := self._whole_or_nothing(observe, message):
            self.dead.append((message, reason))
            self.refused_events[sequence] = reason
            # Logging its position keeps the next ledger from rejecting it again.
            state.inbox = sequence
            self.rule(iter([RecordsKept()]))
        elif decision := self._fleet.inbox.decision(message):
            self._foreseen(decision)

    def _foreseen(self, decision: Explanation) -> None:
        """If it is refused, the workload waits for a scheduler like any other."""
        if self._fleet.settings.modes.scheduler == "act" and (proposal := foreseen(self._state, decision)):
            self._whole_or_nothing(partial(judge.accept, self._state, proposal, self._now))

    def proposals(self, proposals: Iterable[Raw]) -> dict[int, str]:
        """Why those that were refused were, by their place."""
        reasons = (self._whole_or_nothing(partial(self._accept, proposal)) for proposal in proposals)
        return {place: reason for place, reason in enumerate(reasons) if reason}

    def _accept(self, proposal: Raw) -> list[Fact]:
        return judge.accept(self._state, decode(proposal, cast(type[Proposal], Proposal)), self._now)

    def rule(self, facts: Facts) -> None:
        if reason := self._whole_or_nothing(lambda: judge.settle(self._state, facts)):
            log.error("the ledger could not keep up its own records", cause=reason)

    def _whole_or_nothing(self, work: Callable[[], list[Fact]], cause: Msg | None = None) -> str | None:
        try:
            with self._state.speculation() as speculation:
                entries = [self._fleet.log.entry(fact, self._now) for fact in work()]
                for entry in entries:
                    if len(entry.payload) > self._fleet.log.max_entry:
                        raise Invalid(f"its fact is too large for the server: {len(entry.payload)} bytes")
                speculation.commit()
        except (Invalid, Refused) as refusal:
            return str(refusal)
        except Exception as error:  # noqa: BLE001 - one input must not stop the fleet, and it is kept as dead
            log.exception("a rule failed", **(causes.of_message(cause) if cause else {}))
            return f"the ledger failed on it: {error!r}"
        self.entries += entries
        return None
