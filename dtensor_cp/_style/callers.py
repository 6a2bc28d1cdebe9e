"""Guards against set-ups that only the call stack gives away."""

import sys
import traceback
import warnings
from typing import Any

import torch


def refuse_if_pipeline_stage(world_size: int) -> None:
    """For a module that takes local shards with gradients, and leads to a shared loss.

    A stage cannot see how the others are styled. See Note [Each rank's own loss].
    """
    if _is_called_by("torch.distributed.pipelining"):
        raise ValueError(
            "This pipeline stage takes local shards, but lacks use_local_output=True. The stages "
            f"that made them would get 1/{world_size} of their parameters' gradients. "
            "Set it on every stage, and let each rank compute the loss of its own tokens."
        )


def warn_if_peft_bypasses(boundary: Any, *_: Any) -> None:
    """A hook for a styled model's body. Older PEFT calls the model's ``forward`` past its hooks."""
    if not torch.compiler.is_compiling() and boundary.is_idle and _is_called_by("peft"):
        warnings.warn(
            "PEFT wraps a model that has the ContextParallel style, and calls it in a way that "
            "skips the style: every rank computes the whole sequence. Call get_peft_model first, "
            "and apply the style to its result.",
            stacklevel=2,
        )


def _is_called_by(package: str) -> bool:
    if package not in sys.modules:
        return False
    callers = (frame.f_globals.get("__name__", "") for frame, _ in traceback.walk_stack(None))
    return any(f"{caller}.".startswith(f"{package}.") for caller in callers)
