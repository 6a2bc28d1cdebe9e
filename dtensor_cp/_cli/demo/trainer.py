"""One model's training step, timed or weighed. The same code serves one process and the ranks."""

import time
from itertools import chain

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from dtensor_cp._cli.demo.transformer import Transformer


class Trainer:
    def __init__(self, model: nn.Module, tokens: Tensor, positions: Tensor | None = None) -> None:
        self.model, self._tokens = model, tokens
        self._packing = {} if positions is None else {"position_ids": positions}
        self._is_built_in = isinstance(model, Transformer)
        # Pretrained weights need far smaller steps than random ones.
        self._optimizer = torch.optim.SGD(model.parameters(), lr=0.1 if self._is_built_in else 1e-3)

    def _loss(self) -> Tensor:
        tokens = self._tokens
        if self._is_built_in:
            return F.cross_entropy(self.model(tokens)[:, :-1].flatten(0, 1), tokens[0, 1:])
        return self.model(input_ids=tokens, labels=tokens, use_cache=False, **self._packing).loss

    def warm_up(self) -> int:
        """Runs forward and backward without an update, and returns the bytes of activations.

        Those are the storages that autograd saves for backward, each once, less the model's own.
        """
        saved: dict[int, torch.UntypedStorage] = {}  # held, so that no address is used twice

        def note(tensor: Tensor) -> Tensor:
            storage = tensor.untyped_storage()
            saved[storage.data_ptr()] = storage
            return tensor.detach()

        with torch.autograd.graph.saved_tensors_hooks(note, lambda tensor: tensor):
            loss = self._loss()
        for tensor in chain(self.model.parameters(), self.model.buffers()):
            saved.pop(tensor.untyped_storage().data_ptr(), None)
        size = sum(storage.nbytes() for storage in saved.values())
        saved.clear()
        loss.backward()
        return size

    def step(self) -> tuple[float, float]:
        """The loss and the seconds of forward, backward and update. The gradients stay."""
        self._optimizer.zero_grad()
        start = self._now()
        loss = self._loss()
        loss.backward()
        self._optimizer.step()
        return loss.item(), self._now() - start

    def _now(self) -> float:
        if self._tokens.is_cuda:
            torch.cuda.synchronize()
        return time.perf_counter()
