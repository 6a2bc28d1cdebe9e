"""What commands print and write: tables, JSON documents, plots and other files."""

import json
import math
import os
import sys
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from typing import Any

from dtensor_cp._cli.flags import UserError
from dtensor_cp._core.files import is_stream
from dtensor_cp.replay import _exports

FORMAT_VERSION = 1  # goes up when a field is removed or changes its meaning


def table(rows: Iterable[Sequence[str]], headers: Iterable[str]) -> str:
    """Aligned columns: the first to the left, the others to the right."""
    from tabulate import tabulate  # slow to import, for --help

    headers = list(headers)
    alignment = ["left"] + ["right"] * (len(headers) - 1)
    return tabulate(rows, headers, disable_numparse=True, colalign=alignment)


def mib(size: int) -> str:
    return f"{size / 2**20:,.1f} MiB"


def counted(number: int, noun: str) -> str:
    return f"{number} {noun}{'' if number == 1 else 's'}"


def as_json(fields: dict[str, Any]) -> str:
    """A command's JSON document, which starts with its ``format_version``."""
    return json.dumps({"format_version": FORMAT_VERSION} | _finite(fields), indent=2)


def _finite(value: Any) -> Any:
    """JSON has no NaN or infinity, so they become null."""
    if isinstance(value, dict):
        return {key: _finite(item) for key, item in value.items()}
    if isinstance(value, list):
        return [_finite(item) for item in value]
    return None if isinstance(value, float) and not math.isfinite(value) else value


def warn(message: str) -> None:
    print(f"dtensor-cp: warning: {message}", file=sys.stderr)


@contextmanager
def stdout_to_stderr() -> Iterator[None]:
    """Keeps stdout for the result. It moves the descriptor, as gloo and NCCL print from C++."""
    sys.stdout.flush()
    saved = os.dup(1)
    os.dup2(2, 1)
    try:
        yield
    finally:
        sys.stdout.flush()
        os.dup2(saved, 1)
        os.close(saved)


def check(outputs: Mapping[str, str], inputs: Iterable[str | None] = ()) -> None:
    """Raises before a long run if a flag's path cannot be written, or is already in use."""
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


def check_plot(path: str | None) -> None:
    """Raises before a long run if a plot is asked for, and could not be drawn."""
    try:
        if path is not None:
            _exports.check_plot(path)
    except (ValueError, ImportError) as error:
        raise UserError(str(error)) from None


def save_plot(figure: Any, path: str) -> None:
    with writing(path):
        _exports.save_figure(figure, path)
