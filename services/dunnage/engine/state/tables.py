"""A fleet's records by table and key, with changes that can be tried and undone.

A generation is the engine's one notion of change. Whatever is derived from some tables holds for as long as
their generation is the same, and whatever does not say which tables it reads depends on them all.
"""

from collections.abc import Iterator, MutableMapping
from contextlib import contextmanager
from dataclasses import dataclass, field
from itertools import count
from typing import Any, TypeVar

from msgspec.structs import astuple

from dunnage_schemas.facts import TABLES, Changes, Fact

T = TypeVar("T")

# Nothing that is planned depends on these tables. Any other table counts, also one that is added later.
BOOKKEEPING = frozenset({"explanations", "notes", "receipts", "tombstones"})
_ANY = "any"
# No number is used twice, so a change that was undone is never mistaken for a later one.
_generations = count(1)


@dataclass(slots=True)
class Speculation:
    # What it takes to abandon it: the records that were replaced, and the revision, inbox and generations.
    undo: list[tuple[str, str, Any]]
    position: tuple[int, int, dict[str, int]]
    committed: bool = False
    # The memories that were used in it.
    remembered: set[type] = field(default_factory=set)

    def commit(self) -> None:
        """Keep the changes when the block ends. An enclosing speculation can still abandon them."""
        self.committed = True


class Tables:
    """Every change goes through `put`. No decision may rest on the order of a table's keys."""

    def __init__(self, tables: dict[str, MutableMapping[str, Any]]) -> None:
        self.tables = tables
        self.revision = 0
        # The inbox sequence up to which events have been judged.
        self.inbox = 0
        self._generations: dict[str, int] = {}
        self._open: Speculation | None = None
        self._memories: dict[type, Any] = {}

    def generation(self, *tables: str) -> int:
        """A number that differs after any change to these tables or, with none named, to any table."""
        return max(self._generations.get(table, 0) for table in tables or (_ANY,))

    def apply(self, fact: Fact) -> None:
        """Advance by one revision. The ledger, mirrors and replay all fold the log with this."""
        self.revision += 1
        self.inbox = fact.inbox
        self.change(fact.changes)
        if fact.explanation:
            self.keep("explanations", fact.explanation.workload, fact.explanation)

    def change(self, changes: Changes) -> None:
        for table, records in zip(TABLES, astuple(changes), strict=True):
            if records:
                for key, record in records.items():
                    self.keep(table, key, record)

    def keep(self, table: str, key: str, record: Any) -> None:
        """Like `put`, for a record that will stay, so that a subclass may spend time on making it small."""
        self.put(table, key, record)

    def put(self, table: str, key: str, record: Any) -> None:
        """Store a record, or with None delete it."""
        old = self._replace(table, key, record)
        if self._open is not None:
            self._open.undo.append((table, key, old))
        if table not in BOOKKEEPING:
            self._generations[table] = self._generations[_ANY] = next(_generations)

    @contextmanager
    def speculation(self) -> Iterator[Speculation]:
        """Try changes, which vanish at the end of the block unless committed. Blocks can be nested."""
        outer, ended = self._open, False
        speculation = self._open = Speculation([], self._position())
        try:
            yield speculation
            ended = True
        finally:
            self._open = outer
            if not (ended and speculation.committed):
                for table, key, old in reversed(speculation.undo):
                    self._replace(table, key, old)
                self.revision, self.inbox, self._generations = speculation.position
                for kind in speculation.remembered:
                    self._memories.pop(kind, None)
            elif outer is not None:
                outer.undo.extend(speculation.undo)
                outer.remembered |= speculation.remembered

    def memory(self, kind: type[T]) -> T:
        """What a rule remembers in order to save time. It is lost with a speculation in which it was used."""
        if self._open is not None:
            self._open.remembered.add(kind)
        memory: T = self._memories.get(kind) or self._memories.setdefault(kind, kind())
        return memory

    def keep_so_far(self, speculation: Speculation) -> None:
        """Keep what the outermost speculation has changed until now, whatever becomes of the rest of it."""
        speculation.undo.clear()
        speculation.position = self._position()

    def _position(self) -> tuple[int, int, dict[str, int]]:
        return self.revision, self.inbox, self._generations.copy()

    def _replace(self, table: str, key: str, record: Any) -> Any:
        """Write a record, and return the one that was there."""
        raise NotImplementedError
