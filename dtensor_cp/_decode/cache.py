"""A cache of keys and values that is spread over the ranks."""

import copy
import operator
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.tensor import DTensor

from dtensor_cp._core.seeds import derive_seed
from dtensor_cp._decode.checks import check_attention, check_options, check_window, integers
from dtensor_cp._decode.layer import SEQ, Layer, window_start
from dtensor_cp._decode.tree import causal_mask
from dtensor_cp._kernels.interface import Scores
from dtensor_cp._ops.attention import attention
from dtensor_cp._tensor.context import LastOpCache, ranks_of
from dtensor_cp._tensor.sharded import Sharded, replicate
from dtensor_cp.masks._builtin import Builtin
from dtensor_cp.masks._causal import Causal
from dtensor_cp.masks._offset import Offset
from dtensor_cp.masks._padding import Padding
from dtensor_cp.masks._window import Window


class ShardedKVCache:
    """The keys and values of a model's layers, spread over the ranks of a 1-D mesh.

    Those of a context-parallel prefill stay on the rank that made them, under any placement. Later
    tokens go to the ranks in turn. Every rank must make the same calls, under ``torch.no_grad()``.
    A parallelized Transformers model takes it as its cache, in ``forward`` and in ``generate``.

    Args:
        mesh: The ranks.
        window: A query sees its own key and the ``window - 1`` before it, and `append` evicts older
            ones. One number for all layers, or a list with a number or None for each.
        symmetric_memory: As for `all_reduce_state`.

    Example::

        cache = ShardedKVCache(mesh)
        cache.append(k, v, layer=0)  # DTensors of the prompt, or a new token's plain tensors
        out = cache.attend(q, layer=0)
    """

    def __init__(
        self,
        mesh: DeviceMesh,
        *,
        window: int | Sequence[int | None] | None = None,
        symmetric_memory: bool = False,
    ) -> None:
        ranks_of(mesh)
        for size in window if isinstance(window, Sequence) else [window]:
            check_window(size)
        self._mesh, self._windows, self._symmetric_memory = mesh, window, symmetric_memory
        self._layers: dict[int, Layer] = {}
        self._op_cache = LastOpCache()
        self._order = 0  # a checksum of the calls of `reorder`

    def __deepcopy__(self, memo: dict[int, Any]) -> "ShardedKVCache":
        copied = copy.copy(self)
        copied._layers = copy.deepcopy(self._layers, memo)
        return copied

    def __repr__(self) -> str:
        return f"ShardedKVCache(length={self.length()}, nbytes={self.nbytes})"

    @property
    def nbytes(self) -> int:
        """The memory that this rank holds for keys and values, spare room included."""
        return sum(own.pages.nbytes for own in self._layers.values() if own.pages is not None)

    def length(self, layer: int = 0) -> int:
        """The tokens in the whole sequence so far, evicted ones included."""
        return self._layer(layer).length

    def tensors(self, layer: int = 0) -> tuple[DTensor, DTensor]:
        """Copies of the keys and values that are held, as DTensors. Nothing travels."""
        own = self._layer(layer)
        return own.as_sharded(own.start)  # type: ignore[return-value]

    @torch.compiler.disable
    def append(self, k: Tensor, v: Tensor, layer: int = 0) -> None:
        """Adds tokens at the end. Nothing travels, if DTensors are split alike along the sequence.

        Args:
            k: ``[batch, kv_heads, tokens, head_dim]``: a DTensor, or the same on each rank.
            v: ``[batch, kv_heads, tokens, value_dim]``, likewise.
            layer: The number of the layer.
        """
        own = self._layer(layer)
        start = window_start(own.length, self._window(layer))
        own.append(k, v)
        own.keep(start, own.length)

    @torch.compiler.disable
    def attend(
        self,
        q: Tensor,
        layer: int = 0,
        *,
        scale: float | None = None,
        softcap: float | None = None,
        sinks: Tensor | None = None,
        attention_mask: Tensor | None = None,
    ) -> Tensor:
        """Causal attention of the last tokens that were appended.

        Args:
            q: ``[batch, heads, queries, head_dim]``. A plain tensor, the same on each rank, is
                decoded and checked as by `tree_decode`. A DTensor, as for a chunk of prompt, goes
                to `attention`.
            layer: The number of the layer.
            scale: As for `tree_decode`, like ``softcap`` and ``sinks``.
            attention_mask: ``[batch, length]``, over the whole sequence, and 0 at padding.

        Returns:
            ``[batch, heads, queries, value_dim]``, placed like ``q``.
        """
        own, window = self._layer(layer), self._window(layer)
        q = own.adopted(q)
        check_attention(q, *own.filled().sample)
        check_options(q, window, softcap, sinks)
        queries = q.size(SEQ)
        if (first := own.length - queries) < 0:
            raise ValueError(
                f"There are {queries} queries, but the cache has only {own.length} tokens. Append "
                "their keys and values first."
            )
        start, real = window_start(first, window), _real_tokens(attention_mask, q, own.length)
        if isinstance(q, Sharded):
            mask: Builtin = Offset(
                Causal() if window is None else Window(window - 1), first - start
            )
            mask = mask if real is None else mask & Padding.of(real[:, start:])
            cap = softcap and (lambda score, *_: torch.tanh(score / softcap) * softcap)
            k, v = own.as_sharded(start)
            return attention(q, k, v, mask, score_mod=cap, scale=scale, sinks=sinks)

        def mask_at(positions: Tensor) -> Tensor | None:
            kept = None if real is None else real[:, None, None, positions]
            if queries == 1:
                return kept
            in_reach = causal_mask(first, queries, positions, window)
            return in_reach if kept is None else in_reach & kept

        options = {
            "layer": int(layer),
            "window": window,
            "the checksum of reorder's rows": self._order,
        }
        return own.decode(q, start, mask_at, Scores(scale, softcap), sinks, options, real)

    def crop(self, length: int) -> None:
        """Keeps the first ``length`` tokens in every layer. A negative number drops that many.

        With a window, it can go back as far as the start of the last `append`.
        """
        length = operator.index(length)
        stops = {
            number: min(length, own.length) if length >= 0 else max(own.length + length, 0)
            for number, own in self._layers.items()
        }
        for number, stop in stops.items():
            if stop:
                self._layers[number].require(window_start(stop, self._window(number)))
        for number, stop in stops.items():
            self._layers[number].keep(0, stop)

    def reorder(self, rows: Tensor | Sequence[int]) -> None:
        """Batch row i becomes what row ``rows[i]`` was, as for beams. The batch may change size."""
        index: Any = integers("rows", rows, (len(rows),))
        index = index.cpu()
        filled = [own.pages for own in self._layers.values() if own.pages is not None]
        for batch in {len(pages.sample[0]) for pages in filled}:
            if not ((index >= 0) & (index < batch)).all():
                raise ValueError(f"rows must lie from 0 to {batch - 1}, but is {index.tolist()}.")
        for pages in filled:
            pages.reorder(index)
        self._order = derive_seed(self._order, index.tolist())

    @property
    def _is_begun(self) -> bool:
        return any(own.length for own in self._layers.values())

    def _layer(self, layer: int) -> Layer:
        if layer not in self._layers:
            self._window(layer)
            self._layers[layer] = Layer(self._mesh, self._symmetric_memory, self._op_cache)
        return self._layers[layer]

    def _window(self, layer: int) -> int | None:
        if operator.index(layer) < 0:
            raise ValueError(f"Layers are numbered from 0 up, but layer is {layer}.")
        if not isinstance(self._windows, Sequence):
            return self._windows
        if layer >= len(self._windows):
            raise ValueError(
                f"window lists {len(self._windows)} layers, so there is no layer {layer}. Give an "
                "entry for each layer, None for one that sees all keys."
            )
        return self._windows[layer]


def _real_tokens(attention_mask: Tensor | None, q: Tensor, length: int) -> Tensor | None:
    if attention_mask is None:
        return None
    if attention_mask.shape != (q.size(0), length):
        raise ValueError(
            f"attention_mask must cover the whole sequence, in the shape {(q.size(0), length)}, "
            f"but has {tuple(attention_mask.shape)}."
        )
    return replicate(attention_mask).to(q.device, torch.bool)
