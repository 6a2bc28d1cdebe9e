"""Opens a workload's file within its limits, and writes text files."""

import codecs
import gzip
import io
import zlib
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import IO, Any

from dtensor_cp._core.files import FilePath, replacing, shown

MAX_BYTES = 512 * 2**20
MAX_LINES = 5_000_000
_PICKLES = (*(b"\x80" + bytes([protocol]) for protocol in range(2, 6)), b"ccopy_reg\n", b"(lp0\n")


@contextmanager
def reading(path: FilePath) -> Iterator[IO[str]]:
    """The file as text that can be rewound. Bytes that do not decode become lone surrogates."""
    with open(path, "rb") as file:
        data: Any = file if file.seekable() else io.BytesIO(file.read(MAX_BYTES + 1))
        if _start_of(data).startswith(b"\x1f\x8b"):
            data = gzip.GzipFile(fileobj=data, mode="rb")
        try:
            start = _start_of(data)
            _check_kind(start, path)
            _check_size(data, shown(path))
            wide = start.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE))
            encoding = "utf-16" if wide else "utf-8-sig"
            with io.TextIOWrapper(data, encoding, "surrogateescape", newline="") as text:
                yield text
        except (EOFError, zlib.error, gzip.BadGzipFile, UnicodeError) as error:
            raise ValueError(f"{shown(path)} is damaged or cut short: {error}.") from None


def _start_of(data: IO[bytes]) -> bytes:
    start = data.read(16)
    data.seek(0)
    return start


def _check_kind(start: bytes, path: FilePath) -> None:
    if start.startswith(_PICKLES) or Path(path).suffix.lower() in (".pkl", ".pickle"):
        raise ValueError(
            f"{shown(path)} is a pickle, which could run any code if it were loaded. "
            "Use the CSV file that AICB writes beside it."
        )
    if start.startswith(b"PK\x03\x04"):
        raise ValueError(f"{shown(path)} is a spreadsheet or a zip archive. Save it as CSV.")


def _check_size(data: IO[bytes], name: str) -> None:
    """Counting is far quicker than parsing, so a file that is too large costs little."""
    size = feeds = returns = 0
    while chunk := data.read(2**20):
        size += len(chunk)
        feeds, returns = feeds + chunk.count(b"\n"), returns + chunk.count(b"\r")
        if size > MAX_BYTES or max(feeds, returns) > MAX_LINES:
            raise ValueError(
                f"{name} is past the limit of {MAX_BYTES // 2**20} MiB of text or "
                f"{MAX_LINES:,} lines. Keep fewer iterations in it."
            )
    data.seek(0)


@contextmanager
def writing_text(path: FilePath) -> Iterator[IO[str]]:
    """Atomically, in UTF-8, and compressed if the name ends in ``.gz``."""
    with replacing(path) as temporary, open(temporary, "wb") as file:
        zipped = Path(path).suffix.lower() == ".gz"
        data: Any = gzip.GzipFile("", "wb", fileobj=file, mtime=0) if zipped else file
        with io.TextIOWrapper(data, "utf-8", "backslashreplace", newline="") as text:
            yield text
