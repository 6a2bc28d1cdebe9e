"""Switching the style off for a while."""

from collections.abc import Iterator
from contextlib import contextmanager

from torch import nn

from dtensor_cp._style.boundary import Boundary


@contextmanager
def no_context_parallel(module: nn.Module) -> Iterator[None]:
    """Runs ``module`` as if `ContextParallel` had not been applied to it or to its submodules.

    Inputs and outputs are plain, whole tensors, and the style starts no collective. So ranks may
    pass different batches, or one rank may run alone. Gradients are each rank's own.

    If a checkpoint wraps a styled module, run backward in the block too: it calls the module again.

    Args:
        module: The styled module, or one around it, such as its DDP wrapper.

    Example::

        with no_context_parallel(model):
            if rank == 0:
                print(model.generate(prompt))
    """
    boundaries = Boundary.within(module)
    if not boundaries:
        raise ValueError(
            f"Neither {type(module).__name__} nor any of its submodules is context-parallel. Pass "
            "the module that ContextParallel was applied to, or one around it."
        )
    before = [boundary.enabled for boundary in boundaries]
    for boundary in boundaries:
        boundary.enabled = False
    try:
        yield
    finally:
        for boundary, enabled in zip(boundaries, before, strict=True):
            boundary.enabled = enabled
