"""Runs a function on several ranks: threads for breadth, or real processes."""

import sys
import threading
import warnings
from datetime import timedelta
from functools import wraps

import torch
import torch.distributed as dist
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.tensor import DTensor
from torch.testing._internal.common_distributed import MultiProcContinuousTest
from torch.testing._internal.distributed import multi_threaded_pg as threaded

from dtensor_cp import GatherWarning, LoadBalancedShard, ZigZagShard

TIMEOUT_S = 180


def on_threads(world_size, function, device="cpu"):
    """Calls ``function(mesh)`` on torch's threaded process group; returns the ranks' results."""
    results, errors = [None] * world_size, []
    store = dist.HashStore()

    def run(rank):
        try:
            dist.init_process_group("threaded", rank=rank, world_size=world_size, store=store)
            # On CUDA, all ranks' backward passes would otherwise queue on one thread.
            with torch.autograd.set_multithreading_enabled(False):
                results[rank] = function(init_device_mesh(device, (world_size,)))
        except BaseException as error:
            errors.append(error)
            threaded.ProcessLocalGroup.exception_handle(error)

    excepthook = sys.excepthook  # each rank adds its prefix to it
    torch._C._distributed_c10d._set_thread_isolation_mode(True)
    threaded._install_threaded_pg()
    try:
        threads = [threading.Thread(target=run, args=(r,), daemon=True) for r in range(world_size)]
        for thread in threads:
            thread.start()
        for thread in threads:
            thread.join(TIMEOUT_S)
            if thread.is_alive():
                errors.append(TimeoutError("a rank hangs"))
                threaded.ProcessLocalGroup.exception_handle(errors[-1])
    finally:
        sys.excepthook = excepthook
        threaded.ProcessLocalGroup.reset()
        threaded._uninstall_threaded_pg()
        torch._C._distributed_c10d._set_thread_isolation_mode(False)
    if errors:
        raise errors[0]
    return results


def ranks(*world_sizes):
    """Makes a test of ``function(mesh, ...)``, which runs on threads for each number of ranks."""
    import inspect

    import pytest

    def decorate(function):
        @wraps(function)
        def test(world_size, **kwargs):
            on_threads(world_size, lambda mesh: function(mesh, **kwargs))

        mesh, *rest = inspect.signature(function).parameters.values()
        test.__signature__ = inspect.Signature([mesh.replace(name="world_size"), *rest])
        return pytest.mark.parametrize("world_size", world_sizes)(test)

    return decorate


class ProcessTest(MultiProcContinuousTest):
    """Each test runs on ``world_size`` gloo processes, which are started once for the class."""

    timeout = timedelta(seconds=TIMEOUT_S)

    @classmethod
    def backend_str(cls, *device):
        return "gloo"

    @classmethod
    def _init_pg(cls, *args, **kwargs):
        torch.set_num_threads(1)
        warnings.simplefilter("error", GatherWarning)
        # Bounds the wait for a rank that has failed, in the groups of a mesh too.
        dist.distributed_c10d.default_pg_timeout = cls.timeout
        super()._init_pg(*args, **kwargs)

    @property
    def mesh(self):
        return init_device_mesh("cpu", (self.world_size,))


def randn(*shape, seed=0, dtype=torch.float64):
    """The same on every rank: threads share the default generator, so it is left alone."""
    values = torch.randn(shape, generator=torch.Generator().manual_seed(seed), dtype=torch.float64)
    return values.to(dtype)


def randint(high, *shape, seed=0):
    return torch.randint(high, shape, generator=torch.Generator().manual_seed(seed))


def shuffled(dim, length, world_size, block_size=2, seed=0):
    """A placement whose ranks hold unequal numbers of blocks, out of order."""
    blocks = -(-length // block_size)
    order = torch.randperm(blocks, generator=torch.Generator().manual_seed(seed)).tolist()
    owners = randint(world_size, blocks, seed=seed + 1).tolist()
    table = [[b for b in order if owners[b] == rank] for rank in range(world_size)]
    return LoadBalancedShard(dim, table, block_size)


def placement_named(name, dim, length, world_size):
    if name == "zigzag":
        return ZigZagShard(dim)
    if name == "shuffled":
        return shuffled(dim, length, world_size, block_size=max(2, length // 12))
    return torch.distributed.tensor.Shard(dim)


def whole(tensor):
    return tensor.full_tensor() if isinstance(tensor, DTensor) else tensor


def assert_matches(actual, expected, tolerance=None):
    """1e-10 in fp64, and 1e-5 of the largest value in fp32."""
    if actual is None or expected is None:
        assert actual is None and expected is None
        return
    actual = whole(actual)
    assert actual.dtype == expected.dtype
    if tolerance is None and expected.dtype == torch.float32:
        tolerance = (
            1e-5 * float(expected.detach().nan_to_num(0, 0, 0).abs().max())
            if expected.numel()
            else 0
        )
    tolerance = 1e-10 if tolerance is None else tolerance
    torch.testing.assert_close(actual, expected, rtol=0, atol=tolerance, equal_nan=True)


def assert_same_gradients(model, reference, tolerance=None):
    for (name, p), expected in zip(model.named_parameters(), reference.parameters(), strict=True):
        try:
            assert_matches(p.grad, expected.grad, tolerance)
        except AssertionError as error:
            raise AssertionError(f"gradient of {name}: {error}") from None
