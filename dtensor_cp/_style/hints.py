"""Choosing a batch's placement from what its call shows of the mask.

Every placement gives the same result, so a wrong guess costs only time. Hence nothing here raises.
"""

import operator
from collections.abc import Iterator, Mapping
from functools import reduce
from typing import Any

import torch
from torch import Tensor
from torch.nn.attention.flex_attention import BlockMask

from dtensor_cp._planning.plan import Plan, placement_for
from dtensor_cp._style.integration import Integration
from dtensor_cp._tensor.sharded import Sharded, replicate
from dtensor_cp.masks._builtin import Builtin
from dtensor_cp.masks._causal import Causal
from dtensor_cp.masks._documents import documents, documents_of
from dtensor_cp.masks._padding import Padding
from dtensor_cp.placements import ZigZagShard, _along, _Split

_POSITIONS = ("position_ids", "positions")
_CUMULATIVE_LENGTHS = ("cu_seqlens", "cu_seqlens_q", "cu_seq_lens_q", "cu_seq_lens")
_PADDING = ("attention_mask",)  # 0 at padding
_INVERTED_PADDING = ("key_padding_mask", "src_key_padding_mask", "tgt_key_padding_mask")


def leaves(name: str, value: Any) -> Iterator[tuple[str, Any]]:
    """The values inside an argument, each with its own key or else the argument's name."""
    if isinstance(value, Mapping):
        for key, item in value.items():
            yield from leaves(str(key), item)
    elif isinstance(value, (list, tuple)):
        for item in value:
            yield from leaves(name, item)
    else:
        yield name, value


class Hints:
    """Reads a call's plan, masks, positions and padding from its arguments."""

    def __init__(
        self,
        arguments: Mapping[str, Any],
        shape: torch.Size,
        dim: int,
        integrations: list[Integration],
    ) -> None:
        self._leaves = list(leaves("", arguments))
        self._length, self._integrations = shape[dim], integrations
        self._batch = next((size for i, size in enumerate(shape) if i != dim), 1)
        self._on_host: dict[str, Tensor] = {}
        self.named = dict(reversed(self._leaves))

    @property
    def plan(self) -> Plan | None:
        return next((value for _, value in self._leaves if isinstance(value, Plan)), None)

    def placement(self, dim: int, world_size: int) -> _Split:
        try:
            chosen: Any = placement_for(self._masks(), self._length, world_size)
        except (TypeError, ValueError):  # the hints are not what they seem
            return ZigZagShard(dim)
        return _along(chosen, dim)

    def document_start(self) -> tuple[int, int] | None:
        """A batch row and index at which positions restart, other than at padding."""
        positions, real = self._positions, self._real_tokens
        if positions is None:
            return None
        restarts = positions.diff() <= 0
        if real is not None and len(positions) in (1, len(real)):
            restarts = restarts & real[:, 1:] & real[:, :-1]
        found = restarts.nonzero()
        return (int(found[0, 0]), int(found[0, 1]) + 1) if len(found) else None

    @property
    def given_masks(self) -> list[Any]:
        return [value for _, value in self._leaves if self._is_mask(value)]

    def _masks(self) -> list[Any]:
        if given := self.given_masks:
            return given
        layers = next(filter(None, (one.layer_masks() for one in self._integrations)), [Causal()])
        real = self._real_tokens
        shared = [self._documents(), None if real is None or real.all() else Padding.of(real)]
        parts = ([mask for mask in (layer, *shared) if mask is not None] for layer in layers)
        return [reduce(operator.and_, masks) if masks else None for masks in parts]

    def _is_mask(self, value: Any) -> bool:
        if isinstance(value, BlockMask):
            return tuple(value.seq_lengths) == (self._length, self._length)
        return isinstance(value, Builtin)

    def _documents(self) -> Builtin | None:
        if not any(self.named.get(name) is not None for name in _POSITIONS + _CUMULATIVE_LENGTHS):
            return None
        if not all(one.keeps_documents_apart(self.named) for one in self._integrations):
            return None
        if self._positions is not None and self.document_start() is not None:
            return documents_of(self._positions.diff() != 1, causal=False)
        ends = self._tensor(_CUMULATIVE_LENGTHS)
        if ends is None or ends.ndim != 1 or len(ends) < 2 or ends[-1] != self._length:
            return None
        return documents(ends.diff(prepend=ends.new_zeros(1)), causal=False)

    @property
    def _positions(self) -> Tensor | None:
        return self._per_token(_POSITIONS)

    @property
    def _real_tokens(self) -> Tensor | None:
        kept, dropped = self._per_token(_PADDING), self._per_token(_INVERTED_PADDING)
        return kept != 0 if kept is not None else None if dropped is None else dropped == 0

    def _per_token(self, names: tuple[str, ...]) -> Tensor | None:
        """The first of these arguments as ``[batch, length]``, if it has an entry a token."""
        found = self._tensor(names)
        shapes = (self._length,), (1, self._length), (self._batch, self._length)
        fits = found is not None and found.numel() and found.shape in shapes
        return torch.atleast_2d(found) if fits else None

    def _tensor(self, names: tuple[str, ...]) -> Tensor | None:
        for name in names:
            value = self.named.get(name)
            if not (type(value) is Tensor or isinstance(value, Sharded)):
                continue
            if name not in self._on_host and value.ndim in (1, 2) and not value.is_meta:
                self._on_host[name] = replicate(value).detach().cpu()
            return self._on_host.get(name)
        return None
