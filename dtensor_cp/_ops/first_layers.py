"""The layers at which pixels, latents or sound become tokens. See Note [Where tokens begin]."""

import math
from collections.abc import Callable, Iterable, Sequence
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from dtensor_cp._core.calls import ops
from dtensor_cp._core.collectives import Split
from dtensor_cp._core.layout import tiled
from dtensor_cp._core.trees import map_tensors
from dtensor_cp._tensor.grids import FIRST_LAYERS, GridTensor, PatchTensor, TokenStart, settled
from dtensor_cp._tensor.views import resplit


def _first_layer(functions: Iterable[Any]) -> Callable[[Any], Any]:
    def register(layer: Any) -> Any:
        FIRST_LAYERS.update(dict.fromkeys(functions, layer))
        return layer

    return register


@_first_layer([F.linear])
def linear(func: Any, x: GridTensor, *args: Any, **kwargs: Any) -> Tensor | None:
    origin = x._origin
    if origin.entries is not None:
        return func(_beside_tokens(x), *args, **kwargs)
    if x.ndim > 3 and not origin.is_embedded and x.numel():  # [batch, *grid, features]
        tokens = origin.start.shard(x.flatten(1, -2), 1)
        return _patches(func(tokens, *args, **kwargs), x.shape[1:-1])
    return _on_sequence(func, x, *args, **kwargs)


@_first_layer(ops("layer_norm rms_norm", F, torch))
def norm(
    func: Any, x: GridTensor, normalized_shape: Sequence[int], *args: Any, **kwargs: Any
) -> Tensor | None:
    if len(normalized_shape) > 1 or x._origin.entries is not None:
        return None
    return _on_sequence(func, x, normalized_shape, *args, **kwargs)


def _on_sequence(func: Any, x: GridTensor, *args: Any, **kwargs: Any) -> Tensor | None:
    """Shards ``[batch, tokens, features]`` or ``[tokens, features]``, but not a pooled batch."""
    start = x._origin.start
    if x.ndim == 3 and x.size(0) > x.size(1) == start.batch:  # [tokens, batch, features]
        return func(start.shard(x, 0), *args, **kwargs)
    if x.ndim == 3 or (x.ndim == 2 and x.size(0) != start.batch):
        return func(start.shard(x, x.ndim - 2), *args, **kwargs)
    return None


def _beside_tokens(x: GridTensor) -> Tensor:
    """Shards the features of an input that has one entry for each token. Others become plain."""
    start, entries = x._origin.start, x._origin.entries
    layout = start.layouts.get(entries or 0)
    if layout is None or x.ndim < 2 or not x.size(-2) or x.size(-2) % layout.length:
        return settled(x)
    split = Split(x.ndim - 2, tiled(layout, x.size(-2) // layout.length, 1))
    return resplit(settled(x), split, start.context)


@_first_layer([F.embedding])
def embedding(func: Any, x: GridTensor, *args: Any, **kwargs: Any) -> Tensor | None:
    """Looks up a table for packed patches, by indices that have a row for each."""
    start, entries = x._origin.start, x._origin.entries
    if x.shape[:1] != (entries,) or entries not in start.layouts or start.batch is not None:
        return None
    return func(start.shard(x, 0), *args, **kwargs)


@_first_layer([F.scaled_dot_product_attention])
def attention(func: Any, query: GridTensor, *args: Any, **kwargs: Any) -> Tensor | None:
    """Attention whose projections were convolutions."""
    if query.ndim < 3 or query._origin.entries is not None:
        return None
    start = query._origin.start
    keys = [start.shard(t, t.ndim - 2) if isinstance(t, GridTensor) else t for t in args[:2]]
    args, kwargs = map_tensors(settled, (args[2:], kwargs))
    return func(start.shard(query, query.ndim - 2), *keys, *args, **kwargs)


@_first_layer([F.multi_head_attention_forward])
def multi_head_attention(func: Any, query: GridTensor, *args: Any, **kwargs: Any) -> Tensor | None:
    """``nn.MultiheadAttention`` passes the tokens first, whatever its ``batch_first``."""
    if query._origin.entries is not None:
        return None
    tokens = query._origin.start.shard(query, 0)
    args, kwargs = map_tensors(lambda t: tokens if t is query else settled(t), (args, kwargs))
    return func(tokens, *args, **kwargs)


@_first_layer(ops("conv1d conv2d conv3d", torch))
def convolution(
    func: Any,
    x: GridTensor,
    weight: Tensor,
    bias: Tensor | None = None,
    stride: Any = 1,
    padding: Any = 0,
    dilation: Any = 1,
    groups: int = 1,
) -> Tensor | None:
    origin, kernel = x._origin, weight.shape[2:]
    if origin.is_embedded or origin.entries is not None or x.ndim != weight.ndim or not x.numel():
        return None
    if x.size(1) != weight.size(1) * groups:
        return None
    if origin.start.keeps_images_whole and _splits_evenly(len(x), origin.start):
        return func(origin.start.shard(x, 0), weight, bias, stride, padding, dilation, groups)
    strides = _for_each(stride, len(kernel))
    is_unpadded = padding == "valid" or not any(_for_each(padding, len(kernel)))
    is_dense = groups == 1 and set(_for_each(dilation, len(kernel))) == {1}
    sizes = zip(kernel, strides, x.shape[2:], strict=False)
    if is_unpadded and is_dense and all(k <= min(step, size) for k, step, size in sizes):
        return _embed_patches(settled(x), weight, bias, strides, origin.start)
    if len(kernel) > 1:
        return None
    # Sound is a sequence already, and a convolution along it exchanges halos.
    return func(origin.start.shard(x, 2), weight, bias, stride, padding, dilation, groups)


def _splits_evenly(count: int, start: TokenStart) -> bool:
    """Whether no rank would get an eighth more than the mean."""
    size = start.context.ranks.size
    return 8 * size * -(-count // size) <= 9 * count


def _for_each(value: Any, count: int) -> tuple[Any, ...]:
    listed = tuple(value) if isinstance(value, (list, tuple)) else (value,)
    return listed * count if len(listed) == 1 else listed


def _embed_patches(
    x: Tensor, weight: Tensor, bias: Tensor | None, strides: Sequence[int], start: TokenStart
) -> Tensor:
    """A convolution whose windows do not overlap, as a linear layer on this rank's windows."""
    for dim, (size, step) in enumerate(zip(weight.shape[2:], strides, strict=True), start=2):
        x = x.unfold(dim, size, step)
    batch, grid = x.size(0), x.shape[2 : weight.ndim]
    rows = x.movedim(1, len(grid) + 1).reshape(batch, math.prod(grid), -1)
    if batch != start.batch and math.prod(grid) == 1:  # the caller has cut the patches out
        embedded = F.linear(start.shard(rows[:, 0], 0), weight.flatten(1), bias)
        return embedded[(..., *[None] * len(grid))]
    return _patches(F.linear(start.shard(rows, 1), weight.flatten(1), bias).transpose(1, 2), grid)


def _patches(tokens: Any, grid: Sequence[int]) -> Tensor:
    return tokens if len(grid) == 1 else PatchTensor(tokens, grid)
