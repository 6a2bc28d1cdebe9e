"""Times a model's training step and checks its gradients, in one process or on the ranks."""

from collections.abc import Callable
from copy import deepcopy
from dataclasses import dataclass, field, replace
from itertools import chain

import torch
import torch.distributed as dist
from torch import Tensor, nn

from dtensor_cp.testing._launch.job import Job, now


@dataclass
class Trainer:
    """Trains a model with SGD on one batch. Its methods work alike on a parallelized model."""

    model: nn.Module
    loss: Callable[..., Tensor]  # of the model
    learning_rate: float
    # By name, how other libraries split the model: from this trainer and a mesh to a new trainer.
    peers: dict[str, Callable[..., "Trainer"]] = field(default_factory=dict)

    def copy(self) -> "Trainer":
        return replace(self, model=deepcopy(self.model))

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
            loss = self.loss(self.model)
        for tensor in chain(self.model.parameters(), self.model.buffers()):
            saved.pop(tensor.untyped_storage().data_ptr(), None)
        size = sum(storage.nbytes() for storage in saved.values())
        saved.clear()
        loss.backward()
        return size

    def step(self) -> tuple[float, float]:
        """The loss and the seconds of forward, backward and update. The gradients stay."""
        optimizer = torch.optim.SGD(self.model.parameters(), self.learning_rate)
        optimizer.zero_grad()
        device = next(self.model.parameters()).device
        start = now(device)
        loss = self.loss(self.model)
        loss.backward()
        optimizer.step()
        return loss.item(), now(device) - start


def gradient_error(model: nn.Module, single: nn.Module, job: Job) -> float:
    """The largest difference of any rank's gradients from rank 0's ``single``, relative to it."""
    difference = largest = torch.zeros((), device=job.device)
    for ours, theirs in zip(model.parameters(), single.parameters(), strict=True):
        if not ours.numel():
            continue
        expected = _gradient(theirs).contiguous() if job.rank == 0 else ours.new_empty(ours.shape)
        dist.broadcast(expected, src=0)
        difference = difference.maximum((_gradient(ours) - expected).abs().max())
        largest = largest.maximum(expected.abs().max())
    return job.largest(relative(difference, largest))


def _gradient(parameter: Tensor) -> Tensor:
    return torch.zeros_like(parameter) if parameter.grad is None else parameter.grad


def relative(difference: Tensor, scale: Tensor) -> float:
    return 0.0 if difference == 0 else (difference / scale).item()
