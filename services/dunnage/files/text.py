"""From a path to its text, however it was saved."""

import codecs
import errno
import sys
from pathlib import Path
from typing import BinaryIO

from dunnage.files.errors import STANDARD_INPUT, BadFile, Place, Warn, describe

MAX_BYTES = 2**30
# For the files that a library reads by itself.
NOT_UTF8 = (
    "is not in plain UTF-8, perhaps since PowerShell wrote it; save it as UTF-8 with no byte-order mark"
)

_CHUNK = 2**24
# The UTF-32 marks come first, because one of them starts with a UTF-16 mark.
_MARKS = (
    (codecs.BOM_UTF32_LE, "utf-32"),
    (codecs.BOM_UTF32_BE, "utf-32"),
    (codecs.BOM_UTF16_LE, "utf-16"),
    (codecs.BOM_UTF16_BE, "utf-16"),
    (codecs.BOM_UTF8, "utf-8"),
)
_SIGNATURES = {
    b"PK\x03\x04": "is a workbook or a zip archive; save it as CSV, or unpack it",
    b"\xd0\xcf\x11\xe0": "is a workbook; save it as CSV",
    b"\x1f\x8b": "is compressed; unpack it first",
}
_CONTROLS = frozenset(map(chr, range(32))) - frozenset("\t\n\r")


def read_text(path: Path, warn: Warn) -> str:
    """The text of a file, or of standard input for `-`, with every line ending in `\\n`."""
    # DOS tools end a file with Ctrl-Z.
    text = _decode(path, _read_bytes(path), warn).lstrip("\ufeff").removesuffix("\x1a")
    if "\0" in text or not _CONTROLS.isdisjoint(text[:4096]):
        raise BadFile(path, "", "is not a text file: it holds control characters")
    if text.startswith("```"):
        raise BadFile(path, Place(1), "starts with a Markdown fence; remove the ``` lines")
    return text.replace("\r\n", "\n").replace("\r", "\n") if "\r" in text else text


def read_secret(path: str | Path) -> str:
    """A token or a password, less its line end. Raises `OSError`, which never quotes it."""
    data = Path(path).read_bytes()
    try:
        return data.decode(evident_encoding(data) or "utf-8").lstrip("\ufeff").rstrip("\r\n")
    except UnicodeDecodeError:
        raise OSError(errno.EILSEQ, "it is not text in UTF-8 or UTF-16", str(path)) from None


def _read_bytes(path: Path) -> bytes:
    try:
        if path == STANDARD_INPUT:
            return _read_limited(path, sys.stdin.buffer)
        _check_size(path, path.stat().st_size)
        with path.open("rb") as stream:
            return _read_limited(path, stream)
    except FileNotFoundError:
        raise BadFile(path, "", "no such file") from None
    except IsADirectoryError:
        raise BadFile(path, "", "is a directory, not a file") from None
    except OSError as error:
        raise BadFile(path, "", f"cannot be read: {error.strerror or error}") from None


def _read_limited(path: Path, stream: BinaryIO) -> bytes:
    # A pipe has no size to ask for.
    chunks, size = [], 0
    while chunk := stream.read(_CHUNK):
        size += len(chunk)
        _check_size(path, size)
        chunks.append(chunk)
    return b"".join(chunks)


def _check_size(path: Path, size: int) -> None:
    if size > MAX_BYTES:
        raise BadFile(path, "", f"is larger than the limit of {MAX_BYTES:,} bytes; split it")


def _decode(path: Path, data: bytes, warn: Warn) -> str:
    for signature, cause in _SIGNATURES.items():
        if data.startswith(signature):
            raise BadFile(path, "", cause)
    encoding = evident_encoding(data)
    try:
        return data.decode(encoding or "utf-8")
    except UnicodeDecodeError as error:
        if encoding:
            raise BadFile(path, "", f"is not valid {encoding.upper()} text: {error.reason}") from None
        place = Place(data.count(b"\n", 0, error.start) + 1)
    # Excel's plain "CSV" is in the Windows code page.
    text = data.decode("cp1252", errors="replace")
    if "\ufffd" in text or not _CONTROLS.isdisjoint(text.removesuffix("\x1a")):
        raise BadFile(path, place, "is not text in UTF-8 or UTF-16")
    warn(describe(path, place, "not UTF-8, so read as Windows-1252; save it as UTF-8 if names look wrong"))
    return text


def evident_encoding(data: bytes) -> str | None:
    """What the first four bytes tell."""
    for mark, encoding in _MARKS:
        if data.startswith(mark):
            return encoding
    # UTF-16 without a mark: our formats start in ASCII, so every other byte is zero.
    zeros = [byte == 0 for byte in data[:4]]
    if zeros == [False, True, False, True]:
        return "utf-16-le"
    return "utf-16-be" if zeros == [True, False, True, False] else None
