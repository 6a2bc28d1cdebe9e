"""`dtensor-cp bench`: turns its flags into cases, and measures each on the ranks."""

import argparse
import os
from functools import partial
from itertools import product
from typing import TYPE_CHECKING

from dtensor_cp._cli import flags, outputs
from dtensor_cp._cli.bench.report import BenchReport, draw
from dtensor_cp._cli.bench.settings import CaseText, Settings
from dtensor_cp._cli.flags import UserError, bad_input
from dtensor_cp._cli.launcher import launch, phases
from dtensor_cp._cli.mask_syntax import ParsedMask
from dtensor_cp._cli.models import BUILT_IN, huggingface
from dtensor_cp._cli.outputs import stdout_to_stderr
from dtensor_cp.testing import RankError

if TYPE_CHECKING:
    from dtensor_cp.testing._launch.job import Job

SUMMARY = "measure attention, a training step or decoding, beside the ideal and the peers"
EXAMPLES = [
    "dtensor-cp bench",
    "dtensor-cp bench --mask causal packed window:1024 --seq-len 8192 16384 --peers",
    "dtensor-cp bench --heads 32/8 --head-dim 128 --strategy auto ring ulysses --json",
    "dtensor-cp bench --emulate 64 --mask packed --plot packed.png",
    "dtensor-cp bench step --model HuggingFaceTB/SmolLM2-135M --seq-len 4096",
    "dtensor-cp bench step --model hybrid --recurrence heads state --nproc 4",
    "dtensor-cp bench step --model video --seq-len 4096 --peers",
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
    "attention": ("model", "recurrence"),
    "step": ("mask", "batch", "heads", "head_dim", "emulate"),
    "decode": ("mask", "strategy", "emulate", "peers", "model", "profile", "recurrence"),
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
    flags.add_count(parser, "--batch", "(default: 1)")
    parser.add_argument(
        "--peers", action="store_true", help="also run the other libraries that are installed"
    )
    parser.add_argument(
        "--emulate",
        type=flags.at_least(2),
        metavar="W",
        help=f"run W ranks in turn on one device (default length: {_TOKENS_A_RANK} for each)",
    )
    text = f"for step: as for `demo`, or a small random one: {', '.join(filter(None, BUILT_IN))}"
    parser.add_argument("--model", metavar="NAME", help=text)
    text = "for step, as for ContextParallel (default: auto)"
    many("--recurrence", "NAME", text, choices=("auto", "heads", "state"))
    parser.add_argument("--profile", metavar="FILE", help="speeds for the cost model")
    flags.add_count(parser, "--repeats", "(default: 5)", default=5)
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
    outputs.check_plot(args.plot)
    settings = Settings(
        target=args.target,
        cases=_cases(args),
        strategies=list(dict.fromkeys(args.strategy or ["auto"])),
        recurrences=list(dict.fromkeys(args.recurrence or ["auto"])),
        repeats=args.repeats,
        peers=args.peers,
        emulate=args.emulate,
        model=args.model,
        folder=_folder_of(args.model),
        profile=args.profile,
    )
    report = launch(partial(_on_rank, settings), 1 if args.emulate else args.nproc)
    if report is not None:
        print(report.as_json() if args.json else report.as_text())
        if args.plot is not None:
            draw(report, args.plot)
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


def _folder_of(model: str | None) -> str | None:
    if model is None or (model in BUILT_IN and not os.path.isdir(model)):
        return None
    with stdout_to_stderr():
        return huggingface.fetch_weights(model, huggingface.read_config(model))


def _on_rank(settings: Settings, job: "Job") -> BenchReport:
    import torch

    from dtensor_cp import Profile
    from dtensor_cp._cli.bench import attention, decode, step
    from dtensor_cp._cli.bench.case import AttentionCase, WrongResult
    from dtensor_cp._planning.schedules import check_strategy
    from dtensor_cp.testing._launch.job import usable_cores

    on_cpu, threads = job.device.type == "cpu", torch.get_num_threads()
    usual, ranks = "float32" if on_cpu else "bfloat16", settings.emulate or job.size
    cases = [text._replace(dtype=text.dtype or usual) for text in settings.cases]
    with bad_input():
        profile = Profile.load(settings.profile) if settings.profile else None
        profile = profile or Profile.typical(job.device.type)
        for strategy in settings.strategies:
            check_strategy(strategy, ranks)
        for text in cases:
            AttentionCase(text, job.device).plan(ranks, "sparse", profile)

    target, tables = {"attention": attention, "step": step, "decode": decode}[settings.target], []
    with phases(job, len(cases)) as begin:
        for text in cases:
            begin(str(text))
            try:
                tables.append(target.measure(text, settings, profile, job))
            except WrongResult as error:
                raise RankError(f"{text}: dtensor_cp was not timed, since {error}.") from None
    if on_cpu and job.local_size * threads > usable_cores():
        tables[-1].notes.append(f"The ranks shared {usable_cores()} cores, which slows them.")
    device = "cpu" if on_cpu else torch.cuda.get_device_name(job.device)
    version, is_emulated = str(torch.__version__), settings.emulate is not None
    return BenchReport(settings.target, ranks, is_emulated, device, threads, version, tables)
