"""The JSON Lines of an export, a backup or a checkpoint: one CloudEvent on each line.

In order: `archive.started`; `archive.records`, which together are the state at the starting revision; the
facts after it, as they were logged; in a backup, each `archive.message`; and `archive.finished`, without
which the file has been cut short. Facts alone, from revision 1, are an archive too.
"""

import codecs
import gzip
import json
import os
import sys
import zlib
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from datetime import UTC, datetime
from io import TextIOWrapper
from itertools import chain, count
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import IO, Generic, Literal, TypeVar

from msgspec import DecodeError, Raw, Struct

from dunnage.files.errors import STANDARD_INPUT, BadFile, BadValue, Place
from dunnage.files.storage.folds import DamagedRecord, EncodedState, Fold, Spool
from dunnage.files.storage.formats import NewerFormat, check_format, cloud_event, effect_of
from dunnage.files.text import invalid_byte, undecodable
from dunnage_schemas.base import Schema
from dunnage_schemas.codec import decode
from dunnage_schemas.facts import FORMAT

F = TypeVar("F", bound=Fold)

# Room for the largest message that NATS can be set to take, in base64.
MAX_LINE = 2**27
_RECORD_BYTES_PER_LINE = 2**18


class Message(Schema, frozen=True, kw_only=True):
    """An inbound event that was yet to be judged, or a dead letter."""

    stream: Literal["in", "dead"]
    # The end of an inbound event's subject.
    type: str = ""
    # It came from `apply` or a placement request, and not from the platform.
    asking: bool = False
    body: bytes


class _Mark(Struct):
    revision: int = 0
    inbox: int = 0
    format: int = FORMAT


class _Line(Struct):
    type: str
    data: Raw
    source: str = ""
    time: datetime | None = None


class Writer:
    def __init__(self, sink: IO[bytes] | gzip.GzipFile, fleet: str, base: EncodedState | Spool) -> None:
        self.revision = base.revision
        self._sink, self._fleet, self._line_numbers = sink, fleet, count(1)
        self._at = base.at or datetime.now(UTC)
        self._write("started", _Mark(base.revision, base.inbox))
        for table, records in base.parts():
            for part in _parts(records):
                self._write("records", {"changes": {table: part}})

    def fact(self, event: bytes) -> None:
        self._sink.write(event + b"\n")
        self.revision += 1

    def message(self, message: Message) -> None:
        self._write("message", message)

    def finish(self) -> None:
        self._write("finished", {"revision": self.revision})

    def _write(self, kind: str, data: object) -> None:
        event_id = f"archive-{next(self._line_numbers)}"
        self._sink.write(cloud_event(self._fleet, event_id, f"archive.{kind}", data, self._at) + b"\n")


def _parts(records: dict[str, bytes]) -> Iterator[dict[str, Raw]]:
    part, size = dict[str, Raw](), 0
    for key, record in records.items():
        part[key], size = Raw(record), size + len(key) + len(record)
        if size >= _RECORD_BYTES_PER_LINE:
            yield part
            part, size = {}, 0
    if part:
        yield part


def _mark_bad_byte(error: UnicodeError) -> tuple[str, int]:
    """Keeps a bad byte as a lone surrogate, as `surrogateescape` does only with those from 0x80 up."""
    assert isinstance(error, UnicodeDecodeError)
    return chr(0xDC00 + error.object[error.start]), error.end


codecs.register_error("dunnage-mark", _mark_bad_byte)


class _Recoded:
    """The lines of a file in UTF-16, which is what PowerShell's `>` makes of an export, as UTF-8."""

    def __init__(self, source: IO[bytes], encoding: str) -> None:
        # Decoding runs ahead of the lines, so a bad byte is only marked, and is refused with its own line.
        self._text = TextIOWrapper(source, encoding, "dunnage-mark")

    def readline(self, limit: int) -> bytes:
        try:
            return self._text.readline(limit).encode()
        except UnicodeEncodeError as error:
            byte = ord(error.object[error.start]) & 0xFF
            raise BadValue(invalid_byte(byte, error.start + 1, self._text.encoding)) from None


_Source = IO[bytes] | gzip.GzipFile | _Recoded


class Archive(Generic[F]):
    """Reads an archive once, from its start. Every fault in it is raised as a `BadFile`."""

    def __init__(self, path: Path, source: _Source, base: F) -> None:
        """`base` is empty, and is given the state at the starting revision."""
        self.fleet, self.base = "", base
        # This list is complete once `facts` has ended.
        self.messages: list[Message] = []
        self._path, self._number, self._framed = path, 0, False
        self._lines = self._parsed(source)
        with self.locating_errors():
            self._read_base()

    def facts(self) -> Iterator[bytes]:
        """Yield the CloudEvents of the revisions after the base, and check that none is missing."""
        revision = self.base.revision
        with self.locating_errors():
            for text, line in self._lines:
                if line.type == "archive.message":
                    self.messages.append(decode(line.data, Message))
                elif line.type == "archive.finished":
                    if decode(line.data, _Mark).revision != revision:
                        raise self._fault(f"the facts after revision {revision} are missing")
                    if next(self._lines, None):
                        raise self._fault("there is more after the archive's end")
                    return
                elif not line.type.startswith("archive."):
                    if (found := decode(line.data, _Mark).revision) != (revision := revision + 1):
                        raise self._fault(f"expected revision {revision}, and found {found or line.type}")
                    yield text
        if self._framed:
            raise self._fault("the file is cut short: it lacks its last line, archive.finished")

    def _read_base(self) -> None:
        for text, line in self._lines:
            self.fleet = self.fleet or line.source.removeprefix("/dunnage/")
            if line.type == "archive.started" and not self._framed:
                start, self._framed = decode(line.data, _Mark), True
                check_format(start.format)
                self.base.revision, self.base.inbox, self.base.at = start.revision, start.inbox, line.time
            elif line.type == "archive.records" and self._framed:
                self.base.write(effect_of(text).records)
            else:
                self._lines = chain([(text, line)], self._lines)
                return
        if not self._framed:
            raise BadFile(self._path, "", "is empty")

    def _parsed(self, source: _Source) -> Iterator[tuple[bytes, _Line]]:
        while text := self._next_line(source):
            self._number += 1
            if len(text) > MAX_LINE:
                raise self._fault(f"this line is longer than the limit of {MAX_LINE:,} bytes")
            if text := text.strip().removeprefix(codecs.BOM_UTF8):
                try:
                    text.decode()  # msgspec does not check the parts of a line that it leaves raw.
                except UnicodeDecodeError as error:
                    raise self._fault(undecodable(error)[1]) from None
                yield text, decode(text, _Line)

    def _next_line(self, source: _Source) -> bytes:
        try:
            return source.readline(MAX_LINE + 1)
        except BadValue as fault:
            raise BadFile(self._path, Place(self._number + 1), fault.cause) from None
        except (OSError, EOFError, zlib.error) as error:
            raise self._fault(f"cannot be read: {error}") from None

    def _fault(self, cause: str) -> BadFile:
        return BadFile(self._path, Place(self._number or None), cause)

    @contextmanager
    def locating_errors(self) -> Iterator[None]:
        """Turn a decoding error within the block into a `BadFile` that names the line read last."""
        try:
            yield
        except DamagedRecord as error:
            raise BadFile(self._path, "", str(error)) from None
        except DecodeError as error:
            raise self._fault(f"this is not a line of an exported log: {error}") from None
        except NewerFormat as error:
            raise self._fault(str(error)) from None


@contextmanager
def open_archive(path: Path) -> Iterator[Archive[EncodedState]]:
    """Open a file, compressed with gzip or not, or standard input for `-`."""
    with ExitStack() as stack:
        try:
            source = sys.stdin.buffer if path == STANDARD_INPUT else stack.enter_context(path.open("rb"))
            start = source.peek(4)  # type: ignore[union-attr]
        except OSError as error:
            raise BadFile(path, "", f"cannot be read: {error.strerror}") from None
        if start.startswith(b"\x1f\x8b"):
            yield Archive(path, gzip.GzipFile(fileobj=source), EncodedState())
        else:
            encoding = json.detect_encoding(start).removesuffix("-sig")
            yield Archive(path, source if encoding == "utf-8" else _Recoded(source, encoding), EncodedState())


@contextmanager
def create_archive(path: Path, fleet: str, base: EncodedState) -> Iterator[Writer]:
    """Write a file that only its owner can read, compressed if it ends in `.gz`. `-` is standard output.

    It takes the place of an earlier file only once it is whole.
    """
    with _replacing(path) as plain, ExitStack() as stack:
        packed = path.suffix == ".gz" and stack.enter_context(gzip.GzipFile("", "wb", 6, plain))
        writer = Writer(packed or plain, fleet, base)
        yield writer
        writer.finish()


@contextmanager
def _replacing(path: Path) -> Iterator[IO[bytes]]:
    if path == STANDARD_INPUT:
        yield sys.stdout.buffer
        return
    if path.exists() and not path.is_file():
        raise BadFile(path, "", "is not a regular file; use - for standard output")
    with ExitStack() as stack:
        try:
            folder = stack.enter_context(TemporaryDirectory(prefix=".dunnage-", dir=path.parent))
        except OSError as error:
            raise BadFile(path, "", f"cannot be written: {error.strerror}") from None
        (draft := Path(folder, "draft")).touch(0o600)
        with draft.open("wb") as sink:
            yield sink
            sink.flush()
            os.fsync(sink)
        draft.replace(path)
