"""Recurrent kernels on sharded sequences, by heads and by passing the state, and `state_wise`."""

from functools import partial

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.distributed.tensor.parallel import parallelize_module
from torch.utils.checkpoint import checkpoint

from dtensor_cp import ContextParallel, Profile, ZigZagShard, distribute_tensor, state_wise
from dtensor_cp._ops import recurrent_kernels as kernels
from dtensor_cp._ops.recurrence import prefers_state
from tests.helpers import fused_kernels as fused
from tests.helpers.harness import (
    assert_matches,
    assert_same_gradients,
    on_threads,
    placement_named,
    randn,
    whole,
)
from tests.helpers.traffic import received  # noqa: F401

pytestmark = pytest.mark.filterwarnings("error::dtensor_cp.GatherWarning")
# The ranks, the tokens and their placement. "shuffled" has too many runs for one call each.
SPREADS = [(3, 17, "zigzag"), (4, 2, "zigzag"), (2, 24, "shuffled"), (3, 7, "shuffled")]
WAYS = ["heads", "state"]


def check(reference, function, tensors, dims, spread, recurrence="auto"):
    """The first tensors are sharded along ``dims``. Results and all gradients are compared."""
    size, length, name = spread

    def results(function, leaves):
        outs = function(*leaves)
        outs = [whole(t) for t in (outs if isinstance(outs, tuple) else [outs]) if t is not None]
        learned = [t for t in outs if t.requires_grad]
        loss = sum((t * randn(*t.shape, seed=9)).sum() for t in learned)
        return [*outs, *torch.autograd.grad(loss, leaves)]

    expected = results(reference, [t.clone().requires_grad_() for t in tensors])

    def run(mesh):
        leaves = [t.clone().requires_grad_() for t in tensors]
        for i, dim in enumerate(dims):
            place = [placement_named(name, dim, length, size)]
            leaves[i] = distribute_tensor(leaves[i], mesh, place, src_data_rank=None)
            leaves[i]._context.recurrence = recurrence
        for actual, wanted in zip(results(function, leaves), expected, strict=True):
            assert_matches(actual, wanted)

    on_threads(size, run)


def randoms(*shapes):
    return [randn(*shape, seed=seed) for seed, shape in enumerate(shapes)]


def offsets(length):
    """Documents of one token, and some that start where a rank's run does."""
    return torch.tensor(sorted({0, length, *(n for n in (1, 3, 4, 10, 12) if n < length)})).int()


def document_numbers(length):
    return (torch.arange(length)[:, None] >= offsets(length)[1:]).sum(1).int()[None]


@pytest.mark.parametrize("spread", SPREADS, ids=str)
@pytest.mark.parametrize("way", WAYS)
@pytest.mark.parametrize("case", ["states", "gate for each key", "packed", "packed with states"])
def test_the_delta_rule(spread, way, case):
    length, batch = spread[1], 1 if "packed" in case else 2
    rows = len(offsets(length)) - 1 if "packed" in case else batch
    keys, by_head = (batch, length, 2, 3), (batch, length, 4)
    gate = (*by_head, 3) if case == "gate for each key" else by_head
    shapes = keys, keys, (*by_head, 2), gate, by_head, *[(rows, 4, 3, 2)] * ("states" in case)

    def layer(kernel, q, k, v, g, beta, state=None):
        return kernel(
            *(q, k, v),
            g=-F.softplus(g) / 4,
            beta=beta.sigmoid(),
            initial_state=state,
            output_final_state="states" in case,
            use_qk_l2norm_in_kernel=True,
            cu_seqlens=offsets(length) if "packed" in case else None,
        )

    ours = partial(kernels.delta_rule, fused.chunk_gated_delta_rule)
    reference = partial(layer, fused.chunk_gated_delta_rule)
    check(reference, partial(layer, ours), randoms(*shapes), [1] * 5, spread, way)


@pytest.mark.parametrize("spread", SPREADS, ids=str)
@pytest.mark.parametrize("way", WAYS)
@pytest.mark.parametrize(("groups", "is_packed"), [(1, True), (2, False)])
def test_mamba2(spread, way, groups, is_packed):
    tokens = 2, spread[1]
    shapes = (*tokens, 4, 2), (*tokens, 4), *[(*tokens, groups, 3)] * 2, *[(4,)] * 3, (2, 4, 2, 3)
    seq_idx = document_numbers(spread[1]).repeat(2, 1) if is_packed else None

    def layer(kernel, x, dt, B, C, A, D, bias, state):
        options = {"dt_softplus": True, "dt_limit": (0.1, 1.0), "return_final_states": True}
        tensors = {"D": D, "dt_bias": bias, "initial_states": state, "seq_idx": seq_idx}
        return kernel(x, dt, -A.exp() / 4, B, C, chunk_size=8, **tensors, **options)

    ours = partial(kernels.mamba2_scan, fused.mamba_chunk_scan_combined)
    reference = partial(layer, fused.mamba_chunk_scan_combined)
    check(reference, partial(layer, ours), randoms(*shapes), [1] * 4, spread, way)


@pytest.mark.parametrize("spread", SPREADS, ids=str)
@pytest.mark.parametrize("way", WAYS)
def test_mamba(spread, way):
    length = spread[1]
    shapes = *[(2, 5, length)] * 3, *[(2, 2, length)] * 2, (5, 2), (5,), (5,)

    def layer(kernel, u, delta, z, B, C, A, D, bias):
        options = {"delta_softplus": True, "return_last_state": True}
        out, state = kernel(u, delta, -A.exp() / 4, B, C, D=D, z=z, delta_bias=bias, **options)
        return out, state.detach()

    ours = partial(kernels.selective_scan, fused.selective_scan_fn)
    reference = partial(layer, fused.selective_scan_fn)
    check(reference, partial(layer, ours), randoms(*shapes), [2] * 5, spread, way)


@pytest.mark.parametrize("spread", SPREADS, ids=str)
@pytest.mark.parametrize("is_packed", [False, True])
def test_the_fused_convolution(spread, is_packed):
    length = spread[1]
    seq_idx = document_numbers(length) if is_packed else None

    def layer(kernel, x, weight, bias):
        x = x.mT if is_packed else x.mT.contiguous()
        return kernel(x, weight, bias, seq_idx=seq_idx, activation="silu")

    ours = partial(layer, partial(kernels.causal_conv1d, fused.causal_conv1d_fn))
    tensors = randoms((1, length, 8), (8, 4), (8,))
    check(partial(layer, fused.causal_conv1d_fn), ours, tensors, [1], spread)


@pytest.mark.parametrize("dim", [0, 1])
def test_the_fused_convolution_of_a_tensor_that_is_not_split_by_tokens(dim):
    ours = partial(kernels.causal_conv1d, fused.causal_conv1d_fn)
    check(fused.causal_conv1d_fn, ours, randoms((4, 4, 4), (4, 3)), [dim], (2, 4, "zigzag"))


def delta_inputs(mesh, length):
    """Queries, keys, values and gates, whole and for passing the state."""
    q, k, v, g = randoms(*[(1, length, 2, 4)] * 3, (1, length, 2))
    tensors = q, k / 4, v, -g.sigmoid(), g.sigmoid()
    sharded = [distribute_tensor(t, mesh, [ZigZagShard(1)], src_data_rank=None) for t in tensors]
    sharded[0]._context.recurrence = "state"
    return tensors, sharded


def test_only_the_first_document_of_a_run_is_given_a_state():
    calls = []

    def kernel(q, k, v, initial_state=None, **options):
        calls.append((v.shape[1:], initial_state is not None and len(initial_state)))
        return fused.chunk_gated_delta_rule(q, k, v, initial_state=initial_state, **options)

    def run(mesh):
        kernels.delta_rule(kernel, *delta_inputs(mesh, 20)[1], cu_seqlens=torch.arange(0, 21, 2))

    on_threads(1, run)
    assert calls == [((2, 2, 8), 1), ((18, 2, 4), False)]


def test_a_kernel_that_refuses_offsets_raises_on_ranks_without_a_boundary_too():
    def kernel(*args, cu_seqlens=None, **options):
        if cu_seqlens is not None:
            raise ValueError("no packing")
        return fused.chunk_gated_delta_rule(*args, **options)

    def run(mesh):
        with pytest.raises(ValueError, match="no packing"):
            kernels.delta_rule(
                kernel, *delta_inputs(mesh, 12)[1], cu_seqlens=offsets(12)[[0, 1, -1]]
            )

    on_threads(2, run)


def test_offsets_with_a_copy_on_the_host_and_in_and_out_of_inference_mode():
    def run(mesh):
        tensors, sharded = delta_inputs(mesh, 17)

        def compare(bounds):
            kernel, options = fused.chunk_gated_delta_rule, {"cu_seqlens": bounds}
            out = kernels.delta_rule(kernel, *sharded, **options, cu_seqlens_cpu=bounds.clone())[0]
            assert_matches(out, kernel(*tensors, **options)[0])

        bounds = offsets(17)
        with torch.inference_mode():
            compare(bounds)
            compare(reused := bounds.clone())
            reused[-2] += 2
            compare(reused)
        sharded[0].requires_grad_()
        compare(bounds)

    on_threads(2, run)


def test_mamba_with_entries_that_forget_at_once():
    def layer(kernel, u, delta, B, C, A):
        return kernel(u, delta, -A.exp() * torch.tensor([1e10, 1]), B, C, delta_softplus=True)

    ours = partial(layer, partial(kernels.selective_scan, fused.selective_scan_fn))
    tensors = randoms(*[(1, 2, 9)] * 4, (2, 2))
    check(
        partial(layer, fused.selective_scan_fn), ours, tensors, [2] * 4, (2, 9, "zigzag"), "state"
    )


def gated_scan(x, gate, initial_state=None):
    state, outs = 0 if initial_state is None else initial_state, []
    for t in range(x.size(1)):
        outs.append(state := gate[:, t].sigmoid() * state + x[:, t])
    return torch.stack(outs, 1), state


def delta_scan(k, v, state=None):
    gate = v.new_full(v.shape[:3], -0.1)
    return fused.chunk_gated_delta_rule(k, k, v, gate, -5 * gate, None, state, True, True)


@pytest.mark.parametrize("spread", SPREADS, ids=str)
def test_state_wise(spread):
    def started(scan, x, gate, state):
        return scan(x, gate, initial_state=state)

    tensors = randoms(*[(2, spread[1], 3)] * 2, (2, 3))
    ours = partial(started, state_wise(gated_scan))
    check(partial(started, gated_scan), ours, tensors, [1, 1], spread)
    tensors = randoms((1, spread[1], 1, 5), (1, spread[1], 1, 3))
    ours = state_wise(delta_scan, transition="matrix", state="state")
    check(delta_scan, ours, tensors, [1, 1], spread)


def test_state_wise_takes_a_state_by_position_and_one_that_all_rows_share():
    tensors = randoms(*[(2, 7, 3, 2)] * 2, (3, 2))
    check(gated_scan, state_wise(gated_scan), tensors, [1, 1], (2, 7, "zigzag"))


def test_state_wise_drops_the_same_in_each_of_its_calls():
    def dropping(x, initial_state=None):
        return gated_scan(F.dropout(x), x, initial_state)

    def run(mesh):
        x = distribute_tensor(randn(2, 7, 3), mesh, [ZigZagShard(1)], src_data_rank=None)
        results = []
        for scan, given in ((state_wise(dropping), x), (dropping, randn(2, 7, 3))):
            torch.manual_seed(0)
            results.append([*scan(given), torch.rand(())])
        for actual, expected in zip(*results, strict=True):
            assert_matches(actual, expected)

    on_threads(1, run)


def test_state_wise_does_not_take_rounding_for_a_fault():
    def turned(x, initial_state=None):
        state = torch.zeros_like(x[:, 0]) if initial_state is None else initial_state
        outs = [state := (0.9 * torch.eye(3)) @ state + token for token in x.unbind(1)]
        return torch.stack(outs, 1), state

    def total(x, initial_state=None):
        state = torch.zeros(1) if initial_state is None else initial_state
        sums = np.cumsum(torch.cat([state[:, None], x], 1).numpy(), 1)  # adds in fp32, in order
        return torch.from_numpy(sums[:, 1:]), torch.from_numpy(sums[:, -1])

    def run(mesh):
        place = partial(distribute_tensor, device_mesh=mesh, placements=[ZigZagShard(1)])
        x = randn(1, 8, 3, 3).float()
        with torch.autocast("cpu"):
            out = state_wise(turned, transition="matrix")(place(x))[0]
        assert_matches(out, turned(x)[0], 0.05)  # a few roundings to bf16, of values up to 6
        last = state_wise(total)(place(torch.full((1, 400_000), 0.1)))[1]
        assert abs(last / 40_000 - 1) < 200_000 * 2**-24  # half a unit for each addition

    on_threads(2, run)


class Gated(nn.Module):
    def __init__(self):
        super().__init__()
        self.weight = nn.Parameter(randn(3, 3))

    def forward(self, x, initial_state=None):
        return gated_scan(x, x @ self.weight, initial_state)


class Stack(nn.Module):
    """One scan is a module, and one finds its weight by itself."""

    def __init__(self):
        super().__init__()
        self.first, self.second = state_wise(Gated()), Gated()

    def forward(self, x):
        x = checkpoint(self.first, x, use_reentrant=False)[0]
        out, state = state_wise(lambda x, **state: self.second(x, **state))(x)
        return out.square().sum() + state.sum()


@pytest.mark.parametrize("length", [2, 11])
def test_state_wise_gives_weights_their_gradients(length):
    reference, x = Stack(), randn(2, length, 3)
    reference(x).backward()

    def run(mesh):
        model = parallelize_module(Stack(), mesh, ContextParallel(strict=True))
        model(x).backward()
        assert_same_gradients(model, reference)

    on_threads(3, run)


def test_state_wise_refuses_what_is_not_linear_as_declared():
    def squashed(x, initial_state=None):
        out, state = gated_scan(x, x, initial_state)
        return out, state.tanh()

    def run(mesh):
        x = distribute_tensor(randn(1, 8, 2, 3), mesh, [ZigZagShard(1)], src_data_rank=None)
        with pytest.raises(RuntimeError, match="does not change linearly"):
            state_wise(squashed)(x)
        with pytest.raises(RuntimeError, match='Use transition="matrix"'):
            state_wise(delta_scan, state="state")(x, x)
        with pytest.raises(TypeError, match="its output and its final state"):
            state_wise(lambda x, initial_state: x)(x)

    on_threads(2, run)


def test_what_travels_does_not_grow_with_the_length(received):  # noqa: F811
    def run(mesh):
        counts = []
        for length in (12, 48):
            x = distribute_tensor(randn(1, length, 6), mesh, [ZigZagShard(1)], src_data_rank=None)
            state_wise(gated_scan)(x, x)
            with received() as count:
                state_wise(gated_scan)(x, x)
            counts.append(count.bytes)
        assert counts[0] == counts[1] > 0

    on_threads(3, run)


def test_auto_passes_the_state_for_few_heads_and_slow_links():
    def run(mesh):
        x = distribute_tensor(torch.empty(1, 2**16), mesh, [ZigZagShard(1)], src_data_rank=None)
        costs = 32 * 128 * 128, 2**16 * 4 * 4096 * 2, 1.7  # the delta rule of Qwen3-Next
        x._context.profile = fast = Profile.typical("cuda")
        assert not prefers_state(x, 16, *costs) and prefers_state(x, 2, *costs)
        x._context.profile = Profile(**{**vars(fast), "bandwidth": 1e10})
        assert prefers_state(x, 16, *costs)

    on_threads(4, run)
