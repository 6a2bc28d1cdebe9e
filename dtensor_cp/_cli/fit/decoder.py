"""A decoder like Llama, for a shape that comes from flags alone. It needs no other library."""

from collections.abc import Sequence

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.utils.checkpoint import checkpoint

from dtensor_cp import attention
from dtensor_cp.masks._builtin import Builtin
from dtensor_cp.replay._tracing.model import Model


class _Float32Norm(nn.Module):
    """RMSNorm as Transformers writes it, which keeps more for backward than torch's."""

    def __init__(self, size: int) -> None:
        super().__init__()
        self.weight = nn.Parameter(torch.ones(size))

    def forward(self, x: Tensor) -> Tensor:
        wide = x.float()
        wide = wide * (wide.pow(2).mean(-1, keepdim=True) + 1e-6).rsqrt()
        return self.weight * wide.to(x.dtype)


class _SwiGLU(nn.Module):
    def __init__(self, shape: Model) -> None:
        super().__init__()
        self.gate = nn.Linear(shape.hidden, shape.intermediate, bias=False)
        self.up = nn.Linear(shape.hidden, shape.intermediate, bias=False)
        self.down = nn.Linear(shape.intermediate, shape.hidden, bias=False)

    def forward(self, x: Tensor) -> Tensor:
        return self.down(F.silu(self.gate(x)) * self.up(x))


def _rotated(x: Tensor, cos: Tensor, sin: Tensor) -> Tensor:
    first, second = x.chunk(2, -1)
    return x * cos + torch.cat([-second, first], -1) * sin


class _DecoderLayer(nn.Module):
    def __init__(self, shape: Model) -> None:
        super().__init__()
        self.head_dim, hidden = shape.head_dim, shape.hidden
        queries, keys = shape.heads * shape.head_dim, shape.kv_heads * shape.head_dim
        self.q, self.k, self.v = (nn.Linear(hidden, n, bias=False) for n in (queries, keys, keys))
        self.out, self.mlp = nn.Linear(queries, hidden, bias=False), _SwiGLU(shape)
        self.attention_norm, self.mlp_norm = _Float32Norm(hidden), _Float32Norm(hidden)

    def attend(self, x: Tensor, cos: Tensor, sin: Tensor, mask: Builtin) -> Tensor:
        q, k, v = (
            project(x).unflatten(2, (-1, self.head_dim)).transpose(1, 2)
            for project in (self.q, self.k, self.v)
        )
        q, k = _rotated(q, cos, sin), _rotated(k, cos, sin)
        return self.out(attention(q, k, v, mask).transpose(1, 2).flatten(2))

    def forward(self, x: Tensor, cos: Tensor, sin: Tensor, mask: Builtin) -> Tensor:
        x = x + self.attend(self.attention_norm(x), cos, sin, mask)
        return x + self.mlp(self.mlp_norm(x))


class LlamaLike(nn.Module):
    def __init__(self, shape: Model) -> None:
        super().__init__()
        self.head_dim, self.embedding = shape.head_dim, nn.Embedding(shape.vocab, shape.hidden)
        self.layers = nn.ModuleList(_DecoderLayer(shape) for _ in range(shape.layers))
        self.norm = _Float32Norm(shape.hidden)
        self.head = nn.Linear(shape.hidden, shape.vocab, bias=False)
        if shape.tied:
            self.head.weight = self.embedding.weight

    def forward(self, ids: Tensor, masks: Sequence[Builtin], checkpointing: bool) -> Tensor:
        """The loss. Only its memory means anything."""
        x = self.embedding(ids)
        angles = x.detach()[:1, None, :, :1] * x.new_empty(self.head_dim)
        cos, sin = angles.cos(), angles.sin()
        for layer, mask in zip(self.layers, masks, strict=False):
            inputs = x, cos, sin, mask
            x = checkpoint(layer, *inputs, use_reentrant=False) if checkpointing else layer(*inputs)
        return F.cross_entropy(self.head(self.norm(x)).float().flatten(0, 1), ids.flatten())
