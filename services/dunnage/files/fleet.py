"""Joins a fleet file and CSV files into one fleet."""

import re
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from dunnage.files.amounts import AmountReader
from dunnage.files.documents import build, collector_paused
from dunnage.files.errors import BadFile, Place, Warn, where
from dunnage.files.syntax import Document, parse_documents
from dunnage.files.tables.header import Renames
from dunnage.files.tables.records import Record, read_nodes, read_workloads
from dunnage_schemas.fleetfile import FleetFile
from dunnage_schemas.kinds import KINDS

Claim = Callable[[Document], bool]

_NAMED = tuple(kind.plural for kind in KINDS)
_LISTS = (*_NAMED, "metrics")


@dataclass(frozen=True)
class _Part:
    """What one document or CSV file adds to the fleet, and where it says so."""

    path: Path
    fleet: FleetFile
    source: Document | Sequence[Record[Any]]

    def place(self, section: str, index: int | None, rest: str = "") -> Place:
        if isinstance(self.source, Document):
            return self.source.locate(section + ("" if index is None else f"[{index}]") + rest)
        return Place(None if index is None else self.source[index].line, rest.removeprefix("."))


def read_fleet(
    file: Path | None,
    nodes: Sequence[Path] = (),
    workloads: Sequence[Path] = (),
    *,
    warn: Warn,
    check: Callable[[FleetFile], Iterable[tuple[str, str]]] | None = None,
    claim: Claim = lambda _: False,
    renames: Renames | None = None,
) -> FleetFile:
    """Join the documents of a fleet file and then the CSV files, keeping their order.

    `check` is as for `read_document`. Its paths count through the joined lists, and a fault is reported
    in the file that the object came from. A document that `claim` takes is left to the caller.
    """
    renames = renames or Renames()
    with collector_paused():
        parts = _read_documents(file, warn, claim) if file else []
        for path in nodes:
            hosts = read_nodes(path, warn, renames)
            parts.append(_Part(path, FleetFile(nodes=tuple(row.value for row in hosts)), hosts))
        for path in workloads:
            rows = read_workloads(path, warn, renames)
            parts.append(_Part(path, FleetFile(workloads=tuple(row.value for row in rows)), rows))
    fleet = _join(parts)
    for section in _NAMED:
        _refuse_repeats(parts, section, getattr(fleet, section))
    for written, cause in check(fleet) if check else ():
        raise BadFile(*_origin(parts, written, file), cause)
    return fleet


def _read_documents(path: Path, warn: Warn, claim: Claim) -> list[_Part]:
    if path.suffix.lower() in (".csv", ".tsv"):
        raise BadFile(path, "", "a fleet file is YAML or JSON; give a CSV file with --nodes or --workloads")
    amounts = AmountReader()
    documents = [document for document in parse_documents(path) if not claim(document)]
    return [_Part(path, build(document, FleetFile, amounts, warn), document) for document in documents]


def _join(parts: list[_Part]) -> FleetFile:
    with_policy = [part for part in parts if part.fleet.policy is not None]
    if len(with_policy) > 1:
        first, second = (part.place("policy", None) for part in with_policy[:2])
        cause = f"there is already a policy, on line {first.line}; keep one"
        raise BadFile(with_policy[1].path, second, cause)
    lists = {name: tuple(item for part in parts for item in getattr(part.fleet, name)) for name in _LISTS}
    return FleetFile(**lists, policy=with_policy[0].fleet.policy if with_policy else None)


def _refuse_repeats(parts: list[_Part], section: str, items: Sequence[Any]) -> None:
    seen: dict[str, int] = {}
    for index, item in enumerate(items):
        if (first := seen.setdefault(item.name, index)) != index:
            path, place = _origin(parts, f"{section}[{first}]")
            cause = f"there is already a {section[:-1]} named {item.name!r}, at {where(path, place.line)}"
            label = f" ({place.label})" if place.label else ""
            raise BadFile(*_origin(parts, f"{section}[{index}]"), cause + label)


def _origin(parts: list[_Part], written: str, file: Path | None = None) -> tuple[Path, Place]:
    """Returns the file and place of a path into the joined fleet."""
    if match := re.fullmatch(r"(\w+)(?:\[(\d+)])?(.*)", written, re.DOTALL):
        section, index, rest = match[1], int(match[2]) if match[2] else None, match[3]
        for part in parts:
            if not (held := getattr(part.fleet, section, None)):
                continue
            if index is None or index < len(held):
                return part.path, part.place(section, index, rest)
            index -= len(held)
    return file or (parts[0].path if parts else Path()), Place(None, written)
