"""The Triton kernels of decoding: on a GPU where there is one, and else in Triton's interpreter."""

import math
import threading
from types import SimpleNamespace

import pytest
import torch
import torch.distributed as dist

from dtensor_cp import all_reduce_state, merge_states, tree_decode
from dtensor_cp._compat import symmetric
from tests.helpers.decode_cases import attended, collectives_run, last_queries, merged
from tests.helpers.harness import on_threads, randn
from tests.helpers.stand_ins import DEVICE, gpu, run_in_the_interpreter, runs_kernels


@pytest.fixture
def launches():
    """The name and grid of each launch."""
    if runs_kernels.args[0]:
        pytest.skip(runs_kernels.kwargs["reason"])
    with gpu() as seen:
        yield seen


def test_in_the_interpreter():
    run_in_the_interpreter(__file__)


def assert_near(actual, expected, dtype):
    tolerance = 8 * torch.finfo(dtype).eps
    torch.testing.assert_close(
        actual.cpu().double(), expected, rtol=tolerance, atol=tolerance, equal_nan=True
    )


@pytest.mark.parametrize(("base", "shape"), [(math.e, (3, 30, 20)), (2, (2, 2100))])
@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16, torch.float32, torch.float64])
def test_the_merge_is_one_launch(launches, dtype, base, shape):
    outs = randn(3, *shape, dtype=dtype)
    lses = (3 * randn(3, *shape[:-1], seed=1)).to(torch.promote_types(dtype, torch.float32))
    lses[lses < -2] = lses[:, 0] = -math.inf
    outs[lses.isneginf()] = math.nan
    state = merge_states(outs.to(DEVICE), lses.to(DEVICE), base=base)
    for actual, expected in zip(state, merged(outs, lses, base), strict=True):
        assert_near(actual, expected, actual.dtype)
    assert len(launches) == 1


def test_nans_and_huge_lses(launches):
    outs = torch.tensor([[1.0, math.nan, 1.0], [3.0, 3.0, 3.0]], device=DEVICE)[..., None]
    lses = torch.tensor([[math.nan, -1e4, 3e38], [0, 0, 3e38]], device=DEVICE)
    out, lse = merge_states(outs, lses)
    assert out[:2].isnan().all() and out[2] == 2
    assert lse[0].isnan() and torch.equal(lse[1:], lses[1, 1:])


@pytest.mark.parametrize(
    ("heads", "queries", "dtype", "options"),
    [
        (2, 1, torch.float16, {}),
        (6, 3, torch.float32, {"window": 300, "softcap": 2.0}),
        (16, 5, torch.float32, {"lengths": [700, 3]}),
    ],
)
def test_the_keys_are_split(launches, heads, queries, dtype, options):
    q = randn(2, heads, queries, 24, dtype=dtype)
    k, v = (randn(2, 700, 2, size, seed=size, dtype=dtype).transpose(1, 2) for size in (24, 10))
    expected = []
    for row, length in enumerate(options.get("lengths", [700, 700])):
        seen = last_queries(queries, length, options.get("window"))
        own = (t[row, None, :, :length] for t in (k, v))
        expected.append(attended(q[row, None], *own, seen, softcap=options.get("softcap")))
        k[row, :, length:] = v[row, :, length:] = math.nan
    out = tree_decode(*(t.to(DEVICE) for t in (q, k, v)), **options)
    assert_near(out, torch.cat(expected), dtype)
    assert [name for name, _ in launches] == ["decode.attend", "decode.merge"] and launches[0][1][
        1
    ] > 1


@pytest.mark.parametrize("symmetric_memory", [False, True])
def test_across_ranks(launches, monkeypatch, symmetric_memory):
    """Threads that share buffers stand in for GPUs with symmetric memory."""
    buffers = torch.zeros(3, 4096, dtype=torch.uint8, device=DEVICE)
    workspace = SimpleNamespace(
        get_buffer=lambda rank, sizes, dtype: buffers[rank, : math.prod(sizes)].view(sizes),
        barrier=threading.Barrier(3, timeout=60).wait,
    )
    monkeypatch.setattr(symmetric, "workspace", lambda group, nbytes: workspace)
    outs, lses = randn(2, 3, 5, 9, dtype=torch.float16), randn(2, 3, 5, dtype=torch.float32)

    def run(mesh):
        for all_outs, all_lses in zip(outs, lses, strict=True):  # the buffers are used again
            state = [t[dist.get_rank()].to(DEVICE, copy=True) for t in (all_outs, all_lses)]
            with collectives_run() as calls:
                all_reduce_state(*state, mesh, base=2, symmetric_memory=symmetric_memory)
            for actual, expected in zip(state, merged(all_outs, all_lses, 2), strict=True):
                assert_near(actual, expected, actual.dtype)
            assert len(calls) == (not symmetric_memory)

    on_threads(3, run, DEVICE)
    assert [name for name, _ in launches].count("decode.merge") == len(launches) / 2 == 6
