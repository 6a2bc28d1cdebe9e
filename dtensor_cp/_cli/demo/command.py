"""The demo's flags, and what is settled before any rank starts."""

import argparse
from functools import partial
from typing import TYPE_CHECKING

from dtensor_cp._cli import flags
from dtensor_cp._cli.demo.report import DemoReport
from dtensor_cp._cli.demo.task import DEFAULT_SEQ_LEN, Task, prepare
from dtensor_cp._cli.launcher import launch
from dtensor_cp._cli.outputs import stdout_to_stderr

if TYPE_CHECKING:
    from dtensor_cp.testing._launch.job import Job

SUMMARY = "train and generate with the sequence split over ranks, and compare with one process"
EXAMPLES = [
    "dtensor-cp demo",
    "dtensor-cp demo --model HuggingFaceTB/SmolLM2-135M --nproc 2",
    "dtensor-cp demo --text book.txt --seq-len 8192 --json",
    "torchrun --nproc-per-node 4 -m dtensor_cp demo",
]
_STEPS, _STEPS_WITH_MODEL = 5, 2
_NEW_TOKENS = 16


def add_flags(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "--model",
        metavar="NAME",
        help="a Hugging Face causal language model, by name or folder (default: a built-in one)",
    )
    parser.add_argument(
        "--text", metavar="FILE", help="text to train on (default: Python's language reference)"
    )
    text = f"tokens in the sequence (default: {DEFAULT_SEQ_LEN}, or the model's limit if lower)"
    flags.add_count(parser, "--seq-len", text, minimum=2)
    text = f"steps after the warm-up (default: {_STEPS}, or {_STEPS_WITH_MODEL} with --model)"
    flags.add_count(parser, "--steps", text)
    text = f"tokens to generate after training; 0 for none (default: {_NEW_TOKENS})"
    flags.add_count(parser, "--new-tokens", text, minimum=0, default=_NEW_TOKENS)
    flags.add_nproc(parser)
    flags.add_json(parser)


def run(args: argparse.Namespace) -> int:
    steps = args.steps or (_STEPS if args.model is None else _STEPS_WITH_MODEL)
    with stdout_to_stderr():
        task = prepare(args.model, args.text, args.seq_len, steps, args.new_tokens)
    report = launch(partial(_on_rank, task), args.nproc, shares_gpus=True)
    if report is None:
        return 0
    print(report.as_json() if args.json else report.as_text())
    return 0 if report.matches else 1


def _on_rank(task: Task, job: "Job") -> DemoReport | None:
    from dtensor_cp._cli.demo.comparison import compare

    return compare(task, job)
