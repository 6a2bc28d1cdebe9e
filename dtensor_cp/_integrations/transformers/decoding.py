"""Attention in a decoding step, which every rank runs whole, but for the keys that it holds."""

import math
import warnings
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn

from dtensor_cp import _compat
from dtensor_cp._compat.stand_ins import no_torch_function
from dtensor_cp._core.trees import map_tensors
from dtensor_cp._decode.layer import SEQ, Layer
from dtensor_cp._integrations.transformers.lazy import LazyMask
from dtensor_cp._integrations.transformers.recognition import as_plain_attention
from dtensor_cp._kernels.interface import Scores
from dtensor_cp._ops.attention import autocasted
from dtensor_cp._tensor.context import GatherWarning
from dtensor_cp._tensor.sharded import replicate


class CachedTensor(Tensor):
    """Looks like all of a layer's keys, or values. They are gathered only if an op reads them.

    So a model that works on its cache's contents, or has attention code of its own, stays exact.
    """

    layer: Layer
    start: int
    is_keys: bool
    gathered: Tensor | None = None

    __torch_function__ = no_torch_function

    @classmethod
    def pair(cls, layer: Layer, start: int) -> tuple[Tensor, Tensor]:
        def stand_in(like: Tensor) -> Any:
            shape = *like.shape[:SEQ], layer.length - start, like.size(3)
            return _compat.new_wrapper(cls, shape, None, like.dtype, like.device)

        k, v = map(stand_in, layer.filled().sample)
        for tensor in (k, v):
            tensor.layer, tensor.start, tensor.is_keys = layer, start, tensor is k
        return k, v

    def whole(self) -> Tensor:
        if self.gathered is None:
            if self.layer.ranks.size > 1:
                warnings.warn(
                    "This model reads its cache outside an attention function that we know, so "
                    "every decoding step gathers the whole cache. The result is exact, but slow.",
                    GatherWarning,
                    stacklevel=2,
                )
            parts = self.layer.as_sharded(self.start)
            self.gathered = replicate(parts[0 if self.is_keys else 1])[:, :, : self.size(SEQ)]
        return self.gathered

    @classmethod
    def __torch_dispatch__(  # type: ignore[override]
        cls, func: Any, types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        return func(*map_tensors(_real, args), **map_tensors(_real, kwargs or {}))


def _real(tensor: Tensor) -> Tensor:
    return tensor.whole() if isinstance(tensor, CachedTensor) else tensor


@torch.compiler.disable
def decode(
    original: Callable[..., Any],
    module: nn.Module,
    q: Tensor,
    k: Tensor,
    v: Tensor,
    attention_mask: Any,
    **options: Any,
) -> Any:
    mask = attention_mask.built() if isinstance(attention_mask, LazyMask) else attention_mask
    is_ours = isinstance(k, CachedTensor) and isinstance(v, CachedTensor) and _are_pair(k, v)
    if mask is None:  # Transformers leaves out a mask that hides nothing from one query
        is_ours = is_ours and q.size(SEQ) == 1
    else:
        is_ours = is_ours and type(mask) is Tensor and mask.ndim == 4
    kind = torch.bool if mask is None or not is_ours else mask.dtype
    is_ours = is_ours and not options.get("output_attentions")
    plain = as_plain_attention(original, module, (q, k, v, mask), options) if is_ours else None
    if plain is None or plain.dropout_p:
        return original(module, q, _real(k), _real(v), mask, **options)

    assert isinstance(k, CachedTensor)
    start, sinks, dtype = k.start, plain.sinks, autocasted(q).dtype
    q = replicate(q).to(k.dtype)
    if kind != torch.bool and sinks is None:
        q, mask = _without_swamped_rows(q, mask)

    def mask_at(positions: Tensor) -> Tensor | None:
        return None if mask is None else mask.index_select(3, positions - start)

    scores = Scores(plain.scale, plain.softcap)
    out = k.layer.decode(q, start, mask_at, scores, sinks)
    return out.to(dtype).transpose(1, 2).contiguous(), None


def _are_pair(k: CachedTensor, v: CachedTensor) -> bool:
    is_current = k.layer is v.layer and k.start + k.size(SEQ) == k.layer.length
    is_untouched = k.gathered is None and v.gathered is None
    return is_current and is_untouched and k.is_keys and not v.is_keys and k.dtype == v.dtype


def _without_swamped_rows(q: Tensor, mask: Tensor) -> tuple[Tensor, Tensor]:
    """Eager attention hides a key by adding the lowest finite number, which swamps its score.

    So a padded query that sees no key averages over all of them. See Note [Fully masked rows].
    """
    lowest = mask == torch.finfo(mask.dtype).min
    swamped = lowest.all(-1, keepdim=True)
    return q.masked_fill(swamped, 0), mask.masked_fill(lowest, -math.inf).masked_fill(swamped, 0)
