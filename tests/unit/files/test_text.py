"""How the bytes of a file become text, and which files are refused before they are parsed."""

import gc
import io
from pathlib import Path

import pytest

from dunnage.files import text
from dunnage.files.documents import read_document
from dunnage.files.errors import BadFile
from dunnage_schemas.model import Node


def refusal(path):
    with pytest.raises(BadFile) as caught:
        read_document(path, Node)
    return str(caught.value)


def test_oversized_file_is_refused(save, monkeypatch):
    monkeypatch.setattr(text, "MAX_BYTES", 4)
    assert refusal(save("f.yaml", "nodes: []")) == "f.yaml: is larger than the limit of 4 bytes; split it"


def test_oversized_standard_input_is_refused(monkeypatch):
    monkeypatch.setattr(text, "MAX_BYTES", 4)
    monkeypatch.setattr("sys.stdin", io.TextIOWrapper(io.BytesIO(b"nodes: []")))
    assert refusal(Path("-")) == "<stdin>: is larger than the limit of 4 bytes; split it"


def test_what_is_not_a_text_file_is_refused(save):
    assert "byte 0xC8 in column 1 is not valid UTF-8" in refusal(save("f.yaml", bytes(range(200, 0, -1))))
    assert refusal(save("f.yaml", b"nodes:\n  a\0")) == (
        "f.yaml:2: byte 0x00 in column 4 is not text; remove it, or save the file as UTF-8"
    )
    assert "workbook" in refusal(save("f.xlsx", b"PK\x03\x04"))
    assert refusal(Path("none.yaml")) == "none.yaml: no such file"
    assert refusal(Path()) == ".: is a directory, not a file"
    assert gc.isenabled()


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16", "utf-16-le", "utf-16-be", "utf-32"])
def test_encoding_and_line_ends_do_not_matter(save, encoding):
    path = save("n.yaml", "name: zürich\r\ncapacity: {}\r\n".encode(encoding))
    assert read_document(path, Node).name == "zürich"


@pytest.mark.parametrize("mark", [b"", b"\xef\xbb\xbf"])
def test_undecodable_byte_is_placed_by_characters_and_not_by_bytes(save, mark):
    path = save("f.yaml", mark + "# zürich ".encode() + b"\x96")
    assert refusal(path) == "f.yaml:1: byte 0x96 in column 10 is not valid UTF-8; save the file as UTF-8"


def test_utf16_that_ends_within_a_character_is_refused(save):
    path = save("f.yaml", "nodes:\n  []".encode("utf-16")[:-1])
    assert refusal(path) == "f.yaml:2: byte 0x5D in column 4 is not valid UTF-16-LE; save the file as UTF-8"


def test_dash_reads_standard_input(monkeypatch):
    monkeypatch.setattr("sys.stdin", io.TextIOWrapper(io.BytesIO(b"\nready: 2")))
    assert refusal(Path("-")).startswith("<stdin>:2: ready: expected true or false")
