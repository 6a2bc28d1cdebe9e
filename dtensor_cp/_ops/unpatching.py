"""Ops that only put patches back into an image, or cut them out. They run as reshapes."""

from collections.abc import Sequence
from functools import partial
from typing import Any

import torch
from torch import Tensor

from dtensor_cp._core.calls import functional, ops
from dtensor_cp._ops.views import on_meta
from dtensor_cp._ops.windows import per_dim
from dtensor_cp._tensor.rule_table import OpCall, Route, rule
from dtensor_cp._tensor.sharded import Sharded

_INTO_IMAGE = 0, 1, 4, 2, 5, 3  # from [batch, channels, *patch, *grid]
_INTO_PATCHES = 0, 1, 3, 5, 2, 4


def _rearranged(x: Tensor, parts: Sequence[int], order: Sequence[int], shape: Any) -> Tensor:
    # A clone, since the op's result never shares its input's memory.
    return x.reshape(-1, *parts).permute(*order).reshape(shape).clone()


@rule(ops("pixel_shuffle", torch))
def pixel_shuffle(call: OpCall, input: Sharded, upscale_factor: int) -> Route:
    shape = on_meta(call, input).shape
    parts = shape[-3], upscale_factor, upscale_factor, *input.shape[-2:]
    return partial(_rearranged, input, parts, _INTO_IMAGE, shape) if input.numel() else None


@rule(ops("pixel_unshuffle", torch))
def pixel_unshuffle(call: OpCall, input: Sharded, downscale_factor: int) -> Route:
    shape = on_meta(call, input).shape
    parts = input.size(-3), shape[-2], downscale_factor, shape[-1], downscale_factor
    return partial(_rearranged, input, parts, _INTO_PATCHES, shape) if input.numel() else None


@rule(functional("fold"))
def fold(
    call: OpCall,
    input: Sharded,
    output_size: Any,
    kernel_size: Any,
    dilation: Any = 1,
    padding: Any = 0,
    stride: Any = 1,
) -> Route:
    image, patch = per_dim(output_size, 2, 1), per_dim(kernel_size, 2, 1)
    gaps, pads = per_dim(dilation, 2, 1), per_dim(padding, 2, 0)
    if not (image and patch and gaps and pads and input.numel()):
        return None
    is_tiled = patch == per_dim(stride, 2, 1) and max(gaps) == 1 and not any(pads)
    if not is_tiled or image[0] % patch[0] or image[1] % patch[1]:
        return None
    shape = on_meta(call, input).shape
    parts = shape[-3], *patch, image[0] // patch[0], image[1] // patch[1]
    return partial(_rearranged, input, parts, _INTO_IMAGE, shape)
