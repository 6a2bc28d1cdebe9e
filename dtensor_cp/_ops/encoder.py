"""``nn.TransformerEncoder`` in inference, where one device drops the padded tokens.

It packs the others into a nested tensor, which cannot be sharded, and leaves zeros in their place.
"""

import functools
from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch import Tensor, nn

from dtensor_cp import _compat
from dtensor_cp._compat import patches
from dtensor_cp._tensor.sharded import Sharded, replicate


@patches.on_first_use
def install() -> None:
    """Wraps ``forward``: the encoder has no hook between its last layer and its norm."""
    stock: Any = nn.TransformerEncoder.forward
    if hasattr(stock, "_dtensor_cp_patch"):
        return
    route = functools.partial(_forward, stock)

    def forward(*args: Any, **kwargs: Any) -> Any:
        return route(*args, **kwargs)

    # TorchScript compiles the wrapped function's source, but with the wrapper's globals.
    wrapper: Any = functools.wraps(stock)(_compat.copy_of(forward, stock.__globals__))
    wrapper._dtensor_cp_patch = True
    nn.TransformerEncoder.forward = wrapper  # type: ignore[method-assign]


def _forward(
    stock: Callable[..., Tensor],
    encoder: Any,
    src: Tensor,
    mask: Tensor | None = None,
    src_key_padding_mask: Tensor | None = None,
    is_causal: bool | None = None,
) -> Tensor:
    padding = src_key_padding_mask
    may_drop = padding is not None and mask is None and not encoder.layers[0].training
    if not may_drop or torch.compiler.is_compiling() or not _is_split(encoder, src):
        return stock(encoder, src, mask, padding, is_causal)
    assert padding is not None
    dropped = _dropped_tokens(stock, encoder, src, replicate(padding))
    unpacked = _Altered(encoder, use_nested_tensor=False, norm=None)
    if dropped is None:
        out = stock(unpacked, src, None, padding, is_causal)
    else:
        out = stock(unpacked, src, None, dropped, is_causal).masked_fill(dropped[..., None], 0)
    return out if encoder.norm is None else encoder.norm(out)


def _is_split(encoder: nn.Module, src: Tensor) -> bool:
    styled = (getattr(part, "_inside_context_parallel", False) for part in encoder.modules())
    return isinstance(src, Sharded) or (any(styled) and not src.is_nested)


def _dropped_tokens(
    stock: Callable[..., Tensor], encoder: Any, src: Tensor, padding: Tensor
) -> Tensor | None:
    """Finds the tokens that torch would drop, by running the encoder without its layers."""
    ones = torch.ones(*src.shape[:-1], 1, dtype=src.dtype, device=src.device)
    ones.requires_grad_(src.requires_grad and torch.is_grad_enabled())
    hollow = _Altered(encoder, layers=_Skipped(encoder.layers), norm=None)
    out = stock(hollow, ones, None, padding)
    return None if out is ones else out.squeeze(-1) == 0


class _Altered:
    """Stands for a module, with some attributes replaced."""

    def __init__(self, module: nn.Module, **attributes: Any) -> None:
        self._module = module
        vars(self).update(attributes)

    def __getattr__(self, name: str) -> Any:
        return getattr(self._module, name)


class _Skipped(list[nn.Module]):
    """Layers that can be looked at by index, but that a loop does not run."""

    def __iter__(self) -> Iterator[nn.Module]:
        return iter(())
