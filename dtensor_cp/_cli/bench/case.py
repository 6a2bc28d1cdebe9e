"""One attention problem: its tensors, its size, and the right answer at some of its rows."""

import math
from dataclasses import dataclass
from functools import cached_property
from itertools import accumulate, cycle, pairwise, takewhile
from typing import Any, NamedTuple

import torch
from torch import Tensor

from dtensor_cp import Plan, masks, plan
from dtensor_cp._cli.bench.settings import CaseText
from dtensor_cp._cli.mask_syntax import PACKED, ParsedMask
from dtensor_cp._planning.profile import Profile
from dtensor_cp.masks._base import Kind, Tile

_CHECKED_ROWS = 48
_BACKWARD = 2.5  # five matrix products, for the forward's two


class Tensors(NamedTuple):
    """Attention's inputs and its output's gradient, each ``[batch, heads, seq, head_dim]``."""

    q: Tensor
    k: Tensor
    v: Tensor
    grad_out: Tensor


class WrongResult(Exception):
    """A result differs from the reference, so its time would mean nothing."""


@dataclass(frozen=True)
class AttentionCase:
    text: CaseText
    device: torch.device

    @cached_property
    def mask(self) -> Any:
        """``packed`` repeats a fixed list of documents until the sequence is full."""
        if self.text.mask != "packed":
            return ParsedMask(self.text.mask).mask
        length = self.text.seq_len
        starts = takewhile(lambda start: start < length, accumulate(cycle(PACKED), initial=0))
        return masks.documents([stop - start for start, stop in pairwise([*starts, length])])

    @property
    def dtype(self) -> torch.dtype:
        return getattr(torch, self.text.dtype)

    @property
    def tiles(self) -> tuple[Tile, ...]:
        return self.mask.tiles(self.text.seq_len, self.text.seq_len)

    @property
    def documents(self) -> list[int] | None:
        """The documents' lengths, if the mask is only causal documents. Causal counts as one."""
        ends = [0]
        for rows, keys, kind, diagonal, batch in sorted(self.tiles, key=lambda tile: tile.rows):
            is_triangle = kind is Kind.CAUSAL and not diagonal
            is_token = kind is Kind.FULL and rows[1] - rows[0] == 1
            if not (is_triangle or is_token) or (rows, rows[0], batch) != (keys, ends[-1], None):
                return None
            ends.append(rows[1])
        return torch.tensor(ends).diff().tolist() if ends[-1] == self.text.seq_len else None

    def plan(self, ranks: int, strategy: str, profile: Profile) -> Plan:
        text = self.text
        return plan(
            self.mask,
            text.seq_len,
            ranks,
            strategy=strategy,
            profile=profile,
            batch=text.batch,
            heads=text.heads,
            kv_heads=text.kv_heads,
            head_dim=text.head_dim,
            dtype=self.dtype,
        )

    @cached_property
    def flops(self) -> float:
        """The floating-point operations of the visible pairs, forward plus backward."""
        text = self.text
        pairs = plan(self.mask, text.seq_len, 1).work[0] * text.batch / (self.mask.batch_size or 1)
        return 4 * text.head_dim * text.heads * pairs * (1 + _BACKWARD)

    @cached_property
    def tensors(self) -> Tensors:
        """Random inputs, the same on every rank, with the strides of a model's projections."""
        text, generator = self.text, torch.Generator(self.device).manual_seed(0)
        options: dict[str, Any] = {"dtype": self.dtype, "device": self.device}
        shapes = (
            (text.batch, text.seq_len, heads, text.head_dim)
            for heads in (text.heads, text.kv_heads, text.kv_heads, text.heads)
        )
        made = (torch.randn(shape, generator=generator, **options) for shape in shapes)
        return Tensors._make(tensor.transpose(1, 2) for tensor in made)

    def visible(self, rows: Tensor, keys: Tensor) -> Tensor:
        """The dense mask of some rows and keys, as ``[batch or 1, 1, rows, keys]``."""
        batches = torch.arange(self.mask.batch_size or 1, device=self.device).view(-1, 1, 1, 1)
        seen = self.mask(batches, 0, rows.to(self.device)[:, None], keys.to(self.device))
        return seen.expand(len(batches), 1, len(rows), len(keys))


def at(tensor: Tensor, positions: Tensor) -> Tensor:
    """A copy of some tokens, in the same memory order."""
    return tensor.transpose(1, 2)[:, positions.to(tensor.device)].transpose(1, 2)


class Probe:
    """The definition of attention in fp64, at a few rows.

    The output's gradient is zero at the other rows, so all three gradients are known everywhere.
    """

    def __init__(self, case: AttentionCase, among: Tensor, heads: slice = slice(None)) -> None:
        picks = torch.linspace(0, len(among) - 1, min(_CHECKED_ROWS, len(among))).long()
        rows, self._tolerance = among[picks].to(case.device), tolerance_of(case.dtype)
        q, k, v, grad_out = case.tensors
        self._checked = torch.zeros_like(q[:1, :, :, :1], dtype=torch.bool)
        self._checked[:, heads, rows] = True
        self.tensors = Tensors(q, k, v, grad_out * self._checked)
        self._expected = [torch.zeros_like(t) for t in (q, q, k, v)]
        visible = case.visible(rows, torch.arange(k.size(2)))
        keys = visible.flatten(0, 2).any(0).nonzero()[:, 0]  # the others have no gradient
        hidden = ~visible[..., keys]
        group = q.size(1) // k.size(1)
        for head in range(k.size(1)):
            of_q, of_k = (
                (slice(None), slice(head * group, (head + 1) * group), rows),
                (slice(None), slice(head, head + 1), keys),
            )
            q_h, k_h, v_h = leaves = [
                t.double().requires_grad_() for t in (q[of_q], k[of_k], v[of_k])
            ]
            scores = (q_h @ k_h.mT / math.sqrt(q.size(3))).masked_fill(hidden, -math.inf)
            out = scores.softmax(-1) @ v_h
            grads = torch.autograd.grad(out, leaves, self.tensors.grad_out[of_q].double())
            places = of_q, of_q, of_k, of_k
            for full, place, part in zip(self._expected, places, (out, *grads), strict=True):
                full[place] = part.detach().to(full.dtype)
        self._expected[0] *= self._checked

    def error(self, results: list[Tensor], positions: Tensor) -> float:
        """The largest error of the output and any gradients at ``positions``, in tolerances."""
        errors = [0.0]
        results = [results[0].detach() * at(self._checked, positions), *results[1:]]
        for actual, full in zip(results if len(positions) else [], self._expected, strict=False):
            difference = (actual.float() - at(full, positions)).nan_to_num(math.inf).abs().max()
            errors.append(float(difference) / (self._tolerance * float(full.abs().max()) + 1e-6))
        return max(errors)


def tolerance_of(dtype: torch.dtype) -> float:
    """The error that rounding may cause, as a share of the largest value."""
    return {torch.float16: 5e-3, torch.bfloat16: 4e-2}.get(dtype, 1e-4)


def require_right(error: float) -> None:
    if error > 1:
        raise WrongResult(f"its result differs from the reference, by {error:.3g} tolerances")
