"""The compiled flex backend. Without a GPU, Dynamo and torch's own operators run, but not Inductor."""

from contextlib import ExitStack, contextmanager
from functools import partial
from unittest import mock

import pytest
import torch
from torch._dynamo.testing import CompileCounterWithBackend

from dtensor_cp import attention
from dtensor_cp._compat import flex as operators
from dtensor_cp._kernels import flex
from dtensor_cp.masks._causal import Causal
from tests.attention.test_score_mod_functions import MODS
from tests.helpers import mask_cases as cases
from tests.helpers.harness import randn
from tests.helpers.models import dense_attention
from tests.helpers.stand_ins import DEVICE, HOPPER, run_in_the_interpreter, runs_kernels
from tests.kernels.test_gpu_backends import assert_near, backends_on, check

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


@pytest.mark.slow
def test_the_long_run_in_the_interpreter():
    run_in_the_interpreter(__file__, "-m", "slow")


@contextmanager
def compiled_flex():
    counter = CompileCounterWithBackend("aot_eager" if DEVICE == "cpu" else "inductor")
    with backends_on(HOPPER) as names, ExitStack() as stack:
        for patch in [*REAL, (torch, "compile", partial(torch.compile, backend=counter))]:
            stack.enter_context(mock.patch.object(*patch))
        stack.callback(flex._compiled.cache_clear)
        flex._compiled.cache_clear()
        yield counter
    assert names == {"flex"}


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
    sizes = {"heads": (2, 1), "sizes": (16, 16)}
    with compiled_flex() as counter:
        for lengths, ranks, placement in [
            ([250, 6], 1, "zigzag"),
            ([33, 7, 127], 2, "shuffled"),
            ([300, 9, 1, 90], 1, "contiguous"),
        ]:
            check(make(lengths), ranks, "sparse", placement, **sizes, **options)
            assert counter.frame_count == 2  # forward and backward


@pytest.mark.slow
@runs_kernels
def test_a_video_of_another_size_compiles_nothing():
    with compiled_flex() as counter:
        for grid, window, prefix in [((4, 7, 9), (3, 3, 5), 4), ((3, 10, 5), (1, 4, 3), 0)]:
            case = cases.neighborhood(grid, window, prefix=prefix)
            case &= cases.block_causal(case.dense.size(1), grid[1] * grid[2], 2, prefix)
            check(case, 2, "sparse", "zigzag", heads=(2, 1), sizes=(16, 16))
            assert counter.frame_count == 2


@pytest.mark.slow
@runs_kernels
def test_a_custom_function_keeps_its_backward_and_compiles_once():
    case = packed([100, 60])

    def mod(score, gain):
        for name in ("nested, with a learned argument", "closing over a learned tensor"):
            score = MODS[name](score, gain)
        return score

    def with_gradients(function, dtype):
        qkv = [randn(1, 2, 160, 16, seed=i).to(DEVICE, dtype).requires_grad_() for i in range(3)]
        out = function(*qkv)
        return [out, *torch.autograd.grad(out.square().sum(), qkv)]

    with compiled_flex() as counter:
        for values in ([0.5, 1.0], [1.2, 0.7]):
            gain = torch.tensor(values, device=DEVICE)
            ours = partial(
                attention, mask=case.mask, score_mod=lambda s, b, h, i, j, g=gain: mod(s, g[h])
            )
            modify, seen = (
                partial(mod, gain=gain.double()[:, None, None]),
                case.dense[:1].to(DEVICE),
            )
            dense = partial(dense_attention, mask=seen, modify=modify)
            expected = with_gradients(lambda *qkv, dense=dense: dense(*qkv)[0], torch.float64)
            assert_near(with_gradients(ours, torch.float32), expected, torch.float32)
            assert counter.frame_count == 2


@runs_kernels
def test_the_heads_stay_static_and_saved_tensor_hooks_do_no_harm():
    with compiled_flex() as counter, torch.autograd.graph.save_on_cpu():
        for heads in (2, 4):
            case, options = packed([30, 6]), {"heads": (heads, 2), "sizes": (136, 16)}
            check(case, 1, "sparse", "zigzag", modified=True, **options)
    inputs = [graph.graph.find_nodes(op="placeholder") for graph in counter.graphs]
    values = [node.meta["example_value"] for nodes in inputs for node in nodes]
    shapes = [t.shape for t in values if torch.is_tensor(t) and t.is_floating_point()]
    assert {type(shape[2]) for shape in shapes if len(shape) == 4} == {int}
