"""Measures the ranks at hand, and fits the cost model's profile to them."""

from typing import TYPE_CHECKING

from dtensor_cp.replay._result import Result

if TYPE_CHECKING:
    from dtensor_cp._planning.profile import Profile


def calibrate(result: Result | None = None) -> "Profile":
    """Measures the default process group. Every rank calls it, and gets the same profile.

    Replays give the speeds of the links and of matrix products. The attention kernel is timed with
    all ranks busy, in bf16 on a GPU and in fp32 on the CPU.

    Args:
        result: A replay on these ranks, to fit the links to in place of the built-in workload.

    Example::

        profile = calibrate()
        if dist.get_rank() == 0:
            profile.save("profile.json")
    """
    import torch.distributed as dist

    from dtensor_cp.replay._calibration.measure import measure

    if not (result is None or isinstance(result, Result)):
        raise TypeError("calibrate takes what replay returned, or nothing.")
    if not dist.is_initialized():
        raise RuntimeError(
            "calibrate needs a process group. Call torch.distributed.init_process_group first, or "
            "run `dtensor-cp calibrate`, which starts its own ranks."
        )
    return measure(result)
