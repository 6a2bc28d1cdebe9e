"""Decodes users' text files, and writes files atomically."""

import math
import os
import secrets
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

FilePath = str | os.PathLike[str]


def shown(path: FilePath) -> str:
    """A file's name, safe for a terminal."""
    name = os.fspath(path)
    return name if name.isprintable() else repr(name)


def encoding_of(data: bytes) -> str:
    """The codec for UTF-16 or UTF-32 bytes, or else UTF-8's. Each drops a byte-order mark."""
    from charset_normalizer import from_bytes

    # No code pages: with one on the list, some valid UTF-8 is taken for it and silently garbled.
    # The same goes for UTF-16 without a mark, unless spaces or Latin letters have left zeros.
    unmarked = ["utf_16_le", "utf_16_be"] if b"\0" in data else []
    encodings = ["utf_8", "utf_16", "utf_32", *unmarked]
    match = from_bytes(data, cp_isolation=encodings, threshold=math.inf).best()
    return "utf_8_sig" if match is None or match.encoding == "utf_8" else match.encoding


def decoded(data: bytes, path: FilePath) -> str:
    """The text of a file's bytes, in UTF-8, UTF-16 or UTF-32, without its byte-order mark."""
    try:
        return data.decode(encoding_of(data))
    except UnicodeDecodeError as error:
        raise ValueError(
            f"{shown(path)} is not UTF-8 or UTF-16 text: byte {error.start:,} cannot be decoded. "
            "Save it as UTF-8."
        ) from None


def is_stream(path: FilePath) -> bool:
    return os.path.exists(path) and not (os.path.isfile(path) or os.path.isdir(path))


@contextmanager
def replacing(path: FilePath) -> Iterator[Path]:
    """A path to write to, with the same suffix. It takes the place of ``path`` if all goes well.

    A link, a pipe or a device stays what it is.
    """
    if is_stream(path):
        yield Path(path)
        return
    target = Path(os.path.realpath(path))
    temporary = target.parent / f".{secrets.token_hex(6)}{Path(path).suffix}"
    try:
        yield temporary
        os.replace(temporary, target)
    finally:
        temporary.unlink(missing_ok=True)
