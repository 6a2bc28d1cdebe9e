"""One layer of a sharded cache: this rank's pages, and which rank owns each position."""

import copy
from collections.abc import Callable, Mapping
from functools import lru_cache
from typing import Any

import torch
from torch import Tensor
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.tensor import DTensor

from dtensor_cp._core.collectives import Split
from dtensor_cp._core.layout import Layout, window, zigzag
from dtensor_cp._core.runs import as_index, runs_of
from dtensor_cp._decode.agreement import Agreement
from dtensor_cp._decode.checks import check_attention, check_keys, mesh_ranks, refuse_grad
from dtensor_cp._decode.pages import Pages
from dtensor_cp._decode.tree import finished
from dtensor_cp._kernels.interface import Scores
from dtensor_cp._kernels.merging import merged
from dtensor_cp._kernels.registry import decoded_state
from dtensor_cp._ops.attention import autocasted
from dtensor_cp._tensor.context import Context, LastOpCache, ranks_of
from dtensor_cp._tensor.placing import mixed_meshes
from dtensor_cp._tensor.sharded import Sharded, adopt, shard_as, shard_of, wrap
from dtensor_cp.placements import ZigZagShard

SEQ = 2


class Layer:
    """Holds the positions from ``start`` up to ``length``. All but the pages is alike on all ranks.

    A token that came in a sharded chunk stays where it was. Any other is on rank ``position % W``.
    """

    def __init__(self, mesh: DeviceMesh, symmetric_memory: bool, op_cache: LastOpCache) -> None:
        self.mesh, self.ranks, self._symmetric_memory = mesh, ranks_of(mesh), symmetric_memory
        self._op_cache = op_cache  # of all layers, which do the same to their keys in a step
        self.clear()

    def clear(self) -> None:
        self.start = self.length = 0
        self.pages: Pages | None = None
        self._chunks: list[tuple[int, Layout]] = []  # each with its first position

    def __deepcopy__(self, memo: dict[int, Any]) -> "Layer":
        copied = copy.copy(self)  # a process group cannot be copied
        with torch.inference_mode(False):
            copied.pages, copied._chunks = copy.deepcopy(self.pages, memo), list(self._chunks)
        return copied

    def append(self, k: Tensor, v: Tensor) -> None:
        k, v = self.adopted(k), self.adopted(v)
        self._check_new(k, v)
        count, ranks = k.size(SEQ), self.ranks
        splits = [tensor._split for tensor in (k, v) if isinstance(tensor, Sharded)]
        if splits:
            layouts = (split.layout.ascending for split in splits if split.dim == SEQ)
            layout = next(layouts, zigzag(count, ranks.size))
            k, v = (shard_as(t, Split(SEQ, layout), self.context(count)) for t in (k, v))
            offsets = as_index(layout.runs[ranks.rank])
            self._chunks.append((self.length, layout))
        else:
            own = slice((ranks.rank - self.length) % ranks.size, None, ranks.size)
            k, v, offsets = k[:, :, own], v[:, :, own], torch.arange(count, device="cpu")[own]
        if self.pages is None:
            self.pages = Pages(k, v)
        if len(offsets):
            self.pages.append(k, v, offsets + self.length)
        self.length += count

    def adopted(self, tensor: Tensor) -> Tensor:
        """The tensor as `attention` takes it: under autocast, keys may come wider than values."""
        if isinstance(tensor, DTensor) and tensor.device_mesh != self.mesh:
            raise mixed_meshes(self.mesh, tensor.device_mesh)
        return autocasted(adopt(tensor))

    def _check_new(self, k: Tensor, v: Tensor) -> None:
        check_keys(k, v)
        refuse_grad("ShardedKVCache", k, v)
        if self.pages is None:
            mesh_ranks(self.mesh, k)
        elif _kind(k, v) != _kind(*self.pages.sample):
            raise ValueError(
                "New keys and values must match the cached ones in batch, heads, both head sizes, "
                f"dtype and device. The cache has {_kind(*self.pages.sample)}, but they have "
                f"{_kind(k, v)}."
            )

    def filled(self) -> Pages:
        if self.pages is None:
            raise ValueError("This layer of the cache is empty. Append its keys and values first.")
        return self.pages

    def require(self, start: int) -> None:
        if start < self.start:
            raise ValueError(
                f"The keys from position {start} on are needed, but those before {self.start} have "
                "left the window and were evicted. Fill a new cache, or one without a window."
            )

    def keep(self, start: int, stop: int) -> None:
        start, stop = max(start, self.start), min(stop, self.length)
        if self.pages is None or (start, stop) == (self.start, self.length):
            return
        self.start, self.length = min(start, stop), stop
        self.pages.keep(self.start, stop)
        self._chunks = [
            (first, layout if first + layout.length <= stop else window(layout, 0, stop - first)[0])
            for first, layout in self._chunks
            if first < stop and first + layout.length > self.start
        ]

    def reorder(self, rows: Tensor) -> None:
        if self.pages is not None:
            self.pages.reorder(rows)

    def decode(
        self,
        q: Tensor,
        start: int,
        mask_at: Callable[[Tensor], Tensor | None],
        scores: Scores,
        sinks: Tensor | None,
        options: Mapping[str, object] = {},
        attention_mask: Tensor | None = None,
    ) -> Tensor:
        """Attends to the keys from ``start`` on. ``mask_at`` maps their positions to a mask.

        The last two arguments are only compared between the ranks.
        """
        self.require(start)
        check_attention(q, *self.filled().sample)
        refuse_grad("ShardedKVCache", q, sinks)
        parts = self.filled().parts(start)
        state = merged([decoded_state(q, k, v, mask_at(at), scores) for k, v, at in parts])
        options = {**options, "the cache's length": self.length, "the first key's position": start}
        tensors = {"sinks": sinks, "attention_mask": attention_mask}
        agreement = Agreement.of_decoding(q, parts[0][1], scores, options, tensors)
        return finished(state, self.ranks, agreement, sinks, self._symmetric_memory).to(q.dtype)

    def as_sharded(self, start: int) -> tuple[Sharded, Sharded]:
        """Copies of the keys and values from ``start`` on. Nothing travels."""
        return self.sharded_copy(start, True), self.sharded_copy(start, False)

    def sharded_copy(self, start: int, of_keys: bool) -> Sharded:
        """One of the two tensors of `as_sharded`."""
        self.require(start)
        layout = _layout_from(start, self.length, tuple(self._chunks), self.ranks.size)
        parts = [k if of_keys else v for k, v, _ in self.filled().parts(start)]
        split, context = Split(SEQ, layout), self.context(layout.length)
        self._op_cache.pass_on(split, context)
        return wrap(torch.cat(parts, SEQ), split, context)

    def context(self, length: int) -> Context:
        return Context(self.mesh, self.ranks, ZigZagShard(SEQ), length)


def decode_over_shards(
    q: Tensor,
    k: Any,
    v: Any,
    mask_at: Callable[[Tensor], Tensor | None],
    scores: Scores,
    sinks: Tensor | None,
) -> Tensor:
    """As `Layer.decode`, over sharded keys and values, such as those expanded from latent ones."""
    ranks, layout, keys, values = k._context.ranks, k._split.layout, shard_of(k), shard_of(v)
    check_attention(q, keys, values)
    mask = mask_at(as_index(layout.runs[ranks.rank], q.device))
    options = {"the number of keys": layout.length}
    agreement = Agreement.of_decoding(q, values, scores, options, {"sinks": sinks})
    state = decoded_state(q, keys, values, mask, scores)
    return finished(state, ranks, agreement, sinks).to(q.dtype)


@lru_cache(maxsize=4)  # all layers of a step ask for the same
def _layout_from(
    start: int, length: int, chunks: tuple[tuple[int, Layout], ...], world_size: int
) -> Layout:
    owners = torch.arange(length, device="cpu") % world_size
    for first, layout in chunks:
        for rank, runs in enumerate(layout.runs):
            owners[as_index(runs) + first] = rank
    held = ((owners[start:] == rank).nonzero().flatten() for rank in range(world_size))
    return Layout(map(runs_of, held))


def window_start(position: int, window: int | None) -> int:
    """The first key that a query at ``position`` sees."""
    return 0 if window is None else max(position - window + 1, 0)


def _kind(k: Tensor, v: Tensor) -> tuple[Any, ...]:
    return k.size(0), k.size(1), k.size(3), v.size(3), k.dtype, k.device
