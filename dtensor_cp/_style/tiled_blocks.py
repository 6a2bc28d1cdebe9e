"""Runs MLPs and norms on a rank's tokens a tile at a time: the style's ``tile_tokens``.

Note [Tiles of a block]
A tile is a short sharded sequence, to which each rank gives some of its tokens. The block runs on
each tile under a checkpoint, so it holds one tile's activations at a time. That is right only if
it treats each token alone. Its name merely nominates it: while it runs, any op that reads across
tokens or depends on their positions raises `MixesTokens`, and the block then runs whole. The ops
decide by shapes, so all ranks raise at the same one, before it communicates. What no single op
shows, `block_trial.py` finds out beforehand.
"""

import re
import warnings
from collections.abc import Callable, Iterable
from dataclasses import replace
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from torch.utils.checkpoint import checkpoint

from dtensor_cp import _compat
from dtensor_cp._core.collectives import Split
from dtensor_cp._core.layout import consecutive
from dtensor_cp._style.block_trial import objection_to_tiles
from dtensor_cp._tensor.context import MixesTokens
from dtensor_cp._tensor.meta import CONTIGUOUS, OpCache
from dtensor_cp._tensor.sharded import Sharded, shard_of, wrap

_BLOCK_CLASS = re.compile(r"(MLP|Mlp|FeedForward|FFN|GLU)(Block|Layer)?$")
_BLOCK_NAMES = {"mlp", "ff", "ffn", "feed_forward", "feedforward"}
_MIXES = "it does not give one tensor, with each token computed from itself alone"


def tile_blocks(parts: Iterable[nn.Module]) -> None:
    """It runs before each call, since a library may have replaced a ``forward`` meanwhile."""
    for parent in parts:
        for name, part in parent.named_children():
            kind = type(part).__name__
            is_block = name in _BLOCK_NAMES or bool(_BLOCK_CLASS.search(kind))
            if (is_block or kind.endswith("Norm")) and not isinstance(part.forward, _TiledForward):
                part.forward = _TiledForward(part, part.forward, is_block)


class _TiledForward:
    def __init__(self, module: nn.Module, forward: Callable[..., Any], is_block: bool) -> None:
        self.module, self.__wrapped__ = module, forward
        self._warns = is_block  # a norm that runs whole costs little
        self._objections: dict[Any, str | None] = {}  # by the modes and options of a call

    @torch.compiler.disable
    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        x = args[0] if args else None
        size = x._context.tile_tokens if isinstance(x, Sharded) else None
        if x is None or size is None or max(x._split.layout.sizes) <= size:
            return self.__wrapped__(*args, **kwargs)
        others = args[1:]  # the checkpoints keep `block`, so it must not hold x

        def block(tile: Tensor) -> Any:
            return self.__wrapped__(tile, *others, **kwargs)

        try:
            if (reason := self._objection(block, x, (*others, *kwargs.values()))) is None:
                return _in_tiles(block, x, size)
        except MixesTokens:
            reason = _MIXES
        if self._warns:
            self._warns = False
            name = type(self.module).__name__
            warnings.warn(f"tile_tokens leaves {name} whole: {reason}.", stacklevel=2)
        return self.__wrapped__(*args, **kwargs)

    def _objection(self, block: Callable[[Tensor], Any], x: Sharded, others: Any) -> str | None:
        parts = _compat.modules_within(self.module)
        if any(type(value) not in (type(None), bool, str) for value in others):
            return "it takes more than one argument"
        if any(map(_compat.has_forward_hooks, parts[1:])):
            return "a hook on one of its layers would see only a tile"
        if (key := (*others, *(part.training for part in parts))) not in self._objections:
            try:
                found = objection_to_tiles(partial(_on_zeros, block, x), parts, x.device)
            except MixesTokens:
                found = _MIXES
            self._objections[key] = found
        return self._objections[key]


def _on_zeros(block: Callable[[Tensor], Any], x: Sharded, tokens: int, around: Any) -> None:
    """Runs the block, within the context manager ``around``, on so many tokens of each rank."""
    shard = x._shard.new_zeros(x._split.resized(x.shape, tokens))
    tile = _tile(shard, [tokens] * x._context.ranks.size, x)
    with around:
        _run_on(block, tile)


def _tile(piece: Tensor, share: list[int], x: Sharded) -> Sharded:
    outer = x._context
    if outer.cache.tiles is None:
        outer.cache.tiles = OpCache()
    context = replace(outer, length=sum(share), cache=outer.cache.tiles, tile_tokens=None)
    return wrap(piece.contiguous(), Split(x._split.dim, consecutive(share)), context, CONTIGUOUS)


def _in_tiles(block: Callable[[Tensor], Any], x: Sharded, size: int) -> Tensor:
    (dim, layout), outer = x._split, x._context
    count = -(-max(layout.sizes) // size)
    # For each tile, the tokens that each rank gives.
    shares = [[n * (i + 1) // count - n * i // count for n in layout.sizes] for i in range(count)]
    pieces = shard_of(x).split([share[outer.ranks.rank] for share in shares], dim)
    results = [_run_on(block, _tile(*pair, x)) for pair in zip(pieces, shares, strict=True)]
    dim = results[0]._split.dim
    return wrap(
        torch.cat(list(map(shard_of, results)), dim).contiguous(),
        Split(dim, layout),
        outer,
        CONTIGUOUS,
    )


def _run_on(block: Callable[[Tensor], Any], tile: Sharded) -> Sharded:
    context = tile._context
    context.is_token_wise = True
    try:
        result = (
            checkpoint(block, tile, use_reentrant=False) if torch.is_grad_enabled() else block(tile)
        )
    finally:
        context.is_token_wise = False
    if not isinstance(result, Sharded) or result._split.layout != tile._split.layout:
        raise MixesTokens
    return result
