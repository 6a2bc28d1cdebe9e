"""`dtensor-cp plan`: what each placement would cost each rank. It starts no ranks."""

import argparse

from dtensor_cp._cli import figures, flags
from dtensor_cp._cli.errors import UserError
from dtensor_cp._cli.mask_syntax import FORMS, ParsedMask
from dtensor_cp._cli.plan_report import Report

SUMMARY = "show each rank's work, tokens and traffic for a mask, under each placement"
EXAMPLES = [
    "dtensor-cp plan --mask documents:2900,310,1450,95,780,1210,400,1047 --ranks 4",
    "dtensor-cp plan --mask window:4096 --seq-len 131072 --plot plan.png",
    "dtensor-cp plan --mask 'documents:5000,3192 & window:1024' --json",
    "dtensor-cp plan --mask window:1024 --mask causal",
]
_SEQ_LEN, _RANKS = 131072, 8
_KV_BYTES = 8 * 2 * 128 * 2


def add_flags(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "--mask",
        action="append",
        metavar="MASK",
        help=f"{', '.join(FORMS.values())}; join them with & and |; "
        "repeat the flag for layers with different masks (default: causal)",
    )
    parser.add_argument(
        "--seq-len",
        type=flags.at_least(1),
        metavar="N",
        help=f"tokens in the sequence (default: the sum of the documents, or {_SEQ_LEN})",
    )
    parser.add_argument(
        "--ranks",
        type=flags.at_least(1),
        default=_RANKS,
        metavar="N",
        help=f"ranks that share the sequence (default: {_RANKS})",
    )
    parser.add_argument(
        "--kv-bytes",
        type=flags.at_least(1),
        default=_KV_BYTES,
        metavar="N",
        help="bytes of K and V at one position, over the whole batch "
        f"(default: {_KV_BYTES}, for 8 heads of 128 in bf16)",
    )
    parser.add_argument(
        "--plot", metavar="FILE", help="draw the mask and the load, as .png, .svg or .pdf"
    )
    flags.add_json(parser)


def run(args: argparse.Namespace) -> int:
    from torch.distributed.tensor import Shard

    from dtensor_cp import LoadBalancedShard, ZigZagShard, plan
    from dtensor_cp._cli import plan_plot

    if args.plot is not None:
        figures.check(args.plot)
    parsed = [ParsedMask(text) for text in args.mask or ["causal"]]
    seq_len = args.seq_len or next((one.seq_len for one in parsed if one.seq_len), _SEQ_LEN)
    problem = [one.mask for one in parsed], seq_len, args.ranks
    try:
        balanced = LoadBalancedShard.for_mask(1, *problem)
    except ValueError as error:
        raise UserError(str(error)) from None
    placements = {"contiguous": Shard(1), "zigzag": ZigZagShard(1), "balanced": balanced}
    plans = {name: plan(*problem, placement=one) for name, one in placements.items()}
    chosen = "zigzag" if isinstance(plan(*problem).placement, ZigZagShard) else "balanced"
    report = Report([one.text for one in parsed], args.kv_bytes, plans, chosen)
    if args.plot is not None:
        plan_plot.draw(report, args.plot)
    print(report.as_json() if args.json else report.as_text())
    return 0
