"""Works out the split and the context of a new sharded tensor from its placement."""

from collections.abc import Sequence
from typing import Any

from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.tensor import Placement

from dtensor_cp._compat import patches
from dtensor_cp._core.collectives import Ranks, Split
from dtensor_cp._core.layout import consecutive
from dtensor_cp._tensor.context import Context, ranks_of
from dtensor_cp.placements import _layout_of, _OrderedShard, _Split


def mixed_meshes(ours: DeviceMesh, other: DeviceMesh) -> Exception:
    return NotImplementedError(
        f"A sequence sharded over {ours} met a DTensor on another mesh, {other}. Tensor-parallel "
        "layers must lie inside the module that has the ContextParallel style; for other "
        "tensors, use `.full_tensor()`."
    )


def placed(placement: Any, shape: Sequence[int], mesh: DeviceMesh) -> tuple[Split, Context]:
    """How ``placement`` splits a tensor of this global shape."""
    patches.install()
    ranks, dim = ranks_of(mesh), dim_of(placement, len(shape))
    layout = _layout_of(placement, shape[dim], ranks.size)
    return Split(dim, layout), Context(mesh, ranks, placement, shape[dim])


def placed_as_given(
    placement: Any, shapes: Sequence[Sequence[int]], mesh: DeviceMesh
) -> tuple[Split, Context]:
    """As `placed`, from the shapes of all ranks' shards. Under ``Shard`` they may be uneven."""
    dim = dim_of(placement, min(map(len, shapes)))
    sizes = [shape[dim] for shape in shapes]
    whole = (*shapes[0][:dim], sum(sizes), *shapes[0][dim + 1 :])
    split, context = placed(placement, whole, mesh)
    if not isinstance(placement, _OrderedShard):
        split = Split(dim, consecutive(sizes))
    for rank, shape in enumerate(shapes):
        check_shard_shape(shape, whole, split, rank, placement)
    return split, context


def dim_of(placement: _Split, ndim: int) -> int:
    if not -ndim <= placement.dim < ndim:
        raise ValueError(
            f"{placement!r} is out of range for a tensor of {ndim} dimensions. "
            "Give it the number of the sequence dimension."
        )
    return placement.dim % ndim


def check_source_rank(src_data_rank: int, ranks: Ranks) -> None:
    if not 0 <= src_data_rank < ranks.size:
        raise ValueError(
            f"src_data_rank={src_data_rank} is not a rank of this mesh. "
            f"Pass one from 0 to {ranks.size - 1}, or None to keep each rank's own values."
        )


def check_shard_shape(
    shape: Sequence[int], whole: Sequence[int], split: Split, rank: int, placement: Placement
) -> None:
    expected = split.resized(tuple(whole), split.layout.sizes[rank])
    if tuple(shape) != expected:
        raise ValueError(
            f"Rank {rank} has a shard of shape {tuple(shape)}, but {placement!r} gives it "
            f"{expected} of {tuple(whole)}. Cut each shard at the positions of "
            "`placement.indices`, and keep its other dimensions the same on all ranks."
        )
