"""What the scripts beside this one share."""

import math
import random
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


def document_lengths(median: int, tokens: int, seed: int = 0, sigma: float = 1) -> list[int]:
    """Log-normal lengths that add up to ``tokens``."""
    generator, lengths = random.Random(seed), []
    while tokens:
        lengths.append(min(tokens, math.ceil(generator.lognormvariate(math.log(median), sigma))))
        tokens -= lengths[-1]
    return lengths
