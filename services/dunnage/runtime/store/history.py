"""A fleet's past, as far as it is kept: the state where the log starts, and every fact since."""

from collections.abc import AsyncGenerator, Awaitable, Callable
from contextlib import aclosing
from typing import TypeVar

from dunnage.files.storage.folds import EncodedState, Fold
from dunnage.files.storage.formats import effect_of
from dunnage.runtime.base.tasks import OUTAGES, Interrupted
from dunnage.runtime.broker.tail import Tip
from dunnage.runtime.store.checkpoints import Checkpoints
from dunnage.runtime.store.log import Log, step
from dunnage_schemas.facts import RecordsKept

T = TypeVar("T")
_ATTEMPTS = 10


class History:
    def __init__(self, source: Log, checkpoints: Checkpoints) -> None:
        self._log, self._checkpoints = source, checkpoints

    async def retry_if_trimmed(
        self, read: Callable[[], Awaitable[T]], is_suspect: Callable[[T], bool] = lambda _: False
    ) -> T:
        """Call `read` again if it fails or gives a suspect result while the log is being trimmed."""
        for _ in range(_ATTEMPTS - 1):
            first = (await self._log.info()).state.first_seq
            try:
                found = await read()
            except OUTAGES:
                if (await self._log.info()).state.first_seq == first:
                    raise
            else:
                if not is_suspect(found) or (await self._log.info()).state.first_seq == first:
                    return found
        return await read()

    async def base(self) -> EncodedState:
        """Return the earliest state that is kept: the empty one, or else the oldest checkpoint."""
        first, listed = (await self._log.info()).state.first_seq, await self._checkpoints.listed()
        # A log that was restored from revision 1 has only a blank there.
        if listed and (first > 1 or listed[0].revision == 1):
            return await self._checkpoints.load(listed[0])
        if first <= 1:
            return EncodedState()
        raise Interrupted(f"the log starts at revision {first}, and no checkpoint holds what came before")

    async def facts(
        self, after: int, through: int | None, inbox: int = 0
    ) -> AsyncGenerator[tuple[Tip, bytes], None]:
        """Yield each revision's CloudEvent as logged, for ever without `through`. Use it with `aclosing`.

        A message that no ledger wrote is given as a fact that changes nothing, for which `inbox` is the
        position at `after`.
        """
        tip, last = Tip(after), None
        if through is not None and after >= through:
            return
        async with self._log.reader(tip).opened() as reader:
            while True:
                for message in await reader.take():
                    tip, event = step(tip, message)
                    if event is None:
                        position = effect_of(last).inbox if last else inbox
                        blank = RecordsKept(revision=tip.revision, inbox=position)
                        event = self._log.entry(blank, message.metadata.timestamp).payload
                    yield tip, (last := event)
                    if tip.revision == through:
                        return

    async def advance(self, fold: Fold, through: int) -> Tip:
        """Fold the facts up to the revision `through` into a state that is before it."""
        tip = Tip()
        async with aclosing(self.facts(fold.revision, through, fold.inbox)) as facts:
            async for tip, event in facts:  # noqa: B007 - the last tip is returned
                fold.fold(event)
        return tip
