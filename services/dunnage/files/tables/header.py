"""Matches a CSV header's titles to columns, and finds all that is wrong with it."""

import re
from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path

from dunnage.files.errors import BadFile, BadValue, Place, suggest
from dunnage.files.tables.columns import NODES, WORKLOADS, Column, Layout, normal_title
from dunnage.files.tables.exports import recognise

AMOUNT_FIELDS = frozenset({"capacity", "devices", "requests", "gpuMilli"})
_NAMES_A_NODE = re.compile(r".*(host|hypervisor|node)(name)?")


class Renames:
    """The titles that `--column TITLE=COLUMN` gives another meaning, in every file that has them."""

    def __init__(self, given: Iterable[str] = ()) -> None:
        self._targets: dict[str, str] = {}
        self._unused: dict[str, str] = {}
        for written in given:
            title, _, target = (part.strip() for part in written.rpartition("="))
            if not title:
                raise BadValue(f"--column {written}: write TITLE=COLUMN, or TITLE= to ignore a column")
            if target and not (NODES.knows(target) or WORKLOADS.knows(target)):
                hint = suggest(target, [*NODES.columns, *WORKLOADS.columns])
                hint = hint or "; the file's own title comes first, as in Processors=cpu"
                raise BadValue(f"--column {written}: there is no column {target!r}{hint}")
            self._targets[normal_title(title)], self._unused[normal_title(title)] = target, written

    def __contains__(self, title: str) -> bool:
        return normal_title(title) in self._targets

    def column(self, title: str, layout: Layout) -> Column | None:
        """Returns None unless the title is to be ignored, or to stand for a column of this layout."""
        target = self._targets.get(normal_title(title))
        if target is None or (target and not layout.knows(target)):
            return None
        self._unused.pop(normal_title(title), None)
        return layout.column(target)._replace(weak=False) if target else Column()

    def check_all_used(self) -> None:
        for written in self._unused.values():
            raise BadValue(f"--column {written}: no CSV file that can have that column has that title")


def known_titles(row: Sequence[str], renames: Renames) -> int:
    """How many of a row's cells could be titles."""
    exported = export.columns if (export := recognise(row)) else {}
    return sum(
        cell in exported or cell in renames or NODES.knows(cell) or WORKLOADS.knows(cell) for cell in row
    )


class Header:
    def __init__(self, path: Path, line: int, titles: list[str], layout: Layout, renames: Renames) -> None:
        """Raises one `BadFile` with every fault."""
        self._titles, self._layout, self._renames = titles, layout, renames
        self._export = recognise(titles)
        self._faults: dict[int, str] = {}
        found = dict(self._known())
        strong = {(column.field, column.key) for column in found.values() if not column.weak}
        found = {
            at: each for at, each in found.items() if not (each.weak and (each.field, each.key) in strong)
        }
        # The columns that fill a field, and the positions of those that deserve a warning.
        self.columns = {index: column for index, column in found.items() if column.field}
        self.ignored = [index for index in range(len(titles)) if index not in found]
        if cause := self._why_other_kind():
            raise BadFile(path, Place(line), cause)
        if self._export:
            self.ignored = [index for index in self.ignored if self._is_missed(titles[index])]
        else:
            self._find_near_misses()
        self._find_repeats()
        faults = [(f"column {titles[index]:.80}", cause) for index, cause in sorted(self._faults.items())]
        faults += [("", cause) for cause in self._missing()]
        if len(faults) == 1:
            raise BadFile(path, Place(line, faults[0][0]), faults[0][1])
        if faults:
            details = [": ".join(filter(None, fault)) for fault in faults]
            raise BadFile(path, Place(line), f"the header has {len(faults)} faults:", details=details)

    @property
    def is_export(self) -> bool:
        return self._export is not None

    def _known(self) -> Iterator[tuple[int, Column]]:
        layout, export = self._layout, self._export
        for index, title in enumerate(self._titles):
            try:
                if column := self._renames.column(title, layout):
                    yield index, column
                elif export and title in export.columns:
                    yield index, export.columns[title]._replace(weak=True)
                elif layout.knows(title) and (":" in title or not export):
                    yield index, layout.column(title)
            except BadValue as fault:
                self._faults[index] = fault.cause

    def _is_missed(self, title: str) -> bool:
        """Whether a user could expect this column of an export to be read."""
        return title.startswith("shared.") or self._layout.owns(title)

    def _why_other_kind(self) -> str | None:
        layout, other = self._layout, WORKLOADS if self._layout is NODES else NODES
        cause = f"this looks like a file of {other.noun}s, not {layout.noun}s"
        if self._export:
            return None if self._export.layout is layout else cause
        ours = [title for title in self._titles if layout.owns(title) and not other.owns(title)]
        theirs = [self._titles[index] for index in self.ignored if other.owns(self._titles[index])]
        theirs = [title for title in theirs if not layout.owns(title)]
        return f"{cause}: it has {', '.join(theirs):.200}" if len(theirs) > len(ours) else None

    def _find_near_misses(self) -> None:
        lacks_node = self._layout is WORKLOADS and all(each.field != "node" for each in self.columns.values())
        for index in self.ignored:
            title = self._titles[index]
            if lacks_node and _NAMES_A_NODE.fullmatch(normal_title(title)):
                cause = f"if this is where each workload runs, give --column '{title}=node'"
                self._faults.setdefault(index, f"{cause}, and otherwise --column '{title}='")
            elif not self._layout.knows(title) and (meant := self._layout.near_miss(title)):
                remedy = f"--column '{title}={meant}' says so, and --column '{title}=' ignores it"
                self._faults.setdefault(index, f"unknown column; did you mean {meant!r}? {remedy}")

    def _find_repeats(self) -> None:
        earlier: dict[tuple[str, str | None], int] = {}
        for index, column in self.columns.items():
            if (first := earlier.setdefault((column.field, column.key), index)) != index:
                remedy = f"keep one, or ignore one with --column '{self._titles[index]}='"
                self._faults[index] = f"says the same as the earlier column {self._titles[first]!r}; {remedy}"

    def _missing(self) -> Iterator[str]:
        """A column that is only misspelt is not missing too."""
        meant = filter(None, (self._layout.near_miss(self._titles[index]) for index in self._faults))
        columns = [*self.columns.values(), *map(self._layout.column, filter(self._layout.owns, meant))]
        fields = {column.field for column in columns}
        found = f"the header has {', '.join(filter(None, self._titles)):.200}"
        if "name" not in fields:
            yield f"there is no name column, which --column TITLE=name would give; {found}"
        if not fields & AMOUNT_FIELDS:
            yield f"there is no column for a resource, which --column TITLE=cpu would give; {found}"
