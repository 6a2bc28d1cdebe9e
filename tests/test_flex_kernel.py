"""The compiled flex backend. Without a GPU, Dynamo and torch's own operators run, but not Inductor."""

from contextlib import ExitStack
from functools import partial
from unittest import mock

import mask_cases as cases
import pytest
import torch
from stand_ins import DEVICE, HOPPER, run_in_the_interpreter, runs_kernels
from test_gpu_backends import backends_on, check
from torch._dynamo.testing import CompileCounterWithBackend

from dtensor_cp._compat import flex as operators
from dtensor_cp._kernels import flex
from dtensor_cp.masks._causal import Causal

REAL = [
    (flex, "_compiled", flex._compiled),
    (operators, "forward", operators.forward),
    (operators, "backward", operators.backward),
    (torch, "empty_like", torch.empty_like),
    (torch, "empty_permuted", torch.empty_permuted),
    (torch.Tensor, "new_empty", torch.Tensor.new_empty),
]


def test_in_the_interpreter():
    run_in_the_interpreter(__file__)


def packed(lengths):
    return cases.documents(lengths)


def two_runs(lengths):
    length, size = sum(lengths), lengths[1]
    far = cases.Case(
        Causal(-2 * size), torch.ones(length, length, dtype=torch.bool).tril(-2 * size)
    )
    return packed(lengths) & (cases.window(length, size) | far)


@runs_kernels
@pytest.mark.parametrize(
    ("make", "options"), [(packed, {"modified": True, "has_lse": True}), (two_runs, {})]
)
def test_a_new_packing_length_or_placement_compiles_nothing(make, options):
    counter = CompileCounterWithBackend("aot_eager" if DEVICE == "cpu" else "inductor")
    sizes = {"heads": (2, 1), "sizes": (16, 16)}
    with backends_on(HOPPER) as names, ExitStack() as stack:
        for patch in [*REAL, (torch, "compile", partial(torch.compile, backend=counter))]:
            stack.enter_context(mock.patch.object(*patch))
        stack.callback(flex._compiled.cache_clear)
        flex._compiled.cache_clear()
        for lengths, ranks, placement in [
            ([250, 6], 1, "zigzag"),
            ([33, 7, 127], 2, "shuffled"),
            ([300, 9, 1, 90], 1, "contiguous"),
        ]:
            check(make(lengths), ranks, "sparse", placement, **sizes, **options)
            assert counter.frame_count == 2  # forward and backward
    assert names == {"flex"}
