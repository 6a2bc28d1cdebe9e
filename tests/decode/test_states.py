"""``merge_states`` and ``all_reduce_state``."""

import math
import socket

import pytest
import torch
import torch.distributed as dist
from hypothesis import given, settings
from hypothesis import strategies as st

from dtensor_cp import ZigZagShard, all_reduce_state, attention, distribute_tensor, merge_states
from dtensor_cp._decode.schedule import Move, Packing, collectives
from tests.helpers.decode_cases import attended, collectives_run, merged
from tests.helpers.harness import assert_matches, on_threads, randn, ranks

BASES = pytest.mark.parametrize("base", [math.e, 2])


def states(count, *shape, seed=0):
    """Some rows are empty and hold NaN, and the first is empty in all states."""
    outs, lses = randn(count, *shape, seed=seed), 3 * randn(count, *shape[:-1], seed=seed + 1)
    lses[lses < -2] = -math.inf
    lses.view(count, -1)[:, :1] = -math.inf
    return outs.masked_fill(lses.isneginf()[..., None], math.nan), lses


def assert_state(actual, expected, tolerance=1e-10):
    for own, wanted in zip(actual, expected, strict=True):
        torch.testing.assert_close(own.double(), wanted, rtol=tolerance, atol=tolerance)


def test_states_of_parts_merge_into_attention_over_all_keys():
    q, k, v = (randn(2, 3, 11, 8, seed=seed) for seed in range(3))
    parts = zip(k.split([4, 0, 7], 2), v.split([4, 0, 7], 2), strict=True)
    outs, lses = zip(*(attention(q, *part, return_lse=True) for part in parts), strict=True)
    assert_state(merge_states(outs, lses), (attended(q, k, v), (q @ k.mT / 8**0.5).logsumexp(3)))


@BASES
@pytest.mark.parametrize("shape", [(5,), (0, 4), (7, 3), (2, 3, 4, 5)])
@pytest.mark.parametrize("lse_dtype", [torch.float32, torch.float64])
@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16, torch.float32, torch.float64])
def test_any_shape_dtype_and_base(shape, dtype, lse_dtype, base):
    outs, lses = states(3, *shape)
    outs, lses = outs.to(dtype), lses.to(lse_dtype)
    out, lse = merge_states(outs, lses, base=base)
    assert (out.dtype, lse.dtype) == (dtype, lse_dtype)
    tolerance = 4 * max(torch.finfo(dtype).eps, torch.finfo(lse_dtype).eps)
    assert_state((out, lse), merged(outs, lses, base), tolerance)


_LSES = st.one_of(st.just(-math.inf), st.floats(-30, 30), st.floats(-1e4, 1e4))
_STATES = st.tuples(st.lists(st.floats(-100, 100), min_size=2, max_size=2), _LSES).map(
    lambda state: tuple(torch.tensor(part, dtype=torch.float64) for part in state)
)


@settings(max_examples=60, deadline=None, derandomize=True, database=None)
@given(_STATES, _STATES, _STATES, st.sampled_from([math.e, 2]), st.floats())
def test_merging_is_a_commutative_monoid(a, b, c, base, garbage):
    def merge(*parts):
        return merge_states(*zip(*parts, strict=True), base=base)

    assert_state(merge(merge(a, b), c), merge(a, merge(b, c)), 1e-9)
    assert_state(merge(merge(a, b), c), merge(a, b, c), 1e-9)
    assert_state(merge(a, b), merge(b, a), 0)
    empty = torch.full_like(a[0], garbage), torch.full_like(a[1], -math.inf)
    assert_state(merge(a, empty), (a[0] * a[1].isfinite(), a[1]), 0)


@BASES
def test_huge_lses_do_not_overflow(base):
    outs, top = torch.tensor([[1.0], [3.0], [9.0]]), torch.finfo(torch.float32).max
    out, lse = merge_states(outs, torch.tensor([top, top, -top]), base=base)
    assert (out.item(), lse.item()) == (2, top)


def test_a_nan_stays_visible():
    ones, nan = torch.ones(2, 2), math.nan
    out, lse = merge_states(ones, torch.tensor([nan, -math.inf]))
    assert out.isnan().all() and lse.isnan()
    out, lse = merge_states(torch.tensor([[nan, 1], [1, 1]]), torch.tensor([-1e4, 0]))
    assert out.isnan().tolist() == [True, False] and lse == 0


@BASES
def test_gradients(base):
    outs, lses = (t.requires_grad_() for t in (randn(3, 4, 2), randn(3, 4, seed=1)))
    assert torch.autograd.gradcheck(lambda *s: merge_states(*s, base=base), (outs, lses))

    outs, lses = (t.requires_grad_() for t in states(3, 9, 2))
    out, lse = merge_states(outs, lses, base=base)
    grads = torch.autograd.grad([out, lse], [outs, lses], [torch.ones_like(t) for t in (out, lse)])
    for grad in grads:
        assert grad.isfinite().all() and grad.any() and not grad[lses.isneginf()].any()


@pytest.mark.parametrize(
    ("outs", "lses", "message"),
    [
        ([], [], "at least one state"),
        ([torch.ones(2, 3)], [], "one lse for each out"),
        ([torch.ones(2, 3)], [torch.ones(3)], "without its last dimension"),
        ([torch.ones(2, 3), torch.ones(2, 4)], [torch.ones(2)] * 2, "state 1 is .2, 4."),
        ([torch.ones(3), torch.ones(3).half()], [torch.ones(())] * 2, "same shapes, dtypes"),
        ([torch.ones(3)], [torch.ones(()).half()], "lse fp32 or fp64"),
        ([torch.ones(3).long()], [torch.ones(())], "out must have the dtype"),
        ([torch.ones(3)], [torch.ones((), device="meta")], "cpu and meta"),
    ],
)
def test_bad_states(outs, lses, message):
    with pytest.raises(ValueError, match=message):
        merge_states(outs, lses)


@ranks(2)
def test_bad_arguments_across_ranks(mesh):
    out, lse = torch.ones(4, 3), torch.ones(4)
    with pytest.raises(ValueError, match="base must be"):
        all_reduce_state(out, lse, mesh, base=1)
    with pytest.raises(ValueError, match="the mesh is for cpu"):
        all_reduce_state(out.to("meta"), lse.to("meta"), mesh)
    with pytest.raises(ValueError, match="symmetric_memory=True needs"):
        all_reduce_state(out, lse, mesh, symmetric_memory=True)
    with pytest.raises(TypeError, match="plain tensor"):
        all_reduce_state(distribute_tensor(out, mesh, [ZigZagShard(0)]), lse, mesh)
    with pytest.raises(RuntimeError, match="no backward"):
        all_reduce_state(out.requires_grad_(), lse, mesh)


def check_reduction(outs, lses, base=math.e, tolerance=1e-10):
    """Returns the collectives of a rank."""

    def run(mesh):
        out, lse = (t[mesh.get_local_rank()].clone() for t in (outs, lses))
        all_reduce_state(out.clone(), lse.clone(), mesh)  # the first call may look for nodes
        with collectives_run() as calls:
            all_reduce_state(out, lse, mesh, base=base)
        return out, lse, calls

    (out, lse, calls), *others = on_threads(len(outs), run)
    assert_state((out, lse), merged(outs, lses, base), tolerance)
    for other in others:
        assert torch.equal(other[0], out) and torch.equal(other[1], lse) and other[2] == calls
    return calls


def predicted(outs, lses, *topology):
    return collectives(Packing(lses[0].numel(), outs.size(-1), outs.dtype, lses.dtype), *topology)


@BASES
@pytest.mark.parametrize("world_size", [2, 4, 8])
def test_a_large_half_precision_state(world_size, base):
    rank, i, h, j = torch.meshgrid(*map(torch.arange, (world_size, 64, 64, 128)), indexing="ij")
    outs, lses = ((rank + i + h + j) % 10).half(), ((rank + i + h)[..., 0] % 5 - 2).float()
    calls = check_reduction(outs, lses, base, 1e-3)
    steps = predicted(outs, lses, world_size)
    assert [size for _, size in calls] == [step.buffer_bytes for step in steps]
    # A row's fingerprint is as large as its lse.
    least = 2 * (outs[0].nbytes + 2 * lses[0].nbytes) * (world_size - 1) // world_size
    assert sum(step.sent_bytes for step in steps) == least


@pytest.mark.parametrize("world_size", [1, 2, 3, 8])
@pytest.mark.parametrize("shape", [(3,), (2, 5, 7), (1, 32, 1, 128)])
def test_a_small_state_takes_one_collective(world_size, shape):
    assert len(check_reduction(*states(world_size, *shape))) == (world_size > 1)


@pytest.mark.parametrize("shape", [(0, 4), (4, 0), (1001, 67), (2, 40_000)])
def test_rows_that_the_ranks_do_not_divide(shape):
    check_reduction(*states(3, *shape))


@ranks(2)
def test_a_strided_state_is_changed_in_place(mesh):
    outs, lses = states(2, 3, 4, 5)
    out, lse = (t[mesh.get_local_rank()].clone().transpose(0, 1) for t in (outs, lses))
    result = all_reduce_state(out, lse, mesh)
    assert result[0] is out and result[1] is lse
    assert_matches(out.transpose(0, 1), merged(outs, lses)[0])


@pytest.mark.parametrize(
    ("world_size", "in_node", "rows", "moves"),
    [
        (6, 3, 5, "exchange exchange"),
        (6, 3, 3001, "scatter exchange gather"),
        (6, 2, 3001, "scatter scatter gather gather"),
        (5, 3, 5, "exchange"),  # nodes of different sizes
    ],
)
def test_nodes_reduce_inside_first(monkeypatch, world_size, in_node, rows, moves):
    monkeypatch.setattr(socket, "gethostname", lambda: f"node {dist.get_rank() // in_node}")
    outs, lses = states(world_size, rows, 65)
    outs, lses = outs.half(), lses.float()
    calls = check_reduction(outs, lses, tolerance=5e-4)
    topology = (world_size,) if world_size % in_node else (in_node, world_size // in_node)
    steps = predicted(outs, lses, *topology)
    assert [step.move for step in steps] == [Move(move) for move in moves.split()]
    assert [size for _, size in calls] == [step.buffer_bytes for step in steps]
