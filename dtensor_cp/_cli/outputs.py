"""The files that a command writes."""

import os
from collections.abc import Iterable, Iterator, Mapping
from contextlib import contextmanager

from dtensor_cp._cli.errors import UserError
from dtensor_cp._core.files import is_stream


def check(outputs: Mapping[str, str], inputs: Iterable[str | None] = ()) -> None:
    """Fails now, rather than after a long run. ``outputs`` has the path for each flag."""
    taken = {os.path.realpath(path) for path in inputs if path is not None}
    for flag, path in outputs.items():
        target = os.path.realpath(path)
        if target in taken:
            raise UserError(f"{flag} would overwrite {path!r}, which is in use. Give another path.")
        taken.add(target)
        is_open = is_stream(path) or os.access(os.path.dirname(target), os.W_OK)
        if os.path.isdir(target) or not is_open:
            raise UserError(
                f"cannot write {path!r}. Name a file in a folder that you can write to."
            )


@contextmanager
def writing(path: str) -> Iterator[None]:
    try:
        yield
    except OSError as error:
        raise UserError(f"cannot write {path!r}: {error.strerror}. Give another path.") from None
