"""Plots in files, with failures that a user can read."""

from typing import Any

from dtensor_cp._cli import outputs
from dtensor_cp._cli.errors import UserError
from dtensor_cp.replay._exports import check_plot, save_figure


def check(path: str) -> None:
    try:
        check_plot(path)
    except (ValueError, ImportError) as error:
        raise UserError(str(error)) from None


def save(figure: Any, path: str) -> None:
    with outputs.writing(path):
        save_figure(figure, path)
