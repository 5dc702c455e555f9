"""Reads a user's file as text. This is the one place where its bytes are decoded."""

import errno
import json
import re
import sys
from contextlib import nullcontext
from pathlib import Path

from dunnage.files.errors import STANDARD_INPUT, BadFile, Place

MAX_BYTES = 2**30

_CHUNK = 2**24
_NOT_TEXT = {
    b"PK\x03\x04": "is a workbook or a zip archive; save it as CSV, or unpack it",
    b"\xd0\xcf\x11\xe0": "is a workbook; save it as CSV",
    b"\x1f\x8b": "is compressed; unpack it first",
}
_CONTROL = re.compile(r"[\x00-\x08\x0b\x0c\x0e-\x1f]")


def read_text(path: Path) -> str:
    """Returns the text of a file, or of standard input for `-`, with every line ending in `\\n`."""
    data = _read_bytes(path)
    for signature, cause in _NOT_TEXT.items():
        if data.startswith(signature):
            raise BadFile(path, "", cause)
    try:
        # DOS tools end a file with Ctrl-Z.
        text = _decode(data).removesuffix("\x1a")
    except UnicodeDecodeError as error:
        raise BadFile(path, *undecodable(error)) from None
    if control := _CONTROL.search(text, 0, len(text) if "\0" in text else 4096):
        line, column = _position(text[: control.start()])
        byte = f"byte 0x{ord(control[0]):02X} in column {column}"
        raise BadFile(path, Place(line), f"{byte} is not text; remove it, or save the file as UTF-8")
    if text.startswith("```"):
        raise BadFile(path, Place(1), "starts with a Markdown fence; remove the ``` lines")
    return text.replace("\r\n", "\n").replace("\r", "\n") if "\r" in text else text


def read_secret(path: str | Path) -> str:
    """Returns a token or a password without its line end. Raises `OSError`, which quotes none of it."""
    try:
        return _decode(Path(path).read_bytes()).rstrip("\r\n")
    except UnicodeDecodeError as error:
        cause = f"byte number {error.start + 1} is not valid {error.encoding.upper()}; save the file as UTF-8"
        raise OSError(errno.EILSEQ, cause, str(path)) from None


def why_not_plain_utf8(path: Path) -> str:
    """Explains why another library, which opens the file by itself, could not decode it."""
    try:
        read_text(path)
    except BadFile as fault:
        return str(fault)
    return f"{path} is not in plain UTF-8; save it as UTF-8 with no byte-order mark"


def undecodable(error: UnicodeDecodeError) -> tuple[Place, str]:
    """Returns the line of the byte that could not be decoded, and a message with the byte and the remedy."""
    line, column = _position(error.object[: error.start].decode(error.encoding))
    return Place(line), invalid_byte(error.object[error.start], column, error.encoding)


def invalid_byte(byte: int, column: int, encoding: str) -> str:
    return f"byte 0x{byte:02X} in column {column} is not valid {encoding.upper()}; save the file as UTF-8"


def _decode(data: bytes) -> str:
    """Decodes UTF-8, UTF-16 or UTF-32 strictly, as `json.loads` does, and drops the byte-order mark."""
    return data.decode(json.detect_encoding(data)).lstrip("\ufeff")


def _position(before: str) -> tuple[int, int]:
    """Returns the line and the column of the character that follows the text `before`."""
    return before.count("\n") + 1, len(before.rpartition("\n")[2].lstrip("\ufeff")) + 1


def _read_bytes(path: Path) -> bytes:
    chunks: list[bytes] = []
    try:
        with nullcontext(sys.stdin.buffer) if path == STANDARD_INPUT else path.open("rb") as stream:
            # A file's size is known at once. A pipe's is known only as it is read.
            size = 0 if path == STANDARD_INPUT else path.stat().st_size
            while size <= MAX_BYTES and (chunk := stream.read(_CHUNK)):
                chunks.append(chunk)
                size = sum(map(len, chunks))
    except FileNotFoundError:
        raise BadFile(path, "", "no such file") from None
    except IsADirectoryError:
        raise BadFile(path, "", "is a directory, not a file") from None
    except OSError as error:
        raise BadFile(path, "", f"cannot be read: {error.strerror or error}") from None
    if size > MAX_BYTES:
        raise BadFile(path, "", f"is larger than the limit of {MAX_BYTES:,} bytes; split it")
    return b"".join(chunks)
