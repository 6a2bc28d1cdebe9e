"""Counts the multiply-adds that this thread's linear layers and convolutions really do."""

from collections import Counter

import torch
from torch.utils._python_dispatch import TorchDispatchMode

aten = torch.ops.aten


class LinearWork(TorchDispatchMode):
    """With a model, it also keeps each weight's work, and the most rows that it was applied to."""

    def __init__(self, model=None):
        super().__init__()
        weights = model.named_parameters() if model is not None else ()
        self._names = {p.untyped_storage().data_ptr(): name for name, p in weights}
        self.total, self.by_weight, self.rows = 0, Counter(), Counter()

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        result = func(*args, **kwargs or {})
        if func in (aten.mm.default, aten.addmm.default, aten.bmm.default):
            self._add(result, args[-1], args[-1].size(-2), result.size(-1))
        elif func is aten.convolution.default:
            self._add(result, args[1], args[1].shape[1:].numel(), result.size(1))
        return result

    def _add(self, result, weight, inputs, outputs):
        if result.is_meta or not result.numel():
            return
        self.total += result.numel() * inputs
        if (name := self._names.get(weight.untyped_storage().data_ptr())) is not None:
            self.by_weight[name] += result.numel() * inputs
            self.rows[name] = max(self.rows[name], result.numel() // outputs)

    def share_of(self, whole, least_rows):
        """This work over that of one device, in the layers that get so many rows there."""
        names = [name for name, rows in whole.rows.items() if rows >= least_rows]
        return sum(map(self.by_weight.__getitem__, names)) / sum(whole.by_weight[n] for n in names)
