"""Tells a language model's head from other linear layers, so that its logits can be deferred.

See Note [Deferred logits]. Either way the result is the same, so a wrong guess costs only memory.
"""

import math
from dataclasses import replace
from functools import partial
from typing import Any

from torch import Tensor

from dtensor_cp import _compat
from dtensor_cp._memory import recipes
from dtensor_cp._memory.deferred_ops import deferred_linear
from dtensor_cp._tensor.dispatch import run_local
from dtensor_cp._tensor.rule_table import LocalOp, Route
from dtensor_cp._tensor.sharded import Sharded

# Up to here, a rank's logits are too small to matter.
MIN_ELEMENTS = 2**22
MIN_VOCABULARY = 1024
# For a head unlike the largest embedding: no MLP is both this wide, and this many times its input.
_SURELY_WIDE, _SURELY_WIDER = 30_000, 8


def deferred_if_head(route: LocalOp | None, is_matmul: bool = False) -> Route:
    """``route`` is that of ``F.linear``, or of a product with a matrix."""
    if route is None or route.split is None or not isinstance(weight := route.args[1], Tensor):
        return route
    if weight.ndim != 2 or not _is_head(route.anchor, *weight.shape[:: -1 if is_matmul else 1]):
        return route
    if isinstance(weight, Sharded) or (
        len(route.args) > 2 and route.args[2].shape != weight.shape[:1]
    ):
        return route
    route.anchor._context.cache.head_widths.add(weight.size(int(is_matmul)))
    # Not a `LocalOp`, which torch.compile would take into its graph.
    func: Any = _deferred_matmul if is_matmul else deferred_linear
    return partial(run_local, "linear", replace(route, func=func))


def _deferred_matmul(input: Tensor, matrix: Tensor) -> Tensor:
    return deferred_linear(input, matrix.T)


def _is_head(input: Sharded, width: int, features: int) -> bool:
    dim, layout = input._split
    if (
        dim == input.ndim - 1
        or not input.is_floating_point()
        or width <= features
        or _compat.in_transform()
    ):
        return False
    rows = math.prod(input._split.resized(input.shape, max(layout.sizes))[:-1])
    # The copy of the weight, and its gradient, must take less than the logits would.
    if rows < max(2 * recipes.MIN_TILE_ROWS, features // 2) or rows * width < MIN_ELEMENTS:
        return False
    vocabulary = input._context.cache.vocabulary
    # One of the two may be padded, or have some special tokens more.
    if vocabulary >= MIN_VOCABULARY and abs(width - vocabulary) <= vocabulary // 64:
        return True
    return width >= _SURELY_WIDE and width > _SURELY_WIDER * features
