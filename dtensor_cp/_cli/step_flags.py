"""The flags that describe a model's step, which `plan` and `trace` share."""

import argparse
import math
from dataclasses import replace
from typing import TYPE_CHECKING, Any

from dtensor_cp._cli import flags, outputs
from dtensor_cp._cli.mask_syntax import FORMS, ParsedMask
from dtensor_cp.replay._tracing import config
from dtensor_cp.replay._tracing.model import Model

if TYPE_CHECKING:
    from dtensor_cp.replay._tracing.setup import Setup

SEQ_LEN, RANKS = 131072, 8
_SIZES = {
    "layers": "layers (default: 32)",
    "hidden": "the hidden size (default: heads times head size)",
    "heads": "query heads (default: 32)",
    "kv_heads": "key and value heads (default: the greatest common divisor of the heads and 8)",
    "head_dim": "the head size (default: the hidden size over the heads, or 128)",
    "intermediate": "the MLP's inner size (default: 3.5 times the hidden size)",
    "vocab": "tokens in the vocabulary (default: 128256)",
}
_SHORT_DTYPES = dict(zip(("bf16", "fp16", "fp32", "fp64"), config.DTYPES, strict=True))
_OTHERS = "model config batch dtype checkpointing strategy placement profile device ranks_per_node"


def add_sequence(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "--mask",
        action="append",
        metavar="MASK",
        help=f"{', '.join(FORMS.values())}; join them with & and |; "
        "repeat the flag for layers with different masks (default: causal)",
    )
    text = f"tokens in the sequence (default: those of the documents or grid, or {SEQ_LEN})"
    flags.add_count(parser, "--seq-len", text)
    text = f"ranks that share the sequence (default: {RANKS})"
    flags.add_count(parser, "--ranks", text, default=RANKS)


def add_step(parser: argparse.ArgumentParser, description: str | None = None) -> None:
    group = parser.add_argument_group("the model and its step", description)
    add = group.add_argument
    either = group.add_mutually_exclusive_group().add_argument
    names = f"{', '.join(config.BUILT_IN)}; flags overrule it"
    either("--model", choices=config.BUILT_IN, metavar="NAME", help=names)
    either(
        "--config",
        metavar="FILE",
        help="a Hugging Face config.json or its folder; flags overrule it",
    )
    for name, text in _SIZES.items():
        flags.add_count(group, f"--{name.replace('_', '-')}", text)
    flags.add_count(group, "--batch", "rows in the batch (default: the mask's, or 1)")
    add(
        "--dtype",
        type=lambda name: _SHORT_DTYPES.get(name, name),
        choices=config.DTYPES,
        help="of the weights and activations (default: the config's, or bfloat16)",
    )
    add("--checkpointing", action="store_true", help="recompute each layer in backward")
    add(
        "--strategy",
        metavar="NAME",
        help="auto, sparse, ring, all_gather, ulysses, hybrid or hybrid:N (default: auto)",
    )
    add(
        "--placement",
        choices=("auto", "contiguous", "zigzag", "balanced"),
        help="who holds which tokens (default: auto, the style's choice)",
    )
    either = group.add_mutually_exclusive_group().add_argument
    either("--profile", metavar="FILE", help="the speeds that `dtensor-cp calibrate` measured")
    either("--device", choices=("cuda", "cpu"), help="take its typical speeds (default: cuda)")
    flags.add_count(group, "--ranks-per-node", "(default: the profile's, or 8)")


def is_step_given(args: argparse.Namespace) -> bool:
    return any(getattr(args, name) not in (None, False) for name in (*_SIZES, *_OTHERS.split()))


def seq_len_of(args: argparse.Namespace, masks: list[ParsedMask]) -> int:
    return args.seq_len or next((one.seq_len for one in masks if one.seq_len), SEQ_LEN)


def setup_of(args: argparse.Namespace) -> tuple["Setup", list[ParsedMask]]:
    """The step that the flags describe, and the shortest list of masks that its layers repeat."""
    import torch

    from dtensor_cp._planning.layers import checked_sizes
    from dtensor_cp._planning.profile import Profile
    from dtensor_cp._planning.schedules import check_strategy
    from dtensor_cp.replay._tracing.setup import Setup

    given = config.Config({}, [None]) if args.config is None else config.read(args.config)
    given = given if args.model is None else config.built_in(args.model)
    if given.warning:
        outputs.warn(given.warning)
    model = _model_of(args, given)
    masks = _layer_masks(args.mask or ["causal"], given.windows, model.layers)
    if not getattr(args, "decode", False):  # which plans nothing
        checked_sizes(seq_len_of(args, masks), args.ranks)
    check_strategy(strategy := "auto" if args.strategy is None else args.strategy, args.ranks)
    profile = Profile.typical(args.device or "cuda")
    profile = profile if args.profile is None else Profile.load(args.profile)
    setup = Setup(
        model=model,
        masks=tuple(one.mask for one in masks),
        seq_len=seq_len_of(args, masks),
        ranks=args.ranks,
        batch=args.batch or max(one.mask.batch_size or 1 for one in masks),
        dtype=getattr(torch, args.dtype or given.dtype or "bfloat16"),
        profile=replace(profile, ranks_per_node=args.ranks_per_node or profile.ranks_per_node),
        strategy=strategy,
        placement=args.placement or "auto",
        checkpointing=args.checkpointing,
        config=given.document,
    )
    period = next(n for n in range(1, len(masks) + 1) if masks == masks[:n] * (len(masks) // n))
    return setup, masks[:period]


def _model_of(args: argparse.Namespace, given: config.Config) -> Model:
    for name in (*_SIZES, "batch", "seq_len"):
        most = config.MAX_LAYERS if name == "layers" else config.MAX_SIZE
        if (getattr(args, name) or 0) > most:
            raise ValueError(f"the limit for --{name.replace('_', '-')} is {most:,}.")
    fields: dict[str, Any] = {"layers": 32, "heads": 32, "vocab": 128256} | given.fields
    fields |= {name: size for name in _SIZES if (size := getattr(args, name))}
    heads = fields["heads"]
    fields.setdefault("kv_heads", math.gcd(heads, 8))
    fields.setdefault("head_dim", max(fields.get("hidden", 128 * heads) // heads, 1))
    fields.setdefault("hidden", heads * fields["head_dim"])
    fields.setdefault("intermediate", fields["hidden"] * 7 // 2)
    return Model(**fields)


def _layer_masks(texts: list[str], windows: list[int | None], layers: int) -> list[ParsedMask]:
    """Each layer's mask: the given ones in turn, narrowed by the layer's own window."""
    if len(texts) > layers:
        raise ValueError(f"there are {len(texts)} masks for {layers} layers. Raise --layers.")
    parsed, masks = {text: ParsedMask(text) for text in texts}, []
    for layer in range(layers):
        text, size = texts[layer % len(texts)], windows[layer % len(windows)]
        if size is not None:
            text = f"window:{size}" if text == "causal" else f"({text}) & window:{size}"
        if text not in parsed:
            parsed[text] = ParsedMask(text)
        masks.append(parsed[text])
    return masks
