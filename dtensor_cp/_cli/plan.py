"""`dtensor-cp plan`: what each placement would cost each rank. It starts no ranks."""

import argparse
from dataclasses import replace

from dtensor_cp._cli import flags, outputs, step_flags, step_report
from dtensor_cp._cli.flags import bad_input
from dtensor_cp._cli.mask_syntax import ParsedMask

SUMMARY = "show each rank's work, tokens and traffic for a mask; predict a step's time and memory"
EXAMPLES = [
    "dtensor-cp plan --mask documents:2900,310,1450,95,780,1210,400,1047 --ranks 4",
    "dtensor-cp plan --mask window:4096 --seq-len 131072 --plot plan.png",
    "dtensor-cp plan --mask 'documents:5000,3192 & window:1024' --json",
    "dtensor-cp plan --mask window:1024 --mask causal",
    "dtensor-cp plan --ranks 64 --seq-len 1048576 --heads 32 --kv-heads 8 --checkpointing",
]
_KV_BYTES = 8 * 2 * 128 * 2
_MOST_LISTED = 16  # more ranks would bury a prediction


def add_flags(parser: argparse.ArgumentParser) -> None:
    step_flags.add_sequence(parser)
    flags.add_count(
        parser,
        "--kv-bytes",
        "bytes of K and V at one position, over the whole batch "
        f"(default: the model's, or {_KV_BYTES}, for 8 heads of 128 in bf16)",
    )
    parser.add_argument(
        "--plot", metavar="FILE", help="draw the mask and the load, as .png, .svg or .pdf"
    )
    flags.add_json(parser)
    step_flags.add_step(parser, "Any of these adds a prediction for each strategy.")


def run(args: argparse.Namespace) -> int:
    import torch
    from torch.distributed.tensor import Shard

    from dtensor_cp import LoadBalancedShard, ZigZagShard, plan
    from dtensor_cp._cli.plan_report import PlanReport, backends_of, backends_text, draw

    outputs.check_plot(args.plot)
    setup, kv_bytes = None, _KV_BYTES
    with bad_input():
        if step_flags.is_step_given(args):
            setup, parsed = step_flags.setup_of(args)
            model, prediction = setup.model, step_report.prediction(setup)
            kv_bytes = setup.batch * model.kv_heads * 2 * model.head_dim * setup.dtype.itemsize
        else:
            parsed = [ParsedMask(text) for text in args.mask or ["causal"]]
        problem = [one.mask for one in parsed], step_flags.seq_len_of(args, parsed), args.ranks
        balanced = LoadBalancedShard.for_mask(1, *problem)
    placements = {"contiguous": Shard(1), "zigzag": ZigZagShard(1), "balanced": balanced}
    plans = {name: plan(*problem, placement=one) for name, one in placements.items()}
    chosen = "zigzag" if isinstance(plan(*problem).placement, ZigZagShard) else "balanced"
    report = PlanReport([one.text for one in parsed], args.kv_bytes or kv_bytes, plans, chosen)
    if args.plot is not None:
        draw(report, args.plot)
    if setup is None:
        backends = backends_of(replace(plans[chosen], strategy="sparse"), torch.bfloat16)
    else:
        backends = backends_of(setup.plan, setup.dtype)
    if args.json:
        print(report.as_json(backends=backends, **({"prediction": prediction} if setup else {})))
        return 0
    parts = [report.as_text(by_rank=setup is None or args.ranks <= _MOST_LISTED)]
    parts.append(backends_text(backends))
    parts += [step_report.prediction_text(setup, prediction)] if setup else []
    print("\n\n".join(filter(None, parts)))
    return 0
