"""Small models that know nothing of context parallelism, and a dense reference for attention."""

import math

import torch
import torch.nn.functional as F
from torch import nn
from torch.utils.checkpoint import checkpoint

from tests.helpers.harness import randn


def dense_attention(q, k, v, mask=None, scale=None, modify=None):
    """``(out, lse)`` from the definition. A row with no visible key gives zeros and -inf."""
    k, v = (t.repeat_interleave(q.size(-3) // t.size(-3), -3) for t in (k, v))
    scores = q @ k.mT * (q.size(-1) ** -0.5 if scale is None else scale)
    if modify is not None:
        scores = modify(scores)
    if mask is not None:
        scores = scores.masked_fill(~mask, -math.inf) if mask.dtype == torch.bool else scores + mask
    empty = scores.isneginf().all(-1, keepdim=True)
    scores = scores.masked_fill(empty, 0)
    lse = scores.logsumexp(-1).masked_fill(empty.squeeze(-1), -math.inf)
    return scores.softmax(-1).masked_fill(empty, 0) @ v, lse


def causal_mask(q_len, k_len=None):
    return torch.ones(q_len, k_len or q_len, dtype=torch.bool).tril()


def initialized(module, dtype=torch.float64, seed=0):
    """Weights that do not depend on the default generator, which threads share."""
    with torch.no_grad():
        for i, parameter in enumerate(module.to(dtype).parameters()):
            parameter.copy_(
                randn(*parameter.shape, seed=100 * seed + i) / parameter.size(-1) ** 0.5
            )
    return module


def rotated(x):
    """Rotary embedding of [batch, seq, heads, head_dim], in the complex form."""
    steps = 10000.0 ** -torch.arange(0, 1, 2 / x.size(-1), dtype=x.dtype)
    angles = torch.outer(torch.arange(x.size(1), dtype=x.dtype), steps)
    turns = torch.polar(torch.ones_like(angles), angles)[:, None]
    pairs = torch.view_as_complex(x.reshape(*x.shape[:-1], -1, 2))
    return torch.view_as_real(pairs * turns).flatten(3)


def causal_sdpa(q, k, v):
    return F.scaled_dot_product_attention(q, k, v, is_causal=True, enable_gqa=True)


class Attention(nn.Module):
    def __init__(self, size=16, heads=4, kv_heads=2, head_dim=8, attend=causal_sdpa, rotary=True):
        super().__init__()
        self.head_dim, self.attend, self.rotary = head_dim, attend, rotary
        self.wq = nn.Linear(size, heads * head_dim, bias=False)
        self.wk = nn.Linear(size, kv_heads * head_dim, bias=False)
        self.wv = nn.Linear(size, kv_heads * head_dim, bias=False)
        self.wo = nn.Linear(heads * head_dim, size)

    def forward(self, x):
        batch, length, _ = x.shape
        q, k, v = (w(x).unflatten(-1, (-1, self.head_dim)) for w in (self.wq, self.wk, self.wv))
        if self.rotary:
            q, k = rotated(q), rotated(k)
        out = self.attend(q.transpose(1, 2), k.transpose(1, 2), v.transpose(1, 2))
        return self.wo(out.transpose(1, 2).contiguous().view(batch, length, -1))


class Block(nn.Module):
    def __init__(self, size=16, dropout=0.0, **attention):
        super().__init__()
        self.norm1, self.norm2 = nn.RMSNorm(size), nn.LayerNorm(size)
        self.attention = Attention(size, **attention)
        self.up, self.down = nn.Linear(size, 4 * size), nn.Linear(2 * size, size)
        self.dropout = nn.Dropout(dropout)

    def forward(self, x):
        x = x + self.dropout(self.attention(self.norm1(x)))
        gate, value = self.up(self.norm2(x)).unflatten(-1, (-1, 2)).unbind(-1)
        return x + self.down(F.silu(gate) * value)


class LanguageModel(nn.Module):
    """Tied embeddings, learned positions, and its own label shift."""

    def __init__(self, vocabulary=23, size=16, reentrant=None, **block):
        super().__init__()
        self.reentrant = reentrant  # None: no checkpointing
        self.embedding, self.positions = nn.Embedding(vocabulary, size), nn.Embedding(1000, size)
        self.blocks = nn.ModuleList(Block(size, **block) for _ in range(2))
        self.head = nn.Linear(size, vocabulary, bias=False)
        self.head.weight = self.embedding.weight

    def forward(self, ids, labels):
        x = self.embedding(ids) + self.positions(torch.arange(ids.size(1)))
        for block in self.blocks:
            plain = self.reentrant is None
            x = block(x) if plain else checkpoint(block, x, use_reentrant=self.reentrant)
        logits = self.head(x)
        loss = F.cross_entropy(
            logits[:, :-1].flatten(0, 1), labels[:, 1:].flatten(), reduction="sum"
        )
        return loss / labels.numel() + 0.01 * logits.logsumexp(-1).square().mean(), logits
