"""What the scripts beside this one share."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from dtensor_cp._cli.bench import timing
from dtensor_cp.testing._launch.job import Job


def seconds(job: Job, work: Callable[[], Any]) -> float:
    """On the slowest rank."""
    job.barrier()
    return job.largest(timing.seconds(work, job.device))


def step(
    attend: Callable[..., Tensor], q: Tensor, k: Tensor, v: Tensor, grad: Tensor
) -> list[Tensor]:
    leaves = [tensor.detach().requires_grad_() for tensor in (q, k, v)]
    out = attend(*leaves)
    return [out, *torch.autograd.grad(out, leaves, grad)]
