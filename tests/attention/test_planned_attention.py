"""Attention under the built-in masks and the planner's placements, against the dense fp64 one."""

from collections import Counter

import pytest
import torch
import torch.distributed as dist

from dtensor_cp import LoadBalancedShard, attention, distribute_tensor, masks, plan
from dtensor_cp._ops.attention import sharded_attention
from tests.helpers import mask_cases as cases
from tests.helpers.harness import assert_matches, on_threads, randn, shuffled
from tests.helpers.models import dense_attention

N = 331
PACKED = [[120, 0, 7, 204], [120, 210, 1]]
CASES = {
    "window": cases.window(N, 150),
    "prefix": cases.prefix(N, 77),
    "documents": cases.documents(PACKED[0]),
    "documents by row": cases.documents(PACKED),
    "windows in documents": cases.documents(PACKED, False) & cases.two_sided(N, 30, 30),
    "empty rows": cases.padding(torch.arange(N) >= torch.tensor([[40], [N]])) & cases.causal(N),
    "many holes": cases.padding(cases.holes(N, 0.5)) & cases.prefix(N, 9),
    "offset": cases.offset(cases.window(N, 140) & cases.documents(PACKED), 200),
}
SLOPES = randn(2, 2, seed=5) / 50


def score_mod(score, b, h, q_idx, kv_idx):
    return score + SLOPES[b, h] * (q_idx - 2 * kv_idx)


def modify(scores):
    rows, keys = map(torch.arange, scores.shape[2:])
    return scores + SLOPES[..., None, None] * (rows[:, None] - 2 * keys)


def qkv(q_len, k_len):
    shapes = [(2, 2, q_len, 8), (2, 1, k_len, 8), (2, 1, k_len, 8)]
    return [randn(*shape, seed=i).requires_grad_() for i, shape in enumerate(shapes)]


def with_gradients(outputs, inputs):
    loss = sum((out.where(out.isfinite(), 0) * randn(*out.shape, seed=9)).sum() for out in outputs)
    return [*outputs, *torch.autograd.grad(loss, inputs)]


def check(case, world_size, place, modified=False):
    lengths = case.dense.shape[1:]
    inputs = qkv(*lengths)
    state = dense_attention(*inputs, case.dense[:, None], modify=modify if modified else None)
    # Without a gradient for the lse, backward takes the fused kernel; with one, the other.
    used = 1 + modified
    expected = [state[1], *with_gradients(state[:used], inputs)]

    def run(mesh):
        inputs = [distribute_tensor(t, mesh, [place(t.size(2))]) for t in qkv(*lengths)]
        state = attention(
            *inputs, case.mask, score_mod=score_mod if modified else None, return_lse=True
        )
        actual = [state[1], *with_gradients(state[:used], inputs)]
        for got, wanted in zip(actual, expected, strict=True):
            assert_matches(got, wanted)

    on_threads(world_size, run)


@pytest.mark.parametrize("world_size", [1, 2, 3, 4, 8])
@pytest.mark.parametrize("name", [name for name in CASES if name != "offset"])
def test_planned(name, world_size):
    case = CASES[name]
    check(case, world_size, lambda n: LoadBalancedShard.for_mask(2, case.mask, n, world_size))


@pytest.mark.parametrize("modified", [False, True])
@pytest.mark.parametrize("name", CASES)
def test_scattered(name, modified):
    check(CASES[name], 3, lambda n: shuffled(2, n, 3, block_size=19), modified)


def test_fewer_tokens_than_ranks():
    case = cases.documents([[2, 0, 3], [5]])
    check(case, 8, lambda n: LoadBalancedShard.for_mask(2, case.mask, n, 8))


def test_batch_rows_drop_different_weights():
    # Rows 0 and 1 have the same tiles, but row 2 makes each a tile of its own.
    mask = masks.documents([[32], [32], [1, 31]])
    q, v = torch.zeros(3, 1, 32, 32), torch.eye(32).repeat(3, 1, 1, 1).requires_grad_()
    weights, _ = sharded_attention(q, q, v, mask, dropout_p=0.5)
    assert not torch.equal(weights[0], weights[1])
    weights.sum().backward()
    assert_matches(v.grad[..., 0], weights.sum(2))


@pytest.mark.parametrize("world_size", [3, 8])
@pytest.mark.parametrize("name", ["window", "documents", "documents by row"])
def test_the_bytes_that_travel_are_the_plans(name, world_size, monkeypatch):
    mask = CASES[name].mask
    made = plan(mask, N, world_size, placement=LoadBalancedShard.for_mask(2, mask, N, world_size))
    sent, received, real = Counter(), Counter(), dist.all_to_all_single

    def counted(output, message, *args, **kwargs):
        sent[dist.get_rank()] += message.nbytes
        received[dist.get_rank()] += output.nbytes
        return real(output, message, *args, **kwargs)

    def run(mesh):
        rank, token = mesh.get_local_rank(), 2 * 1 * (8 + 8) * 8
        inputs = [distribute_tensor(t, mesh, [made.placement]) for t in qkv(N, N)]
        attention(*inputs, mask)  # the first call also checks that the ranks agree
        sent[rank] = received[rank] = 0
        out = attention(*inputs, mask, strategy="sparse").to_local()
        outgoing, incoming = made.keys_sent[rank] * token, made.bytes_received(token)[rank]
        assert (sent[rank], received[rank]) == (outgoing, incoming)
        # Backward fetches the keys again, and returns their gradients.
        out.sum().backward()
        assert (sent[rank], received[rank]) == (2 * outgoing + incoming, 2 * incoming + outgoing)

    monkeypatch.setattr(dist, "all_to_all_single", counted)
    on_threads(world_size, run)
    assert sum(made.keys_sent) > 0
