"""Flags and value types that commands share."""

import argparse
from collections.abc import Callable

from dtensor_cp._cli.launcher import DEFAULT_NPROC


def at_least(minimum: int) -> Callable[[str], int]:
    def parse(text: str) -> int:
        try:
            if int(text) >= minimum:
                return int(text)
        except ValueError:
            pass
        raise argparse.ArgumentTypeError(f"needs a whole number from {minimum} up, not {text!r}")

    return parse


def add_nproc(parser: argparse.ArgumentParser, default: object = DEFAULT_NPROC) -> None:
    parser.add_argument(
        "--nproc",
        type=at_least(1),
        metavar="N",
        help=f"local ranks to start (default: {default}; under torchrun, the job's ranks)",
    )


def add_json(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--json", action="store_true", help="print one JSON document on stdout")
