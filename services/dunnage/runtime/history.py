"""A fleet's past, as far as it is kept: the state where the log starts, and every fact since."""

from collections.abc import AsyncGenerator
from contextlib import aclosing

from dunnage.files.image import Image, effect_of
from dunnage.runtime.checkpoints import Checkpoints
from dunnage.runtime.log import Log, Tip, step
from dunnage.runtime.tasks import Interrupted
from dunnage_schemas.facts import RecordsKept


class History:
    def __init__(self, source: Log, checkpoints: Checkpoints) -> None:
        self._log, self._checkpoints = source, checkpoints

    async def base(self) -> Image:
        """The earliest state that can be had: the empty one, or else the oldest checkpoint."""
        first = (await self._log.info()).state.first_seq
        if first <= 1:
            return Image()
        for checkpoint in await self._checkpoints.listed():
            return await self._checkpoints.load(checkpoint)
        raise Interrupted(f"the log starts at revision {first}, and no checkpoint holds what came before")

    async def facts(
        self, after: int, through: int | None, inbox: int = 0
    ) -> AsyncGenerator[tuple[Tip, bytes], None]:
        """The CloudEvent of each revision, for ever without `through`. Use it with `aclosing`.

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
                        blank = RecordsKept(
                            revision=tip.revision, inbox=effect_of(last).inbox if last else inbox
                        )
                        event = self._log.entry(blank, message.metadata.timestamp).payload
                    yield tip, (last := event)
                    if tip.revision == through:
                        return

    async def advance(self, image: Image, through: int) -> Tip:
        """Fold facts into an image that is before `through`."""
        tip = Tip()
        async with aclosing(self.facts(image.revision, through, image.inbox)) as facts:
            async for tip, event in facts:  # noqa: B007 - the last tip is returned
                image.fold(event)
        return tip
