"""Files appear whole or not at all."""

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
