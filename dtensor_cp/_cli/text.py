"""Text to train on: the user's file, or prose that comes with Python."""

import codecs
import re

from dtensor_cp._cli.errors import UserError

# UTF-32 comes first, because its little-endian mark starts with that of UTF-16.
_MARKS = {
    codecs.BOM_UTF32_LE: "utf-32",
    codecs.BOM_UTF32_BE: "utf-32",
    codecs.BOM_UTF16_LE: "utf-16",
    codecs.BOM_UTF16_BE: "utf-16",
}


def read_text(path: str, max_bytes: int) -> str:
    """The start of a file, with ``\\n`` for each line end and no byte-order mark."""
    try:
        with open(path, "rb") as file:
            data = file.read(max_bytes)
    except OSError as error:
        raise UserError(f"cannot read {path!r}: {error.strerror}. Give a text file.") from None
    encoding = _encoding_of(data)
    try:
        # The limit may cut a character in two, which is no fault of the file.
        text = codecs.getincrementaldecoder(encoding)().decode(data, final=len(data) < max_bytes)
    except UnicodeDecodeError as error:
        raise UserError(
            f"{path!r} is not {encoding.upper()} text: byte {error.start:,} cannot be decoded. "
            "Save it as UTF-8."
        ) from None
    if "\0" in text:
        raise UserError(f"{path!r} holds NUL bytes, so it is not plain text. Save it as UTF-8.")
    text = re.sub(r"\r+\n|\r", "\n", text.replace("\ufeff", ""))
    if not text.strip():
        raise UserError(f"{path!r} is empty. Give a file with some text in it.")
    return text


def _encoding_of(data: bytes) -> str:
    for mark, encoding in _MARKS.items():
        if data.startswith(mark):
            return encoding
    # UTF-16 without a mark: spaces and Latin letters leave zeros in every other byte.
    even, odd = data[0::2].count(0), data[1::2].count(0)
    if max(even, odd) > max(len(data) // 20, 8 * min(even, odd)):
        return "utf-16-be" if even > odd else "utf-16-le"
    return "utf-8"


def python_reference() -> str:
    """The prose of the language reference that ``help()`` shows, with each paragraph once."""
    try:
        from pydoc_data.topics import topics
    except ImportError:
        raise UserError(
            "this Python lacks pydoc_data, which holds the default text. Pass --text FILE."
        ) from None
    names = ["objects", "execmodel", "types", *sorted(topics)]
    paragraphs = (part for name in names for part in topics.get(name, "").split("\n\n"))
    # Headings, code, grammar and tables are indented, or do not end as a sentence does.
    prose = (p for p in paragraphs if p[:1].isupper() and p.endswith(".") and "\n " not in p)
    return "\n\n".join(dict.fromkeys(" ".join(paragraph.split()) for paragraph in prose))
