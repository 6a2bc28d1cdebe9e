"""Counts the multiply-adds that this thread's linear layers and convolutions really do."""

import torch
from torch.utils._python_dispatch import TorchDispatchMode

aten = torch.ops.aten


class LinearWork(TorchDispatchMode):
    def __init__(self):
        super().__init__()
        self.total = 0

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        result = func(*args, **kwargs or {})
        if func in (aten.mm.default, aten.addmm.default, aten.bmm.default):
            self.total += 0 if result.is_meta else result.numel() * args[-1].size(-2)
        elif func is aten.convolution.default:
            self.total += result.numel() * args[1].shape[1:].numel()
        return result
