"""Runs a function on several ranks: threads for breadth, or real processes."""

import unittest
import warnings
from datetime import timedelta
from functools import partial, wraps
from types import MethodType

import torch
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.tensor import DTensor

from dtensor_cp import GatherWarning, LoadBalancedShard, ZigZagShard, testing
from dtensor_cp.testing._launch.local import LocalRanks

TIMEOUT_S = 180
TIMEOUT = timedelta(seconds=TIMEOUT_S)

ranks = partial(testing.ranks, timeout=TIMEOUT)


def on_threads(world_size, function, device="cpu"):
    return testing.on_threads(world_size, function, device=device, timeout=TIMEOUT)


class ProcessTest(unittest.TestCase):
    """Each test runs on ``world_size`` processes, which the class keeps until a test fails."""

    rank = None  # in pytest's own process
    timeout = TIMEOUT

    @classmethod
    def backend_str(cls):
        return "gloo"

    @classmethod
    def setUpClass(cls):
        device = "cuda" if cls.backend_str() == "nccl" else "cpu"
        cls.processes = LocalRanks(cls.world_size, device, cls.timeout)
        cls.addClassCleanup(cls.processes.close)

    def __init__(self, name="runTest"):
        super().__init__(name)
        if self.rank is None and hasattr(self, name):

            @wraps(getattr(type(self), name))  # with its marks
            def dispatch(self):
                self.processes.call(partial(run_test, type(self), name))

            setattr(self, name, MethodType(dispatch, self))

    @property
    def mesh(self):
        return init_device_mesh("cpu", (self.world_size,))


def run_test(cls, name, mesh):
    torch.set_num_threads(1)
    warnings.simplefilter("error", GatherWarning)
    cls.rank = mesh.get_rank()
    getattr(cls(name), name)()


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
