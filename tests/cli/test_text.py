"""Reading the text to train on."""

import codecs

import pytest

from dtensor_cp._cli.demo.task import python_reference, read_text
from dtensor_cp._cli.flags import UserError

TEXT = "Où est la clé? It’s 一 step away 🙂\nA second line.\n"


@pytest.fixture
def read(tmp_path):
    def read(data, max_bytes=1000):
        (tmp_path / "text").write_bytes(data)
        return read_text(str(tmp_path / "text"), max_bytes)

    return read


@pytest.mark.parametrize("newline", ["\n", "\r\n", "\r"])
@pytest.mark.parametrize(
    ("mark", "encoding"),
    [
        (b"", "utf-8"),
        (b"", "utf-16-le"),
        (b"", "utf-16-be"),
        (codecs.BOM_UTF8, "utf-8"),
        (codecs.BOM_UTF16_LE, "utf-16-le"),
        (codecs.BOM_UTF16_BE, "utf-16-be"),
        (codecs.BOM_UTF32_LE, "utf-32-le"),
        (codecs.BOM_UTF32_BE, "utf-32-be"),
    ],
)
def test_every_way_to_save_a_text_reads_the_same(read, mark, encoding, newline):
    assert read(mark + TEXT.replace("\n", newline).encode(encoding)) == TEXT


def test_the_limit_may_fall_inside_a_character(read):
    assert read("aé".encode(), max_bytes=2) == "a"
    for encoding in ("utf-16-le", "utf-16-be"):
        assert read("a few words 🙂".encode(encoding), max_bytes=26) == "a few words "


@pytest.mark.parametrize(
    ("data", "message"),
    [
        (b"", "is empty"),
        (codecs.BOM_UTF8 + b" \r\n", "is empty"),
        ("café au lait".encode("cp1252"), "not UTF-8 or UTF-16 text: byte 3"),
        (TEXT.encode("utf-16")[:-1], "not UTF-8 or UTF-16 text"),
        (b"PK\x03\x04" + bytes(40), "NUL bytes"),
    ],
)
def test_what_is_not_text_is_refused(read, data, message):
    with pytest.raises(UserError, match=message):
        read(data)


def test_the_default_text_is_long_prose_without_repeats():
    paragraphs = python_reference().split("\n\n")
    assert len(set(paragraphs)) == len(paragraphs)
    assert sum(len(paragraph.split()) for paragraph in paragraphs) > 8192
    assert not any(">>>" in paragraph or "::=" in paragraph for paragraph in paragraphs)
