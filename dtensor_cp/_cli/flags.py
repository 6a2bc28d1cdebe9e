"""The flags that commands share, and the one-line errors for a user's mistakes."""

import argparse
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

DEFAULT_NPROC = 2


class UserError(Exception):
    """Something that the user can put right. The message is one line, and names the cure."""


@contextmanager
def bad_input() -> Iterator[None]:
    """Raises a `UserError` in place of a `ValueError`, or of a failure to read a file."""
    try:
        yield
    except OSError as error:
        raise UserError(f"cannot read {error.filename!r}: {error.strerror}.") from None
    except ValueError as error:
        raise UserError(str(error)) from None


def first_line(error: Exception) -> str:
    """Another library's error, short enough to quote within a sentence."""
    return str(error).strip().partition("\n")[0].rstrip(".:") or type(error).__name__


def at_least(minimum: int) -> Callable[[str], int]:
    def parse(text: str) -> int:
        try:
            if int(text) >= minimum:
                return int(text)
        except ValueError:
            pass
        raise argparse.ArgumentTypeError(f"needs a whole number from {minimum} up, not {text!r}")

    return parse


def add_count(parser: Any, flag: str, help: str, minimum: int = 1, **options: Any) -> None:
    """Adds a flag that takes a whole number, to a parser or a group."""
    parser.add_argument(flag, type=at_least(minimum), metavar="N", help=help, **options)


def add_nproc(parser: argparse.ArgumentParser, default: object = DEFAULT_NPROC) -> None:
    text = f"local ranks to start (default: {default}; under torchrun, the job's ranks)"
    add_count(parser, "--nproc", text)


def add_json(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--json", action="store_true", help="print one JSON document on stdout")
