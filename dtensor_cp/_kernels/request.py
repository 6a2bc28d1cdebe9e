"""All that the choice of a backend depends on, as a value that can key a cache."""

import threading
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager
from typing import NamedTuple

import torch
from torch.backends import cuda as settings

from dtensor_cp.masks._bands import ClosedForm
from dtensor_cp.masks._base import Kind, Tile
from dtensor_cp.masks._builtin import Builtin

_ROUND = 128  # tokens
_switching = threading.Lock()


class Hardware(NamedTuple):
    """What can run on the tensors' device."""

    native: bool = False  # our CPU kernels
    triton: bool = False
    capability: tuple[int, int] = (0, 0)
    # Whether torch's settings and its own checks allow these for such tensors.
    flash: bool = False
    cudnn: bool = False
    flash_version: str | None = None  # "FA3" or "FA4", if the user has activated one


HOPPER = Hardware(triton=True, capability=(9, 0), flash=True, cudnn=True)


class Request(NamedTuple):
    hardware: Hardware
    dtype: torch.dtype
    batch: int
    heads: int
    kv_heads: int
    head_dim: int
    value_dim: int
    builtin: Builtin | None = None  # the mask, if it is one of ours
    closed_form: ClosedForm | None = None
    recurs: bool = False  # whether later batches are likely to have the same shapes
    score_mod: bool = False
    dropout: bool = False
    learns: bool = False  # whether a bias or a captured tensor needs a gradient
    lse_has_gradient: bool = False
    positive_scale: bool = True

    @property
    def padded_head_dim(self) -> int:
        """The one head size at which FlashAttention and cuDNN take q, k and v."""
        size = max(self.head_dim, self.value_dim)
        return size + -size % 8

    @property
    def is_plain(self) -> bool:
        """Whether a tile that needs no mask is attention and nothing more."""
        return not (self.score_mod or self.dropout or self.learns)


def may_recur(tiles: Sequence[Tile]) -> bool:
    """Whether later batches are likely to have the shapes that these global tiles give.

    Documents and padding change with each batch, and so does a length that is not round. Counting
    calls would tell better, but a recomputation must run the kernels that its forward did.
    """
    if len(tiles) != 1 or tiles[0].kind is Kind.PARTIAL:
        return False
    return not any(edge % _ROUND for edge in (*tiles[0].rows, *tiles[0].keys))


@contextmanager
def switched_on_for_dropout(dropout_p: float) -> Iterator[None]:
    """With dropout, switches torch's kernels on while torch is asked about them.

    Each kernel drops other weights, and a recomputation often runs outside the forward's
    ``sdpa_kernel`` block.
    """
    with ExitStack() as restore:
        if dropout_p:
            restore.enter_context(_switching)
            restore.callback(settings.enable_flash_sdp, settings.flash_sdp_enabled())
            restore.callback(
                settings.enable_mem_efficient_sdp, settings.mem_efficient_sdp_enabled()
            )
            settings.enable_flash_sdp(True)
            settings.enable_mem_efficient_sdp(True)
        yield


def declined_by_fused_kernels(request: Request) -> str | None:
    """The reason why no GPU backend takes the call, or None."""
    if not request.hardware.triton:
        return "it needs Triton, and a GPU of compute capability 8.0 or more"
    if request.dtype not in (torch.float16, torch.bfloat16, torch.float32):
        return f"it takes no {request.dtype}"
    if max(request.head_dim, request.value_dim) > 256:
        return "it takes heads of up to 256"
    if request.learns:
        return "a bias or a captured tensor needs a gradient"
    return None


def declined_by_vendor_kernels(request: Request) -> str | None:
    """The reason why neither FlashAttention nor cuDNN takes the call, or None."""
    if reason := declined_by_fused_kernels(request):
        return reason
    if request.dtype == torch.float32:
        return "it takes only fp16 and bf16"
    if request.score_mod:
        return "it takes no score_mod"
    if request.lse_has_gradient:
        return "its backward takes no gradient of the lse"
    return None if request.positive_scale else "it needs a positive scale"
