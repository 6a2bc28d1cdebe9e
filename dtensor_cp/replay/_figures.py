"""Plots in files. Callers draw on a bare ``Figure``, since pyplot would look for a display."""

from pathlib import Path
from typing import Any

from dtensor_cp._core.files import FilePath, replacing, shown

_SUFFIXES = (".png", ".svg", ".pdf")


def check(path: FilePath) -> None:
    """Fails before any work, if it can tell that drawing would."""
    if Path(path).suffix.lower() not in _SUFFIXES:
        raise ValueError(
            f"cannot draw {shown(path)}. End the name with one of {', '.join(_SUFFIXES)}."
        )
    try:
        import matplotlib  # noqa: F401
    except ImportError:
        raise ImportError("a plot needs matplotlib. Run `pip install matplotlib`.") from None


def save(figure: Any, path: FilePath) -> None:
    with replacing(path) as temporary:
        figure.savefig(temporary, dpi=110)
