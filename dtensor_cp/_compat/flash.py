"""FlashAttention's entry for sequences of different lengths."""

import torch

varlen_flash = torch.ops.aten._flash_attention_forward.default
varlen_flash_backward = torch.ops.aten._flash_attention_backward.default


def takes_windows(version: str | None) -> bool:
    """Before torch 2.13, its bridge to FlashAttention 4 may refuse a window in backward."""
    return version != "FA4" or torch.__version__ >= "2.13"
