"""The flash kernel's entry for documents of different lengths."""

import torch

varlen_flash = torch.ops.aten._flash_attention_forward.default
varlen_flash_backward = torch.ops.aten._flash_attention_backward.default
