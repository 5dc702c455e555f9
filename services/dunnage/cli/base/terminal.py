"""Prints for people and for programs. Results go to standard output, and all else to standard error."""

import os
import sys
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager

import msgspec
from rich.cells import cell_len
from rich.console import Console
from rich.progress import (
    BarColumn,
    MofNCompleteColumn,
    Progress,
    ProgressColumn,
    TextColumn,
    TimeElapsedColumn,
)
from typer import Exit

from dunnage_schemas.codec import encode


def plain(text: object) -> str:
    """Spells out the control characters in users' text, so that it cannot act on the terminal."""
    text = str(text)
    return text if text.isprintable() else "".join(c if c.isprintable() else ascii(c)[1:-1] for c in text)


def say(text: str = "") -> None:
    print(plain(text), flush=True)


def warn(text: str) -> None:
    print(f"warning: {plain(text)}", file=sys.stderr)


def print_error(text: object) -> None:
    print(f"error: {plain(text)}", file=sys.stderr)


def print_json(value: object) -> None:
    sys.stdout.flush()
    sys.stdout.buffer.write(msgspec.json.format(encode(value)) + b"\n")


def print_table(header: Sequence[str], rows: Iterable[Sequence[object]]) -> None:
    """Prints aligned columns that are never cut or wrapped. An empty column is left out."""
    cells = [[plain(cell) if cell is not None else "" for cell in row] for row in rows]
    shown = [place for place in range(len(header)) if any(row[place] for row in cells)]
    lines = [[row[place] or "-" for place in shown] for row in ([name.upper() for name in header], *cells)]
    widths = [max(map(cell_len, column)) for column in zip(*lines, strict=True)]
    for line in lines:
        _print_line(line, widths)


def _print_line(cells: Iterable[str], widths: Iterable[int]) -> None:
    padded = (cell + " " * (width - cell_len(cell)) for cell, width in zip(cells, widths, strict=True))
    print("  ".join(padded).rstrip())


class GrowingTable:
    """Prints rows as they come. The header is printed again whenever a column appears or has to widen."""

    def __init__(self) -> None:
        self._widths: dict[str, int] = {}

    def add(self, rows: Iterable[Mapping[str, object]]) -> None:
        texts = [
            {title: plain(cell) for title, cell in row.items() if cell not in (None, "")} for row in rows
        ]
        widths, before = self._widths, dict(self._widths)
        for title, text in (cell for row in texts for cell in row.items()):
            widths[title] = max(widths.get(title, 0), cell_len(title), cell_len(text))
        if list(widths) != list(before) or list(widths.values())[:-1] != list(before.values())[:-1]:
            _print_line((plain(title).upper() for title in widths), widths.values())
        for row in texts:
            _print_line((row.get(title, "-") for title in widths), widths.values())


@contextmanager
def ending_with_its_reader() -> Iterator[None]:
    """End quietly once standard output is closed, as by `head`. That is not a server's outage."""
    try:
        yield
    except BrokenPipeError:
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        raise Exit(1) from None


def _bar(*columns: ProgressColumn) -> Progress:
    console = Console(stderr=True)
    return Progress(
        *columns, console=console, transient=True, redirect_stdout=False, disable=not console.is_terminal
    )


@contextmanager
def progress(what: str, total: int) -> Iterator[Callable[[int], None]]:
    """Shows a progress bar, only on a terminal. It yields a function that takes the count done so far."""
    with _bar(*Progress.get_default_columns(), MofNCompleteColumn()) as bar:
        task = bar.add_task(what, total=total)
        yield lambda done: bar.update(task, completed=done)


@contextmanager
def stages(first: str) -> Iterator[Callable[[str, int, int | None], None]]:
    """Like `progress`, for work in stages. The function takes the stage, its count and any total."""
    with _bar(TextColumn("{task.description}"), BarColumn(), TimeElapsedColumn()) as bar:
        task = bar.add_task(first, total=None)

        def show(stage: str, done: int, total: int | None) -> None:
            count = f": {done:,} of {total:,}" if total else f": {done:,} so far" if done else ""
            bar.update(task, description=stage + count)

        yield show
