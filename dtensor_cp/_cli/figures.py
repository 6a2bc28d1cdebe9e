"""Plots in files. Commands draw on a bare ``Figure``, since pyplot would look for a display."""

from pathlib import Path
from typing import Any

from dtensor_cp._cli.errors import UserError
from dtensor_cp._files import replacing

_SUFFIXES = (".png", ".svg", ".pdf")


def check(path: str) -> None:
    """Fails before any work, if it can tell that drawing would."""
    if Path(path).suffix.lower() not in _SUFFIXES:
        raise UserError(f"cannot draw {path!r}. End the name with one of {', '.join(_SUFFIXES)}.")
    try:
        import matplotlib  # noqa: F401
    except ImportError:
        raise UserError("--plot needs matplotlib. Run `pip install matplotlib`.") from None


def save(figure: Any, path: str) -> None:
    try:
        with replacing(Path(path)) as temporary:
            figure.savefig(temporary, dpi=110)
    except OSError as error:
        raise UserError(f"cannot write {path!r}: {error.strerror}. Give another path.") from None
