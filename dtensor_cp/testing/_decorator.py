"""A function of a mesh as a pytest test."""

import inspect
from collections.abc import Callable
from datetime import timedelta
from functools import wraps
from typing import Any

import torch

from dtensor_cp.testing._runners import TIMEOUT, on_processes, on_threads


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
