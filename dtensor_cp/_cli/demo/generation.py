"""Greedy generation after the training steps: on rank 0 alone, and then on all ranks."""

from dataclasses import dataclass
from itertools import pairwise
from statistics import median
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from dtensor_cp import ShardedKVCache
from dtensor_cp._cli.models.transformer import Transformer
from dtensor_cp.testing._launch.job import now


@dataclass(frozen=True)
class Generated:
    tokens: list[int]
    logits: Tensor  # a row for each token
    token_seconds: float  # the median, after the first token
    cache_bytes: int


class PlainKVCache:
    """What one process has in place of a `ShardedKVCache`. For a prompt, then single tokens."""

    def __init__(self) -> None:
        self._layers: dict[int, tuple[Tensor, Tensor]] = {}

    @property
    def nbytes(self) -> int:
        return sum(k.nbytes + v.nbytes for k, v in self._layers.values())

    def length(self) -> int:
        return self._layers[0][0].size(2) if self._layers else 0

    def append(self, k: Tensor, v: Tensor, layer: int) -> None:
        old_k, old_v = self._layers.get(layer, (k[:, :, :0], v[:, :, :0]))
        self._layers[layer] = torch.cat([old_k, k], 2), torch.cat([old_v, v], 2)

    def attend(self, q: Tensor, layer: int) -> Tensor:
        k, v = self._layers[layer]
        return F.scaled_dot_product_attention(q, k, v, is_causal=q.size(2) > 1, enable_gqa=True)


@torch.no_grad()
def generate(model: nn.Module, prompt: Tensor, count: int, mesh: Any = None) -> Generated:
    """``count`` greedy tokens, timed. ``mesh`` is the one that the model is parallelized on."""
    times = []

    def clock(input_ids: Tensor, scores: Tensor) -> Tensor:
        times.append(now(scores.device))
        return scores

    if isinstance(model, Transformer):
        cache = PlainKVCache() if mesh is None else ShardedKVCache(mesh)
        logits: list[Tensor] = []
        tokens = prompt
        for _ in range(count):
            logits.append(clock(tokens, model(tokens, cache)[:, -1]))
            tokens = logits[-1].argmax(1, keepdim=True)
        chosen, cache_bytes = torch.cat(logits).argmax(1), cache.nbytes
    else:
        out = model.generate(  # type: ignore[operator]
            prompt,
            attention_mask=torch.ones_like(prompt),
            do_sample=False,
            num_beams=1,
            min_new_tokens=count,
            max_new_tokens=count,
            logits_processor=[clock],
            return_dict_in_generate=True,
            output_logits=True,
        )
        logits, chosen = list(out.logits), out.sequences[0, prompt.size(1) :]
        caches = (value for value in out.values() if hasattr(value, "layers"))
        cache_bytes = sum(_bytes_of(layer) for cache in caches for layer in cache.layers)
    seconds = median([after - before for before, after in pairwise(times)] or [float("nan")])
    return Generated(chosen.tolist(), torch.cat(logits), seconds, cache_bytes)


def _bytes_of(layer: Any) -> int:
    if hasattr(layer, "nbytes"):
        return layer.nbytes
    tensors = (getattr(layer, name, None) for name in ("keys", "values"))
    held = (t.to_local() if hasattr(t, "to_local") else t for t in tensors if t is not None)
    return sum(tensor.nbytes for tensor in held)
