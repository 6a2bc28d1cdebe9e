"""Parses the command line, runs a command, and turns its failure into an exit status.

A command is a module with ``SUMMARY``, ``EXAMPLES``, ``add_flags(parser)`` and ``run(args)``, which
returns the exit status. It imports torch only once it runs, so that ``--help`` is quick.
"""

import argparse
import io
import os
import sys
import warnings
from collections.abc import Sequence
from typing import Any, NoReturn

from dtensor_cp._cli import calibrate, plan, replay, trace
from dtensor_cp._cli.bench import command as bench
from dtensor_cp._cli.demo import command as demo
from dtensor_cp._cli.flags import UserError
from dtensor_cp.testing import RankError

COMMANDS = {
    "demo": demo,
    "plan": plan,
    "bench": bench,
    "replay": replay,
    "trace": trace,
    "calibrate": calibrate,
}


class _CommandParser(argparse.ArgumentParser):
    def __init__(self, examples: Sequence[str], **options: Any) -> None:
        super().__init__(
            epilog="\n  ".join(["examples:", *examples]),
            formatter_class=argparse.RawDescriptionHelpFormatter,
            allow_abbrev=False,  # each would be a promise that the next new flag could break
            **options,
        )

    def error(self, message: str) -> NoReturn:
        raise UserError(f"{message}. See `{self.prog} --help`.")


def build_parser() -> argparse.ArgumentParser:
    parser = _CommandParser(
        prog="dtensor-cp",
        description="Context parallelism on PyTorch's DTensor.",
        examples=[command.EXAMPLES[0] for command in COMMANDS.values()],
    )
    parsers = parser.add_subparsers(dest="command", metavar="COMMAND", required=True)
    for name, command in COMMANDS.items():
        text = {"help": command.SUMMARY, "description": command.SUMMARY}
        command.add_flags(parsers.add_parser(name, examples=command.EXAMPLES, **text))
    return parser


def main(argv: Sequence[str] | None = None) -> int:
    # Torch warns of this as it loads, though neither of us needs numpy.
    warnings.filterwarnings("ignore", "Failed to initialize NumPy: No module named")
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors="backslashreplace")  # a file's name must not cost the result
    try:
        args = build_parser().parse_args(argv)
        return COMMANDS[args.command].run(args)
    except UserError as error:
        return _fail(f"error: {error}", 2)
    except RankError as error:
        return _fail(str(error), 1)
    except KeyboardInterrupt:
        return _fail("interrupted", 130)


def _fail(message: str, status: int) -> int:
    if sys.stderr.isatty() and os.environ.get("TERM") != "dumb":
        sys.stderr.write("\r\x1b[K")  # erases the progress bar of a rank that was killed
    print(f"dtensor-cp: {message}", file=sys.stderr)
    return status
