"""`dtensor-cp plan`: what each placement would cost each rank, and whether a step fits.

It starts no ranks.
"""

import argparse
from dataclasses import replace
from typing import Any

from dtensor_cp._cli import flags, outputs, step_flags, step_report
from dtensor_cp._cli.flags import UserError, bad_input
from dtensor_cp._cli.mask_syntax import ParsedMask

SUMMARY = "show each rank's work, tokens and traffic for a mask; predict a step's time and memory"
EXAMPLES = [
    "dtensor-cp plan --mask documents:2900,310,1450,95,780,1210,400,1047 --ranks 4",
    "dtensor-cp plan --mask window:4096 --seq-len 131072 --plot plan.png",
    "dtensor-cp plan --mask 'documents:5000,3192 & window:1024' --json",
    "dtensor-cp plan --mask window:1024 --mask causal",
    "dtensor-cp plan --ranks 64 --seq-len 1048576 --heads 32 --kv-heads 8 --checkpointing",
    "dtensor-cp plan --model llama-3-8b --seq-len 4194304 --fsdp --checkpointing --gpu-memory 80",
]
_OPTIONS = "fsdp", "mixed_precision", "tile_tokens", "offload_checkpoints"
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
    group = parser.add_argument_group("its memory", "The step runs on fake tensors.")
    text = "a GPU's memory; finds the options needed, and the longest sequence that fits"
    group.add_argument("--gpu-memory", type=_gibibytes, metavar="GIB", help=text)
    for flag, text in {
        "--fsdp": "shard the model's state over the ranks with FSDP2, layer by layer",
        "--mixed-precision": "keep weights, gradients and AdamW in fp32, and compute in --dtype",
        "--offload-checkpoints": "as the style's offload_checkpoints",
    }.items():
        group.add_argument(flag, action="store_true", help=text)
    flags.add_count(group, "--tile-tokens", "as the style's tile_tokens")


def _gibibytes(text: str) -> int:
    try:
        if 2**-20 <= float(text) <= 2**20:
            return int(float(text) * 2**30)
    except ValueError:
        pass
    raise argparse.ArgumentTypeError(f"needs a number of GiB, such as 80, not {text!r}")


def run(args: argparse.Namespace) -> int:
    import torch
    from torch.distributed.tensor import Shard

    from dtensor_cp import LoadBalancedShard, ZigZagShard, plan
    from dtensor_cp._cli.plan_report import PlanReport, backends_of, backends_text, draw

    outputs.check_plot(args.plot)
    setup, kv_bytes = None, _KV_BYTES
    options = {name: getattr(args, name) for name in _OPTIONS}
    if args.offload_checkpoints and not args.checkpointing:
        raise UserError("--offload-checkpoints does nothing without --checkpointing. Add that.")
    with bad_input():
        if step_flags.is_step_given(args) or args.gpu_memory or any(options.values()):
            setup, parsed = step_flags.setup_of(args)
            setup, model = replace(setup, **options), setup.model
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
        fields, texts = dict[str, Any](), list[str]()
    else:
        with bad_input():
            backends = backends_of(setup.plan, setup.dtype)
        fields, texts = _of_step(setup, args.gpu_memory, any(one.seq_len for one in parsed))
    if args.json:
        print(report.as_json(backends=backends, **fields))
        return 0
    tables = report.as_text(by_rank=setup is None or args.ranks <= _MOST_LISTED)
    print("\n\n".join(filter(None, [tables, backends_text(backends), *texts])))
    return 0


def _of_step(setup: Any, gpu_bytes: int | None, is_fixed: bool) -> tuple[dict[str, Any], list[str]]:
    """The fields of the JSON document, and the paragraphs of the text."""
    from dtensor_cp._cli.fit.report import fit_document, fit_text

    fit = fit_document(setup, gpu_bytes, is_fixed)
    with bad_input():
        prediction = step_report.prediction(setup, fit)
    texts = [step_report.prediction_text(setup, prediction), fit_text(setup, fit) if fit else ""]
    return {"prediction": prediction, "fit": fit}, texts
