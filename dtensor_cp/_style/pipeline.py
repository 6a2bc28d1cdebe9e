"""A stage of a pipeline cannot see how the others are styled. See Note [Each rank's own loss]."""

import sys
import traceback

_PIPELINING = "torch.distributed.pipelining"


def refuse_if_pipeline_stage(world_size: int) -> None:
    """For a module that takes local shards with gradients, and leads to a shared loss."""
    if _PIPELINING not in sys.modules:
        return
    callers = (frame.f_globals.get("__name__", "") for frame, _ in traceback.walk_stack(None))
    if any(caller.startswith(_PIPELINING) for caller in callers):
        raise ValueError(
            "This pipeline stage takes local shards, but lacks use_local_output=True. The stages "
            f"that made them would get 1/{world_size} of their parameters' gradients. "
            "Set it on every stage, and let each rank compute the loss of its own tokens."
        )
