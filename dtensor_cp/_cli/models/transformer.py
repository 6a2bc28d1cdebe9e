"""The built-in model: an ordinary causal transformer over bytes, written for one device."""

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from dtensor_cp._cli.models.trainer import Trainer


def _rotated(x_BHSD: Tensor, angles_SD: Tensor) -> Tensor:
    first, second = x_BHSD.chunk(2, dim=-1)
    cos, sin = angles_SD.cos(), angles_SD.sin()
    return torch.cat([first * cos - second * sin, first * sin + second * cos], dim=-1)


class SelfAttention(nn.Module):
    def __init__(self, width: int, head_dim: int, kv_heads: int) -> None:
        super().__init__()
        self.head_dim = head_dim
        self.q = nn.Linear(width, width, bias=False)
        self.k = nn.Linear(width, kv_heads * head_dim, bias=False)
        self.v = nn.Linear(width, kv_heads * head_dim, bias=False)
        self.out = nn.Linear(width, width, bias=False)

    def forward(self, x: Tensor, angles: Tensor, cache: Any, layer: int) -> Tensor:
        batch, length, _ = x.shape
        q, k, v = (
            project(x).view(batch, length, -1, self.head_dim).transpose(1, 2)
            for project in (self.q, self.k, self.v)
        )
        q, k = _rotated(q, angles), _rotated(k, angles)
        if cache is None:
            mixed = F.scaled_dot_product_attention(q, k, v, is_causal=True, enable_gqa=True)
        else:
            cache.append(k, v, layer)
            mixed = cache.attend(q, layer)
        return self.out(mixed.transpose(1, 2).reshape(batch, length, -1))


class TransformerBlock(nn.Module):
    def __init__(self, width: int, head_dim: int, kv_heads: int) -> None:
        super().__init__()
        self.norm = nn.LayerNorm(width)
        self.attention = SelfAttention(width, head_dim, kv_heads)
        self.mlp = nn.Sequential(
            nn.LayerNorm(width), nn.Linear(width, 4 * width), nn.GELU(), nn.Linear(4 * width, width)
        )

    def forward(self, x: Tensor, angles: Tensor, cache: Any = None, layer: int = 0) -> Tensor:
        x = x + self.attention(self.norm(x), angles, cache, layer)
        return x + self.mlp(x)


class Transformer(nn.Module):
    def __init__(
        self, layers: int = 2, width: int = 256, head_dim: int = 64, kv_heads: int = 2
    ) -> None:
        super().__init__()
        self.head_dim = head_dim
        self.embedding = nn.Embedding(256, width)
        self.blocks = nn.ModuleList(
            TransformerBlock(width, head_dim, kv_heads) for _ in range(layers)
        )
        self.head = nn.Sequential(nn.LayerNorm(width), nn.Linear(width, 256))

    def forward(self, tokens: Tensor, cache: Any = None) -> Tensor:
        """Logits of the next byte, ``[batch, seq, 256]``. A cache holds the earlier tokens."""
        first = 0 if cache is None else cache.length()
        positions = torch.arange(first, first + tokens.size(1), device=tokens.device)
        exponents = torch.arange(0, self.head_dim, 2, device=tokens.device) / self.head_dim
        angles = positions[:, None] / 10_000**exponents
        x = self.embedding(tokens)
        for layer, block in enumerate(self.blocks):
            x = block(x, angles, cache, layer)
        return self.head(x)


def trainer(tokens: Tensor) -> Trainer:
    def loss(model: nn.Module) -> Tensor:
        return F.cross_entropy(model(tokens)[:, :-1].flatten(0, 1), tokens[0, 1:])

    return Trainer(Transformer(), loss, learning_rate=0.1)
