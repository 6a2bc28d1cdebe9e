"""Set-ups that only the call stack gives away."""

import sys
import traceback

from torch import nn
from torch.distributed.tensor.parallel import parallelize_module


def is_pipeline_stage() -> bool:
    return _is_called_by("torch.distributed.pipelining")


def model_being_parallelized() -> nn.Module | None:
    """What the user gave `parallelize_module`, which tells a style of nothing but its own part."""
    frames = [f for f, _ in traceback.walk_stack(None) if f.f_code is parallelize_module.__code__]
    return frames[-1].f_locals.get("module") if frames else None


def refuse_shared_loss(fault: str) -> None:
    """A stage cannot tell the others what kind its loss is. See Note [Each rank's own loss]."""
    raise ValueError(
        f"This pipeline stage takes local shards, but {fault}. The stages that made them would get "
        "only a part of their parameters' gradients. Set use_local_output=True on every stage, and "
        "let each rank compute the loss of its own tokens."
    )


def _is_called_by(package: str) -> bool:
    if package not in sys.modules:
        return False
    callers = (frame.f_globals.get("__name__", "") for frame, _ in traceback.walk_stack(None))
    return any(f"{caller}.".startswith(f"{package}.") for caller in callers)
