"""The keys of a top-k indexer in a cache. They stay sharded, as the latent keys beside them do."""

from typing import Any

import torch
from torch import Tensor

from dtensor_cp._core.collectives import Split
from dtensor_cp._core.layout import Layout, zigzag
from dtensor_cp._core.runs import as_index
from dtensor_cp._decode.layer import Layer
from dtensor_cp._tensor.sharded import Sharded, replicate, shard_as, shard_of, wrap

_BLOCK = 16  # new slots that go to one rank in a row, which keeps the layout short


class ShardedIndexerKeys:
    """Goes in front of Transformers' ``DynamicCompressedLayer``, whose other methods still do."""

    layer: Layer
    record_past: bool
    compressed_states: dict[str, Any]

    @torch.compiler.disable
    def update_compressed_states(
        self,
        states: Tensor,
        attention_mask: Tensor,
        query_length: int,
        group_size: int = 1,
        name: str = "indexer",
        tail: Any = None,
        groups: Any = None,
    ) -> Tensor:
        """All keys so far, ``[batch, slots, dim]``. ``attention_mask`` counts each row's tokens."""
        counts, old = replicate(attention_mask), self.compressed_states.pop(name, None)
        tail, groups = replicate(tail), replicate(groups) if self.record_past else None
        # With no keys on record, it only notes the tail.
        note = super().update_compressed_states  # type: ignore[misc]
        note(states, counts, query_length, group_size, name, tail, groups)
        if old is None:
            self.compressed_states[name] = self._placed(states)
            return states
        old = _grown(old, (counts.size(1) + group_size - 2) // group_size, self.layer)
        first = counts[:, -query_length - 1, None] // group_size
        self.compressed_states[name] = _written(old, first, replicate(states))
        return self.compressed_states[name]

    def _placed(self, keys: Tensor) -> Sharded:
        is_split = isinstance(keys, Sharded) and keys._split.dim == 1
        layout = keys._split.layout if is_split else zigzag(keys.size(1), self.layer.ranks.size)  # type: ignore[attr-defined]
        split, context = Split(1, layout), self.layer.context(layout.length)
        return wrap(shard_as(keys, split, context).contiguous(), split, context)


def _grown(keys: Sharded, slots: int, layer: Layer) -> Sharded:
    """``keys`` with zeros added, up to this many slots."""
    layout, ranks = keys._split.layout, layer.ranks
    if slots <= layout.length:
        return keys
    runs = [list(own) for own in layout.runs]
    for block in range(layout.length // _BLOCK, -(-slots // _BLOCK)):
        start, stop = max(block * _BLOCK, layout.length), min((block + 1) * _BLOCK, slots)
        runs[block % ranks.size].append((start, stop))
    grown = Layout(runs)
    added = grown.sizes[ranks.rank] - layout.sizes[ranks.rank]
    shard = torch.nn.functional.pad(shard_of(keys), (0, 0, 0, added))
    return wrap(shard, Split(1, grown), layer.context(slots))


def _written(keys: Sharded, first: Tensor, new: Tensor) -> Sharded:
    """``keys`` with each row's ``new`` ones from its slot ``first`` on. The host does not wait."""
    own = as_index(keys._split.layout.runs[keys._context.ranks.rank], keys.device)
    index, count = (own - first)[..., None], new.size(1)
    if count > 1:
        new = new.gather(1, index.clamp(0, count - 1).expand(-1, -1, new.size(2)))
    shard = torch.where((index >= 0) & (index < count), new.to(keys.dtype), shard_of(keys))
    return wrap(shard, keys._split, keys._context)
