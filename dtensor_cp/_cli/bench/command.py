"""The flags of `dtensor-cp bench`, and what is settled before any rank starts."""

import argparse
from functools import partial
from itertools import product
from typing import TYPE_CHECKING

from dtensor_cp._cli import figures, flags
from dtensor_cp._cli.bench import plot
from dtensor_cp._cli.bench.report import Report
from dtensor_cp._cli.bench.settings import CaseText, Settings
from dtensor_cp._cli.demo import huggingface
from dtensor_cp._cli.errors import UserError
from dtensor_cp._cli.launcher import launch
from dtensor_cp._cli.mask_syntax import ParsedMask
from dtensor_cp._cli.quiet import stdout_to_stderr

if TYPE_CHECKING:
    from dtensor_cp.testing._launch.job import Job

SUMMARY = "measure attention, a training step or decoding, beside the ideal and the peers"
EXAMPLES = [
    "dtensor-cp bench",
    "dtensor-cp bench --mask causal packed window:1024 --seq-len 8192 16384 --peers",
    "dtensor-cp bench --heads 32/8 --head-dim 128 --strategy auto ring ulysses --json",
    "dtensor-cp bench --emulate 64 --mask packed --plot packed.png",
    "dtensor-cp bench step --model HuggingFaceTB/SmolLM2-135M --seq-len 4096",
    "dtensor-cp bench decode --seq-len 65536 --heads 16 32/8",
]
_DEFAULTS: dict[str, dict[str, list]] = {
    "attention": {
        "mask": ["causal", "packed"],
        "seq_len": [4096],
        "heads": [(4, 4)],
        "head_dim": [64],
    },
    "step": {"mask": ["causal"], "seq_len": [2048], "heads": [(4, 2)], "head_dim": [64]},
    "decode": {
        "mask": ["causal"],
        "seq_len": [65536],
        "heads": [(16, 16), (32, 8)],
        "head_dim": [128],
    },
}
_UNUSED = {
    "attention": ("model",),
    "step": ("mask", "batch", "heads", "head_dim", "emulate", "peers"),
    "decode": ("mask", "strategy", "emulate", "peers", "model", "profile"),
}
_TOKENS_A_RANK = 2048


def add_flags(parser: argparse.ArgumentParser) -> None:
    def many(flag: str, metavar: str, help: str, **options: object) -> None:
        parser.add_argument(flag, nargs="+", action="extend", metavar=metavar, help=help, **options)  # type: ignore[arg-type]

    parser.add_argument("target", nargs="?", choices=_DEFAULTS, default="attention")
    many("--mask", "MASK", "as for `plan`, or packed, a mix of documents (default: causal packed)")
    many("--seq-len", "N", "tokens in the sequence, or keys in the cache", type=flags.at_least(2))
    many("--heads", "Q[/KV]", "query heads, and KV heads if they are fewer", type=_heads)
    many("--head-dim", "N", "(default: 64, or 128 for decode)", type=flags.at_least(1))
    dtypes = "float32", "bfloat16", "float16"
    many("--dtype", "NAME", "(default: float32, or bfloat16 on a GPU)", choices=dtypes)
    many("--strategy", "NAME", "as for ContextParallel (default: auto)")
    parser.add_argument("--batch", type=flags.at_least(1), metavar="N", help="(default: 1)")
    parser.add_argument(
        "--peers", action="store_true", help="also run the other libraries that are installed"
    )
    parser.add_argument(
        "--emulate",
        type=flags.at_least(2),
        metavar="W",
        help=f"run W ranks in turn on one device (default length: {_TOKENS_A_RANK} for each)",
    )
    parser.add_argument("--model", metavar="NAME", help="for step, as for `demo`")
    parser.add_argument("--profile", metavar="FILE", help="speeds for the cost model")
    parser.add_argument(
        "--repeats", type=flags.at_least(1), default=5, metavar="N", help="(default: 5)"
    )
    parser.add_argument("--plot", metavar="FILE", help="draw the times, as .png, .svg or .pdf")
    flags.add_nproc(parser)
    flags.add_json(parser)


def _heads(text: str) -> tuple[int, int]:
    query, slash, kv = text.partition("/")
    heads, kv_heads = map(flags.at_least(1), (query, kv if slash else query))
    if heads % kv_heads:
        raise argparse.ArgumentTypeError(f"{kv_heads} KV heads do not divide {heads} query heads")
    return heads, kv_heads


def run(args: argparse.Namespace) -> int:
    for name in _UNUSED[args.target]:
        if getattr(args, name):
            raise UserError(f"`bench {args.target}` takes no --{name.replace('_', '-')}.")
    if args.emulate and (args.peers or args.nproc):
        raise UserError("--emulate runs our ranks in one process. Leave out --peers and --nproc.")
    if args.plot is not None:
        figures.check(args.plot)
    settings = Settings(
        target=args.target,
        cases=_cases(args),
        strategies=list(dict.fromkeys(args.strategy or ["auto"])),
        repeats=args.repeats,
        peers=args.peers,
        emulate=args.emulate,
        model=args.model,
        folder=None if args.model is None else _fetched(args.model),
        profile=args.profile,
    )
    report = launch(partial(_on_rank, settings), 1 if args.emulate else args.nproc)
    if report is not None:
        print(report.as_json() if args.json else report.as_text())
        if args.plot is not None:
            plot.draw(report, args.plot)
    return 0


def _cases(args: argparse.Namespace) -> list[CaseText]:
    given = {name: getattr(args, name) or usual for name, usual in _DEFAULTS[args.target].items()}
    lengths = [_TOKENS_A_RANK * args.emulate] if args.emulate else given["seq_len"]
    cases = []
    for mask in given["mask"]:
        own = ParsedMask(mask).seq_len if ":" in mask else None
        axes = args.seq_len or ([own] if own else lengths), given["heads"], given["head_dim"]
        for seq_len, (heads, kv_heads), head_dim, dtype in product(*axes, args.dtype or [""]):
            cases.append(CaseText(mask, seq_len, args.batch or 1, heads, kv_heads, head_dim, dtype))
    return cases


def _fetched(model: str) -> str:
    with stdout_to_stderr():
        return huggingface.fetch_weights(model, huggingface.read_config(model))


def _on_rank(settings: Settings, job: "Job") -> Report:
    from dtensor_cp._cli.bench.run import run_cases

    return run_cases(settings, job)
