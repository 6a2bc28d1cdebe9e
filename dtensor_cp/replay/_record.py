"""Captures the collectives of a live run as a workload."""

import warnings
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import TYPE_CHECKING

from dtensor_cp.replay._merge import merged
from dtensor_cp.replay._workload import Workload

if TYPE_CHECKING:
    from torch.distributed.device_mesh import DeviceMesh


class Recording:
    """What `record` yields. Its ``workload`` is ready when the block has ended.

    Example::

        with record(mesh) as recording:
            for _ in range(2):
                dist.all_reduce(torch.ones(1000), group=mesh.get_group())
                recording.end_iteration()
        print(recording.workload)
    """

    def __init__(self, end_iteration: Callable[[], None]) -> None:
        self._end_iteration = end_iteration
        self._workload: Workload | None = None

    def end_iteration(self) -> None:
        """Closes an iteration. Without it, the whole block is one. Call it on every rank."""
        self._end_iteration()

    @property
    def workload(self) -> Workload:
        """The rows of all ranks, merged. Every rank has them once the block has ended."""
        if self._workload is None:
            raise RuntimeError("the workload is there only once the `record` block has ended.")
        return self._workload


@contextmanager
def record(mesh: "DeviceMesh") -> Iterator[Recording]:
    """Records the collectives on a 1-D ``mesh`` and its sub-groups, and the time between them.

    Every rank of the mesh enters the block. The mesh becomes the workload's cp group. Traffic that
    a workload cannot hold there is left out, with a warning, and its time counts as computation.

    Example::

        with record(mesh) as recording:
            model(input_ids=ids, labels=ids).loss.backward()
        if mesh.get_local_rank() == 0:
            recording.workload.save("step.csv")
    """
    import torch.distributed as dist

    from dtensor_cp._compat.watching import watching
    from dtensor_cp._core.failures import log_of
    from dtensor_cp.replay import _world
    from dtensor_cp.replay._recorder import Recorder

    if mesh.ndim != 1:
        raise ValueError(f"record takes a 1-D mesh, not {mesh.ndim}-D. Pass a slice: mesh['cp'].")
    group = mesh.get_group()
    if type(group) is not dist.ProcessGroup:
        raise ValueError(
            f"record cannot see the collectives of a {type(group).__name__}, which is written in "
            "Python. Record on gloo or NCCL."
        )
    device = _world.device_of(group)
    log_of(group)  # its collectives run once, and belong to no step
    recorder = Recorder(dist.get_process_group_ranks(group), device)
    recording = Recording(recorder.end_iteration)
    with watching(recorder):
        yield recording
    logs = _world.gather(recorder.finish(), device, group)
    recording._workload = Workload(merged(logs))
    if recorder.left_out:
        kinds = ", ".join(f"{count:,} of {kind}" for kind, count in recorder.left_out.items())
        warnings.warn(f"the recording leaves out these calls: {kinds}.", stacklevel=3)
