"""`replay`: runs a workload on the default process group."""

import warnings

from dtensor_cp.replay._plan import ReplayPlan, default_sizes
from dtensor_cp.replay._result import Result
from dtensor_cp.replay._steps import ReplayOptions
from dtensor_cp.replay._topology import Topology
from dtensor_cp.replay._workload import Workload


def replay(
    workload: Workload,
    *,
    tp: int = 1,
    cp: int | None = None,
    ep: int = 1,
    pp: int | None = None,
    scale: float = 1.0,
    iterations: int | None = None,
    compute: str = "auto",
    overlap_backward: bool = False,
    check: bool = False,
    dry_run: bool = False,
    world_size: int | None = None,
) -> Result:
    """Runs a workload on the default process group. Every rank calls it, and gets the result.

    Under NCCL it uses the current GPU, and otherwise the CPU.

    Args:
        tp, cp, ep, pp: The parallel sizes; dp follows from the number of ranks. ``cp`` and ``pp``
            default to the workload's.
        scale: Multiplies message sizes.
        iterations: Stops after this many.
        compute: ``"auto"`` sleeps for a computation's time if it has one, and otherwise runs its
            GEMM. ``"gemm"`` prefers the GEMM, ``"sleep"`` insists on a time, and ``"skip"`` leaves
            computation out.
        overlap_backward: Leaves out all-reduces whose stage has "backward" in it, as AICB does
            when it takes them as hidden behind computation.
        check: Verifies what each message delivered.
        dry_run: Validates and sums up, with no process group.
        world_size: The ranks of a dry run. The default is ``tp * cp * ep * pp``.

    Raises:
        ValueError: On every rank, before any row runs, if the workload cannot run as asked.
        RuntimeError: On every rank, if ``check`` finds wrong values.

    >>> from dtensor_cp.replay import Row
    >>> workload = Workload([Row("all_reduce", "tp", 2**20), Row("all_reduce", "dp", 2**24)])
    >>> replay(workload, tp=2, dry_run=True, world_size=8).operations
    {'all_reduce': 2}
    """
    if not isinstance(workload, Workload):
        raise TypeError("replay takes a Workload. For a file, pass Workload.load(path).")
    cp, pp = default_sizes(workload, cp, pp)

    def make_plan(ranks: int) -> ReplayPlan:
        options = ReplayOptions(float(scale), iterations, compute, overlap_backward, check)
        return ReplayPlan(workload, Topology(ranks, tp, cp, ep, pp), options)

    if dry_run:
        plan = make_plan(tp * cp * ep * pp if world_size is None else world_size)
        if plan.warning:
            warnings.warn(plan.warning, stacklevel=2)
        return Result(plan, None)

    import torch.distributed as dist

    from dtensor_cp.replay import _runner, _world

    if not dist.is_initialized():
        raise RuntimeError(
            "replay needs a process group. Call torch.distributed.init_process_group first, "
            "pass dry_run=True, or run `dtensor-cp replay FILE`, which starts its own ranks."
        )
    try:
        if world_size not in (None, ranks := dist.get_world_size()):
            raise ValueError(f"world_size is {world_size}, but the job has {ranks}. Leave it out.")
        plan = make_plan(ranks)
    except ValueError as error:
        return _runner.run(error, _world.device_of())
    if plan.warning and dist.get_rank() == 0:
        warnings.warn(plan.warning, stacklevel=2)
    return _runner.run(plan, _world.device_of())
