"""Attention that is written by hand, or masked by a top-k: queries and scores stay sharded."""

import math

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.distributed.tensor import DTensor
from torch.distributed.tensor.parallel import parallelize_module
from torch.multiprocessing.reductions import StorageWeakRef
from torch.utils.checkpoint import checkpoint

from dtensor_cp import ContextParallel, GatherWarning
from dtensor_cp._core.runs import as_index
from dtensor_cp._tensor.deferred import DeferredTensor
from dtensor_cp._tensor.sharded import shard_of
from tests.helpers.harness import assert_matches, on_threads, randn, ranks
from tests.helpers.traffic import received  # noqa: F401
from tests.ops.test_ops import SETTINGS, B, D, assert_exact, heads, sharded


def causal(length):
    return torch.ones(length, length, dtype=torch.bool).tril()


def by_matmul(x, other, S):
    scores = (heads(x) @ heads(other).mT).masked_fill(~causal(S), -math.inf)
    return scores.softmax(-1) @ heads(other), scores


def by_einsum(x, other, ids):
    """The keys come first, and so does their bias."""
    scores = ids[:, None] + torch.einsum("bkd,bqd->bqk", other, x)
    return torch.einsum("bkd,bqk->bqd", other, scores.softmax(-1)), scores


def by_baddbmm(x, other):
    scores = other[:, None, :, 0].baddbmm(batch1=x, batch2=other.mT, beta=0.5, alpha=2)
    return torch.bmm(scores.softmax(-1), mat2=other), scores


def by_triangles(x, other):
    scores = x @ other.mT
    hidden = torch.ones_like(scores, dtype=torch.bool).triu_(1)
    weights = scores.masked_fill(hidden, -math.inf).softmax(-1) + scores.mT.triu(2).mT.tril(-3)
    return weights @ other, weights


def top_k(x, other, S):
    index = (x @ other.mT).masked_fill(~causal(S), -math.inf)
    mask = index >= index.topk(min(S, 3)).values[..., -1:]
    return F.scaled_dot_product_attention(heads(x), heads(other), heads(x), mask[:, None]), mask


def learned_bias(x, other):
    bias, k = (x @ other.mT)[:, None], heads(other)[:, :1]
    return F.scaled_dot_product_attention(heads(x), k, k, bias, scale=0.3, enable_gqa=True), bias


@ranks(3)
@pytest.mark.parametrize(
    "op", [by_matmul, by_einsum, by_baddbmm, by_triangles, top_k, learned_bias]
)
def test_the_rows_of_scores_stay_with_their_queries(mesh, op):
    for length, placement in SETTINGS:
        out, scores = assert_exact(op, mesh, length, placement)
        own = sharded(randn(B, length), mesh, placement).to_local().size(1)
        assert length == 1 or scores.to_local().shape[-2:] == (own, length)
        assert length == 1 or out.to_local().size(-2) == own


@ranks(3)
def test_one_query_leaves_the_keys_where_they_are(mesh, received):  # noqa: F811
    def attend(x):
        return (x[:, -1:] @ x.mT).softmax(-1) @ x

    def traffic(length):
        x = sharded(randn(B, length, D), mesh)
        with received() as count:
            out = attend(x)
        assert_matches(out, attend(randn(B, length, D)))
        return count.bytes

    assert traffic(12) == traffic(48)


class Selecting(nn.Module):
    def forward(self, x):
        mask = (x.detach() @ x.detach().roll(1, 2).mT)[:, None] > 3  # some rows see nothing
        rows = shard_of(mask) if isinstance(mask, DTensor) else mask
        self.mask = StorageWeakRef(rows.untyped_storage())
        return F.scaled_dot_product_attention(heads(x), heads(x), heads(x), mask).sum((1, 3))


@ranks(3)
@pytest.mark.parametrize("strategy", ["auto", "ring", "all_gather", "ulysses"])
def test_under_a_top_k_mask_backward_fetches_the_keys_again(mesh, strategy):
    layer = parallelize_module(Selecting(), mesh, ContextParallel(strategy=strategy, strict=True))
    x, saved = randn(B, 24, D).requires_grad_(), []
    with torch.autograd.graph.saved_tensors_hooks(lambda t: saved.append(t) or t, lambda t: t):
        out = layer(x)
    assert max(t.numel() for t in saved if t.is_floating_point()) == x.numel() // 3
    results = [(y, *torch.autograd.grad(y.square().sum(), x)) for y in (out, Selecting()(x))]
    for actual, expected in zip(*results, strict=True):
        assert_matches(actual, expected)


@ranks(2)
def test_a_checkpoint_frees_a_top_k_mask(mesh):
    layer, x = Selecting(), sharded(randn(B, 9, D), mesh).requires_grad_()
    out = checkpoint(layer, x, use_reentrant=False)
    assert layer.mask.expired()
    plain = randn(B, 9, D).requires_grad_()
    out.sum().backward()
    layer(plain).sum().backward()
    assert_matches(x.grad, plain.grad)


def test_gathering_the_scores_themselves_warns():
    def run(mesh):
        scores = sharded(torch.ones(1, 1025, 1025), mesh)
        return scores[:, :4] @ scores

    with pytest.warns(GatherWarning, match="matmul"):
        on_threads(2, run)


def compacted(x, mask, S, capacity):
    slots = (mask.cumsum(1) - 1).clamp(min=0)[..., None].expand_as(x)
    return x.new_zeros(B, capacity, D).scatter_add_(1, slots, x * mask[..., None])


INDEXER_OPS = {
    "dropping padding": lambda x, mask, S: compacted(x, mask, S, S),
    "into a longer buffer": lambda x, mask, S: compacted(x, mask, S, S + 2),
    "searchsorted": lambda ids, labels: (
        torch.searchsorted(ids.cumsum(1), ids * 3, right=True, out_int32=True),
        torch.searchsorted(labels[0].cumsum(0), torch.atleast_3d(ids)),
    ),
}


@ranks(3)
@pytest.mark.parametrize("name", INDEXER_OPS)
def test_what_an_indexer_does_needs_no_gather(mesh, name):
    for length, placement in SETTINGS:
        assert_exact(INDEXER_OPS[name], mesh, length, placement)


@ranks(2)
def test_a_deferred_mask_is_built_only_where_it_is_needed(mesh):
    dense, built = causal(7).double(), []

    def build():
        built.append(True)
        return dense.clone()

    def cut(dim, runs):
        return dense.index_select(dim, as_index(runs))

    mask, scores = DeferredTensor(dense, (7, 7), build, cut), sharded(randn(7, 7), mesh, dim=0)
    hidden = ~mask[..., :7].to(torch.bool)
    result = (mask + scores).masked_fill(hidden, 0)
    assert isinstance(result, DTensor) and not built
    assert_matches(result, (dense + randn(7, 7)).tril())
    # A change in place counts from then on, and does not reach what was computed before.
    mask[:, 0] = 5
    assert_matches((scores * 0 + mask)[:, 0], torch.full((7,), 5.0).double())
    assert_matches(hidden.sum(), torch.tensor(21))
