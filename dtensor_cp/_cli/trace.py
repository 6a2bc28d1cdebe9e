"""`dtensor-cp trace`: writes the workload of a context-parallel step. It starts no ranks."""

import argparse
import shlex
from collections import Counter
from typing import Any

from dtensor_cp._cli import flags, outputs, step_flags, step_report
from dtensor_cp._cli.flags import UserError, bad_input
from dtensor_cp._cli.outputs import table
from dtensor_cp._core.files import shown
from dtensor_cp.replay._plan import in_units
from dtensor_cp.replay._row import COLLECTIVES, MAX_MEMBERS, MAX_SECONDS, FieldError, Row

SUMMARY = "write the workload of a model's training or decoding step, for any number of ranks"
EXAMPLES = [
    "dtensor-cp trace step.csv --ranks 64 --seq-len 1048576",
    "dtensor-cp trace step.csv --config samples/config.json --mask documents:600,100,324 --ranks 2",
    "dtensor-cp trace step.csv.gz --layers 4 --heads 16 --strategy hybrid:4 --checkpointing",
    "dtensor-cp trace token.csv --decode --batch 8 --iterations 100 --json",
]
_MOST_ROWS = 2_000_000


def add_flags(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("file", metavar="FILE", help="the workload to write, as CSV; gzipped if it ends in .gz")
    step_flags.add_sequence(parser)
    add("--decode", action="store_true", help="one step of generate, with the sequence cached")
    flags.add_count(parser, "--iterations", "repeat the step", default=1)
    flags.add_json(parser)
    step_flags.add_step(parser)


def run(args: argparse.Namespace) -> int:
    if args.ranks > MAX_MEMBERS:
        raise UserError(
            f"a workload's uneven sizes can cover {MAX_MEMBERS:,} ranks. Lower --ranks."
        )
    for name in ("strategy", "placement", "checkpointing") if args.decode else ():
        if getattr(args, name) not in (None, False, "auto"):
            raise UserError(f"--{name} plays no part in a decoding step. Leave it out.")
    config = args.config and (args.config, f"{args.config}/config.json")
    outputs.check({"FILE": args.file}, [args.profile, *(config or ())])

    from dtensor_cp.replay._tracing.step import decoding_step, training_step, workload_of

    with bad_input():
        setup, masks = step_flags.setup_of(args)
        if setup.unlike_llama:
            raise ValueError(
                f"this model's traffic cannot be worked out, since {setup.unlike_llama}. Capture "
                "a real step with dtensor_cp.replay.record, or give the shape by flags."
            )
        try:
            rows = (decoding_step if args.decode else training_step)(setup)
        except FieldError:
            raise ValueError(
                f"a part of this step would take over {MAX_SECONDS:,} seconds, which no workload "
                "holds. Use more ranks or fewer tokens."
            ) from None
    if (count := len(rows) * args.iterations) > _MOST_ROWS:
        raise UserError(
            f"the trace would have {count:,} rows, and the limit is {_MOST_ROWS:,}. Lower "
            "--iterations or --layers."
        )
    with outputs.writing(args.file):
        workload_of(rows, args.iterations).save(args.file)
    document = {
        "file": args.file,
        "step": "decoding" if args.decode else "training",
        "masks": [one.text for one in masks],
        "seq_len": setup.seq_len,
        "ranks": setup.ranks,
        "iterations": args.iterations,
        **step_report.setup_document(setup),
        "chosen": None if args.decode else setup.plan.chosen,
        "reason": None if args.decode else setup.plan.reason,
        "collectives": _collectives(rows),
    }
    print(outputs.as_json(document) if args.json else _text(document, setup))
    return 0


def _collectives(rows: list[Row]) -> list[dict[str, Any]]:
    counts: Counter[tuple[str, str]] = Counter()
    sizes = counts.copy()
    for row in rows:
        if row.operation in COLLECTIVES:
            counts[row.stage, row.operation] += 1
            sizes[row.stage, row.operation] += row.size
    return [
        {"stage": key[0], "operation": key[1], "count": count, "bytes": sizes[key]}
        for key, count in counts.items()
    ]


def _text(document: dict[str, Any], setup: Any) -> str:
    parts = [step_report.described(setup)]
    if document["chosen"] is not None:
        parts[0] += f"\nSchedule: {document['chosen']}. {document['reason']}"
    if lines := [
        [one["stage"], one["operation"], f"{one['count']:,}", in_units(one["bytes"])]
        for one in document["collectives"]
    ]:
        parts.append(table(lines, ["stage", "operation", "calls a step", "their sizes"]))
    parts.append(
        f"The {document['step']} step's bytes are counted, and its computation times predicted.\n"
        f"Run it with: dtensor-cp replay {shlex.quote(shown(document['file']))}"
    )
    return "\n\n".join(parts)
