"""Runs a function on ranks that are processes or threads, directly or as a pytest test.

Torch is imported late, because the command line loads this package before it parses its flags.
"""

from __future__ import annotations

import inspect
import threading
import time
from collections.abc import Callable
from contextlib import closing
from datetime import timedelta
from functools import wraps
from typing import TYPE_CHECKING, Any, TypeVar

from dtensor_cp.testing._launch.local import LocalRanks

if TYPE_CHECKING:
    from torch.distributed.device_mesh import DeviceMesh

T = TypeVar("T")

TIMEOUT = timedelta(minutes=5)
_GRACE_S = 5  # for threads to leave, once one has failed


def on_processes(
    world_size: int,
    function: Callable[[DeviceMesh], T],
    *,
    device: str = "cpu",
    timeout: timedelta = TIMEOUT,
) -> list[T]:
    """Calls ``function(mesh)`` on new local processes, and returns their results by rank.

    The function, and the classes and values that it uses, may come from a notebook: each rank gets
    a copy. What the ranks print goes to this process's ``sys.stdout`` and ``sys.stderr``. The
    default generators are seeded with 0 on every rank.

    The first exception on any rank ends them all, and is raised here. Its cause is a
    :class:`RankError` with that rank's traceback. A rank that dies raises a :class:`RankError`.

    Args:
        world_size: The number of ranks.
        function: Takes a 1-D mesh of all ranks. Its result must pickle, and hold no DTensor.
        device: ``"cpu"`` for gloo, or ``"cuda"`` for NCCL with a GPU for each rank.
        timeout: The longest that a rank waits for another.

    Example::

        def share(mesh):
            return distribute_tensor(torch.arange(8), mesh, [ZigZagShard(0)]).to_local()

        on_processes(2, share)  # [tensor([0, 1, 6, 7]), tensor([2, 3, 4, 5])]
    """
    import torch

    _check(world_size, function, timeout)
    if device not in ("cpu", "cuda"):
        raise ValueError(f'device must be "cpu" or "cuda", but is {device!r}.')
    if device == "cuda" and (gpus := torch.cuda.device_count()) < world_size:
        raise ValueError(f"Each of {world_size} processes needs a GPU, but there are {gpus}.")
    with closing(LocalRanks(world_size, device, timeout)) as processes:
        return processes.call(function)


def on_threads(
    world_size: int,
    function: Callable[[DeviceMesh], T],
    *,
    device: str = "cpu",
    timeout: timedelta = TIMEOUT,
) -> list[T]:
    """Calls ``function(mesh)`` on torch's threaded process group, and returns the results by rank.

    It starts in milliseconds, and the ranks can share one GPU. But threads share the default
    generator and all other global state, so use :func:`on_processes` for dropout, DDP, FSDP2 and
    ``torch.compile``. The first exception on any rank ends them all, and is raised here.

    Args:
        world_size: The number of ranks.
        function: Takes a 1-D mesh of all ranks.
        device: The mesh's device type.
        timeout: The longest that the call may take.

    Example:
        >>> on_threads(3, lambda mesh: mesh.get_local_rank())
        [0, 1, 2]
    """
    import torch
    import torch.distributed as dist

    from dtensor_cp._compat.groups import threaded_backend

    _check(world_size, function, timeout)
    results: list[Any] = [None] * world_size
    errors: list[BaseException] = []
    store = dist.HashStore()
    # If threads race to MKL's first vector function, one of them may get half the digits.
    torch.ones(1, device="cpu").log()

    def run(rank: int) -> None:
        try:
            dist.init_process_group("threaded", rank=rank, world_size=world_size, store=store)
            # On CUDA, all ranks' backward passes would otherwise queue on one thread.
            with torch.autograd.set_multithreading_enabled(False):
                results[rank] = function(dist.init_device_mesh(device, (world_size,)))
        except BaseException as error:
            errors.append(error)
            abort(error)

    threads = [threading.Thread(target=run, args=(r,), daemon=True) for r in range(world_size)]
    with threaded_backend() as abort:
        for thread in threads:
            thread.start()
        try:
            if late := _still_running(threads, timeout.total_seconds(), lambda: bool(errors)):
                errors.append(TimeoutError(f"Ranks {late} have not finished after {timeout}."))
        except KeyboardInterrupt as error:
            errors.insert(0, error)
        if errors:
            # Again and again: torch wakes only one of the ranks that wait.
            _still_running(threads, _GRACE_S, lambda: bool(abort(errors[0])))
    if errors:
        raise errors[0]
    return results


def ranks(
    *world_sizes: int, processes: bool = False, device: str = "cpu", timeout: timedelta = TIMEOUT
) -> Callable[[Callable[..., Any]], Callable[..., None]]:
    """Makes a pytest test of a function or method, which runs once for each number of ranks.

    The first parameter, after ``self``, gets the mesh. The others are pytest's, as usual. The test
    is skipped if it needs more GPUs than there are.

    Args:
        world_sizes: The numbers of ranks.
        processes: Whether to run :func:`on_processes`, rather than :func:`on_threads`.
        device: As in those functions.
        timeout: As in those functions.

    Example::

        @ranks(2, 4, processes=True)
        def test_my_model(mesh):
            report = verify(MyModel(), mesh, torch.randint(100, (2, 64)))
            assert report.ok, report
    """
    import pytest
    import torch

    if not world_sizes or not all(isinstance(size, int) for size in world_sizes):
        raise TypeError("ranks takes the numbers of ranks, as in @ranks(2, 4).")
    run = on_processes if processes else on_threads

    def decorate(function: Callable[..., Any]) -> Callable[..., None]:
        parameters = list(inspect.signature(function).parameters.values())
        place = int(bool(parameters) and parameters[0].name == "self")
        if len(parameters) == place:
            raise TypeError(f"{function.__name__} needs a parameter for the mesh.")
        name = parameters[place].name
        parameters[place] = parameters[place].replace(name="world_size")

        @wraps(function)
        def test(*args: Any, world_size: int, **kwargs: Any) -> None:
            gpus = world_size if processes else 1
            if device == "cuda" and torch.cuda.device_count() < gpus:
                pytest.skip(f"needs {gpus} GPUs")

            def on_rank(mesh: Any) -> None:
                function(*args, **{name: mesh}, **kwargs)

            run(world_size, on_rank, device=device, timeout=timeout)

        test.__signature__ = inspect.Signature(parameters)  # type: ignore[attr-defined]
        return pytest.mark.parametrize("world_size", world_sizes)(test)

    return decorate


def _still_running(
    threads: list[threading.Thread], seconds: float, give_up: Callable[[], bool]
) -> list[int]:
    deadline = time.monotonic() + seconds
    for thread in threads:
        while thread.is_alive() and time.monotonic() < deadline and not give_up():
            thread.join(0.05)
    return [rank for rank, thread in enumerate(threads) if thread.is_alive()]


def _check(world_size: int, function: Any, timeout: timedelta) -> None:
    if not isinstance(world_size, int) or not callable(function):
        raise TypeError("Pass the number of ranks, and then a function that takes a mesh.")
    if world_size < 1:
        raise ValueError(f"world_size must be at least 1, but is {world_size}.")
    if not isinstance(timeout, timedelta):
        raise TypeError(f"timeout must be a datetime.timedelta, but is {timeout!r}.")
