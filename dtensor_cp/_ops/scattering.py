"""Ops that read or write at the indices that a tensor gives, or count tokens in bins."""

from functools import partial
from typing import Any

import torch
from torch import Tensor

from dtensor_cp._core.calls import ops
from dtensor_cp._core.collectives import Split, all_reduce
from dtensor_cp._core.layout import even_layout, taken
from dtensor_cp._core.uploads import sent_to
from dtensor_cp._ops.indexing import INDEX_DTYPES
from dtensor_cp._ops.tokens import in_range, take_tokens
from dtensor_cp._tensor import dispatch
from dtensor_cp._tensor.gathering import run_gathered
from dtensor_cp._tensor.grids import restart_tokens
from dtensor_cp._tensor.rule_table import (
    WIDEST_KEY,
    AlongTokens,
    LocalOp,
    OpCall,
    Route,
    axis,
    rule,
)
from dtensor_cp._tensor.sharded import Sharded, shard_as, shard_of
from dtensor_cp._tensor.views import check_writable, note_write, resplit


@rule(ops("index_select"))
def index_select(call: OpCall, input: Tensor, dim: int, index: Tensor) -> Route:
    along = axis(dim, input.ndim)
    if along is None or index.ndim != 1 or index.dtype not in INDEX_DTYPES or index is input:
        return None
    if not isinstance(input, Sharded):
        return call.local(call.sharded[0], along, checks_values=True)
    if along != input._split.dim:
        return call.local(input, checks_values=True)
    return lambda: take_tokens(input, in_range(index, input.size(along), 0))


@rule(ops("index_add index_add_ index_copy index_copy_"))
def index_write(
    call: OpCall, input: Tensor, dim: int, index: Tensor, source: Tensor, **options: Any
) -> Route:
    along = axis(dim, input.ndim)
    is_packing = call.name == "index_copy" and call.target is None and type(input) is Tensor
    if is_packing and isinstance(source, Sharded) and source._split.dim == along:
        split = Split(along, even_layout(input.size(along), source._context.ranks.size))
        return lambda: resplit(input, split, source._context).index_copy(dim, index, source)
    if along is None or not isinstance(input, Sharded) or index.dtype not in INDEX_DTYPES:
        return None
    expected = (*input.shape[:along], index.numel(), *input.shape[along + 1 :])
    if index.ndim != 1 or source.shape != expected or index is input or index is source:
        return None
    own = input._split.dim
    if along == own:
        return partial(_write_tokens, call.name, input, index, source, options)
    return call.local(
        input,
        cut=lambda tensor: None if tensor is index else own,
        target=input if call.target is input else None,
        checks_values=True,
    )


def _write_tokens(op: str, x: Any, index: Tensor, source: Tensor, options: Any) -> Tensor:
    """Writes at indices along the tokens. A source picked by the same index does not move."""
    (dim, layout), context = x._split, x._context
    kept, offsets = taken(layout, in_range(index, layout.length, 0), context.ranks.rank)
    x = x if op.endswith("_") else x.clone()
    check_writable(x)
    write = getattr(shard_of(x), op.rstrip("_") + "_")
    offsets = sent_to(x.device, offsets.to(index.dtype))
    write(dim, offsets, shard_as(source, Split(dim, kept), context), **options)
    note_write(x)
    return x


def _aligned_with_index(call: OpCall, input: Tensor, dim: Any, index: Tensor) -> Route:
    """A `LocalOp` for a gather or scatter along another dimension than the tokens."""
    along, target = axis(dim, input.ndim), call.target
    anchor = call.sharded[0] if target is None else target
    if along is None or not isinstance(anchor, Sharded) or along == anchor._split.dim:
        return None
    own, layout = anchor._split
    if any(t.ndim != input.ndim or t.size(own) != layout.length for t in call.tensors):
        return None
    return call.local(anchor, cut=lambda _: own, target=target, checks_values=True)


def _can_gather(input: Tensor, along: int | None, index: Tensor) -> bool:
    """Whether the shapes are valid, which torch does not check on an empty shard."""
    if along is None or index.ndim != input.ndim or index.dtype not in INDEX_DTYPES:
        return False
    return all(index.size(dim) <= input.size(dim) for dim in range(input.ndim) if dim != along)


@rule(ops("gather"))
def gather(
    call: OpCall, input: Tensor, dim: int, index: Tensor, *, sparse_grad: bool = False
) -> Route:
    along, anchor = axis(dim, input.ndim), call.sharded[0]
    if sparse_grad or call.target is not None or not _can_gather(input, along, index):
        return None
    own, layout = anchor._split
    if along == own and anchor is not input:
        return call.local(anchor, checks_values=True)
    if along == own:
        # Adding up the ranks' picks pays only while there are few of them.
        few = index.size(own) <= max(layout.length // layout.world_size, 1)
        pick = partial(_gather_tokens, anchor, index) if few else partial(run_gathered, call)
        return lambda: _as_kept_patches(pick(), anchor)
    if index.size(own) < input.size(own):  # the rest of the input is not read
        return lambda: input.narrow(own, 0, index.size(own)).gather(dim, index)
    return _aligned_with_index(call, input, dim, index)


def _as_kept_patches(picked: Tensor, x: Sharded) -> Tensor:
    """The patches that a masked autoencoder keeps are the sequence of its next layers."""
    call, is_sequence = x._context.call, picked.ndim == 3 and picked.size(1) > 1
    if call and call.takes_grid and is_sequence and type(picked) is Tensor and x._split.dim == 1:
        restart_tokens(picked, x._context)
    return picked


def _gather_tokens(x: Sharded, index: Tensor) -> Tensor:
    (dim, layout), ranks, shard = x._split, x._context.ranks, shard_of(x)
    owners, offsets = layout.locate(in_range(index, layout.length, 0))
    # The tokens of other ranks are read from a row of zeros.
    padded = torch.cat([shard, shard.new_zeros(x._split.resized(shard.shape, 1))], dim)
    offsets = offsets.where(owners == ranks.rank, shard.size(dim))
    return all_reduce(padded.gather(dim, sent_to(shard.device, offsets)), ranks)


@rule(ops("take_along_dim"))
def take_along_dim(call: OpCall, input: Tensor, indices: Tensor, dim: int | None = None) -> Route:
    return _aligned_with_index(call, input, dim, indices)


@rule(ops("scatter scatter_ scatter_reduce scatter_reduce_"))
def scatter(
    call: OpCall, input: Tensor, dim: int, index: Tensor, *args: Any, **kwargs: Any
) -> Route:
    return _aligned_with_index(call, input, dim, index)


@rule(ops("scatter_add scatter_add_"))
def scatter_add(call: OpCall, input: Tensor, dim: int, index: Tensor, src: Tensor) -> Route:
    if isinstance(index, Sharded) and not isinstance(input, Sharded) and input.ndim == 1:
        is_valid = index.ndim == 1 and index.dtype in INDEX_DTYPES and axis(dim, 1) == 0
        return _add_to_bins(call, input, 0, index, src) if is_valid else None
    along = axis(dim, input.ndim)
    if along is not None and _moves_whole_tokens(call, input, along, index, src):
        if isinstance(input, Sharded):
            return partial(_add_tokens, call, input, index, src)
        # An indexer collects its keys so. A buffer of all hidden states deserves the warning.
        if input.shape[along + 1 :].numel() <= WIDEST_KEY or input.size(along) < src.size(along):
            return _add_to_bins(call, input, along, index, src)
    return _aligned_with_index(call, input, dim, index)


@rule(ops("histc"))
def histc(call: OpCall, input: Sharded, bins: int = 100, min: Any = 0, max: Any = 0) -> Route:
    if not min < max:  # the range is then that of the values
        return None
    return LocalOp(
        torch.histc, (AlongTokens(input, input._split.dim), bins, min, max), {}, input, None
    )


@rule(ops("bincount"))
def bincount(call: OpCall, input: Tensor, weights: Any = None, minlength: int = 0) -> Route:
    is_integer = not (input.is_floating_point() or input.is_complex() or input.dtype == torch.bool)
    if weights is not None or input.ndim != 1 or not (is_integer and len(input) and minlength >= 0):
        return None

    def counted() -> Tensor:
        index = input.long()
        bins = torch.zeros(
            max(int(index.max()) + 1, minlength), dtype=torch.int64, device=index.device
        )
        return bins.scatter_add_(0, index, torch.ones_like(index))

    return counted


def _moves_whole_tokens(call: OpCall, x: Tensor, dim: int, index: Tensor, src: Tensor) -> bool:
    """Whether a scatter sends all features of a token to one place, as in dropping padding."""
    if not (isinstance(src, Sharded) or isinstance(x, Sharded)) or x.ndim != src.ndim:
        return False
    if any(t._split.dim != dim for t in call.sharded) or index.shape != src.shape:
        return False
    if src.shape != call.sharded[0]._split.resized(x.shape, src.size(dim)):
        return False
    if index.dtype not in INDEX_DTYPES or src.dtype != x.dtype:
        return False
    features = range(dim + 1, index.ndim)
    return src.numel() > 0 and all(index.size(d) == 1 or not index.stride(d) for d in features)


def _add_tokens(call: OpCall, x: Sharded, index: Tensor, src: Tensor) -> Tensor:
    """Only the tokens that change owner travel."""
    dim, layout = x._split
    first_feature: Any = ..., *[0] * (x.ndim - dim - 1)
    places = in_range(index[first_feature], layout.length, 0)
    places = places.reshape(-1, index.size(dim))
    rows = torch.arange(len(places), device=places.device)[:, None] * layout.length
    flat = x.flatten(0, dim).index_add(0, (places + rows).flatten(), src.flatten(0, dim))
    return x.copy_(flat.view(x.shape)) if call.target is x else flat.view(x.shape)


def _add_to_bins(call: OpCall, bins: Tensor, dim: int, index: Tensor, src: Tensor) -> Route:
    """``scatter_add`` of tokens into replicated ``bins``."""
    if src.shape != index.shape or src.dtype != bins.dtype or bins.dtype == torch.bool:
        return None

    def added() -> Tensor:
        args = torch.zeros_like(bins), dim, AlongTokens(index, dim), AlongTokens(src, dim)
        route = LocalOp(torch.scatter_add, args, {}, call.sharded[0], None, checks_values=True)
        sums = dispatch.run_local(call.name, route)
        return bins.add_(sums) if call.target is bins else bins + sums

    return added
