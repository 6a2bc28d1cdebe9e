"""Attention that is written by hand, or masked by a top-k: queries and scores stay sharded."""

import math

import pytest
import torch
import torch.nn.functional as F
from torch.distributed.tensor import DTensor

from dtensor_cp import GatherWarning
from dtensor_cp._core.runs import as_index
from dtensor_cp._tensor.deferred import DeferredTensor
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


def top_k(x, other, S):
    index = (x @ other.mT).masked_fill(~causal(S), -math.inf)
    mask = index >= index.topk(min(S, 3)).values[..., -1:]
    return F.scaled_dot_product_attention(heads(x), heads(other), heads(x), mask[:, None]), mask


def learned_bias(x, other):
    bias, k = (x @ other.mT)[:, None], heads(other)[:, :1]
    return F.scaled_dot_product_attention(heads(x), k, k, bias, scale=0.3, enable_gqa=True), bias


@ranks(3)
@pytest.mark.parametrize("op", [by_matmul, by_einsum, by_baddbmm, top_k, learned_bias])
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
