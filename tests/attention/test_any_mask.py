"""Every form of mask, with and without a score_mod, against the dense definition in fp64."""

import math

import pytest
import torch
from torch.nn.attention.flex_attention import AuxRequest, create_block_mask, flex_attention
from torch.nn.functional import scaled_dot_product_attention as sdpa

from dtensor_cp import LoadBalancedShard, attention, distribute_tensor, masks, plan
from dtensor_cp._kernels.tiled import backend as tiles
from dtensor_cp.masks._function import FunctionMask
from tests.attention.test_attention import check, leaves, qkv, spread, with_gradients
from tests.helpers.harness import assert_matches, on_threads, randint, randn, ranks, whole
from tests.helpers.models import causal_mask, dense_attention

N = 323
Q, K = torch.arange(N)[:, None], torch.arange(N)
LENGTHS = [150, 0, 3, 130, 40]
DOCUMENT = torch.arange(5).repeat_interleave(torch.tensor(LENGTHS))
BLOCKS = [randint(3, 9, 9, seed=seed) == 0 for seed in range(2)]
# Each a mask_mod, which also gives the dense mask when called with a column and a row of indices.
PATTERNS = {
    "causal": lambda b, h, q, k: k <= q,
    "window": lambda b, h, q, k: (k <= q) & (q - k < 50),
    "documents": lambda b, h, q, k: (DOCUMENT[q] == DOCUMENT[k]) & (k <= q),
    "prefix": lambda b, h, q, k: (k <= q) | (k < 140),
    "dilated": lambda b, h, q, k: ((q - k).abs() <= 60) & ((q - k) % 3 == 0),
    "neighbourhood": lambda b, h, q, k: (
        ((q // 19 - k // 19).abs() < 3) & ((q % 19 - k % 19).abs() < 4)
    ),
    "empty rows": lambda b, h, q, k: (k <= q) & (q % 7 != 0) & (q < 250),
    "random blocks": lambda b, h, q, k: BLOCKS[0][q // 40, k // 40],
    "other random blocks": lambda b, h, q, k: BLOCKS[1][q // 37, k // 64],
}
BUILT_IN = {
    "causal": masks.causal(),
    "window": masks.sliding_window(50),
    "documents": masks.documents(LENGTHS),
    "prefix": masks.prefix_lm(140),
}


def by_position(score, b, h, q_idx, kv_idx):
    return score * (1 + (q_idx % 4) / 4) - (h + 1) * (q_idx - kv_idx).abs() / 64


def dense_by_position(scores):
    heads = torch.arange(scores.size(1))[:, None, None]
    return by_position(scores, None, heads, Q, K)


@pytest.mark.parametrize(
    "world_size", [1, 3, *(pytest.param(n, marks=pytest.mark.slow) for n in (2, 4, 8))]
)
@pytest.mark.parametrize("pattern", PATTERNS)
@pytest.mark.parametrize("modified", [False, True])
def test_outputs_lse_and_gradients(world_size, pattern, modified):
    mask_mod, inputs = PATTERNS[pattern], qkv(N, heads=2, kv_heads=1, batch=1)
    dense, score_mod = mask_mod(0, 0, Q, K), by_position if modified else None
    blocks = create_block_mask(mask_mod, None, None, N, N, "cpu", 64)
    expected = with_gradients(
        lambda *t: dense_attention(*t, dense, modify=dense_by_position if modified else None),
        leaves(inputs),
    )

    def flex(*tensors):
        options = {"enable_gqa": True, "return_aux": AuxRequest(lse=True)}
        out, aux = flex_attention(*tensors, score_mod, blocks, **options)
        return out, aux.lse

    def direct(mask):
        return lambda *tensors: attention(*tensors, mask, score_mod=score_mod, return_lse=True)

    forms = [(flex, blocks), *((direct(m), m) for m in (BUILT_IN.get(pattern, dense), mask_mod))]

    def run(mesh):
        for function, mask in forms:
            placement = LoadBalancedShard.for_mask(2, mask, N, world_size)
            sharded = [distribute_tensor(t, mesh, [placement]) for t in leaves(inputs)]
            for actual, wanted in zip(with_gradients(function, sharded), expected, strict=True):
                assert_matches(actual, wanted)

    on_threads(world_size, run)


def test_sharded_queries_under_a_given_table_with_whole_keys_in_fp16():
    length, cuts = 4096, randint(4096, 11, seed=5).sort().values
    lengths = torch.tensor([0, *cuts, length]).diff().tolist()
    numbers = torch.arange(12).repeat_interleave(torch.tensor(lengths))
    table = torch.randperm(32, generator=torch.Generator().manual_seed(0)).view(4, 8)
    inputs = [randn(1, 16, length, 64, seed=i, dtype=torch.float16) for i in range(3)]

    def one_by_one(*tensors):
        parts = zip(*(t.split(lengths, 2) for t in tensors), strict=True)
        return torch.cat([sdpa(*part, is_causal=True) for part in parts], 2)

    def mask_mod(b, h, q, k):
        return (numbers[q] == numbers[k]) & (k <= q)

    blocks = create_block_mask(mask_mod, None, None, length, length, "cpu")
    exact = with_gradients(one_by_one, leaves(inputs, torch.float64))
    single = with_gradients(one_by_one, leaves(inputs))

    def run(mesh):
        q, k, v = leaves(inputs)
        q = distribute_tensor(q, mesh, [LoadBalancedShard(2, table)])
        ours = with_gradients(lambda *t: flex_attention(*t, block_mask=blocks), [q, k, v])
        assert ours[0].placements == q.placements
        for got, one_device, truth in zip(ours, single, exact, strict=True):
            assert (whole(got) - truth).abs().max() <= 2 * (one_device - truth).abs().max()

    on_threads(4, run)


@pytest.mark.parametrize("form", ["built-in", "BlockMask", "mask_mod", "tensor"])
def test_hidden_tiles_are_skipped_in_each_batch_row(monkeypatch, form):
    mask, pairs, choose = (
        masks.documents([[256] * 2, [128] * 4], causal=False),
        [],
        tiles.choose_kernel,
    )
    positions = torch.arange(512)
    dense = mask(torch.arange(2).view(2, 1, 1, 1), 0, positions[:, None], positions)
    given = {
        "built-in": mask,
        "BlockMask": create_block_mask(mask, 2, None, 512, 512, "cpu"),
        "mask_mod": lambda b, h, q, k: mask(b, h, q, k),
        "tensor": dense,
    }[form]

    def noting(lengths, is_causal, make=tiles._document_mask):
        mask = make(lengths, is_causal)
        mask.documents = lengths
        return mask

    def counting(q, k, v, scoring):
        area = sum(n * n for n in getattr(scoring.bias, "documents", ())) or q.size(2) * k.size(2)
        pairs.append(q.size(0) * q.size(1) * area)
        return choose(q, k, v, scoring)

    monkeypatch.setattr(tiles, "_document_mask", noting)
    monkeypatch.setattr(tiles, "choose_kernel", counting)
    check(3, qkv(512), lambda *t: attention(*t, given), lambda *t: dense_attention(*t, dense)[0])
    assert sum(pairs) == 4 * dense.sum()


def test_a_mask_mod_is_searched_once_until_what_it_captures_changes(monkeypatch):
    searches, search = [], FunctionMask._search
    monkeypatch.setattr(FunctionMask, "_search", lambda *a: searches.append(1) or search(*a))
    inputs, limit = qkv(N), torch.tensor([17])
    for expected_searches, value in [(1, 17), (1, 17), (2, 290)]:
        limit.numpy()[0] = value  # behind autograd's back
        out = attention(*inputs, lambda b, h, q, k: k < limit[0])
        assert_matches(out, dense_attention(*inputs, value > K)[0])
        assert len(searches) == expected_searches


def test_a_learned_bias_that_hides_other_tiles_in_each_batch_row():
    hidden = torch.stack([K >= 100, K < 200])[:, None, None]
    inputs = [*qkv(N), randn(2, 1, N, N).masked_fill(hidden, -math.inf)]
    check(2, inputs, sdpa, lambda *t: dense_attention(*t)[0])


@pytest.mark.parametrize("return_lse", [False, True])
@pytest.mark.parametrize("capped", [False, True])
def test_sinks_soft_capping_and_alibi(return_lse, capped):
    mask, slopes = PATTERNS["empty rows"], 2.0 ** -torch.arange(1, 5)

    def score_mod(score, b, h, q_idx, kv_idx):
        return 3 * torch.tanh(score / 3) - slopes[h] * (q_idx - kv_idx)

    def ours(q, k, v, sinks):
        modify = score_mod if capped else None
        return attention(q, k, v, mask, score_mod=modify, sinks=sinks, return_lse=return_lse)

    def dense(q, k, v, sinks):
        scores = q @ k.mT / math.sqrt(8)
        if capped:
            scores = 3 * (scores / 3).tanh() - slopes[:, None, None] * (Q - K)
        scores = scores.masked_fill(~mask(0, 0, Q, K), -math.inf)
        scores = torch.cat([scores, sinks[:, None, None].expand(2, -1, N, 1)], -1)
        out = scores.softmax(-1)[..., :-1] @ v
        return (out, scores.logsumexp(-1)) if return_lse else out

    check(3, [*qkv(N), randn(4)], ours, dense, "shuffled")


@ranks(2)
def test_a_plan_stands_for_its_mask(mesh):
    made, inputs = plan(masks.documents(LENGTHS), N, 2), qkv(N)
    expected, _ = dense_attention(*inputs, PATTERNS["documents"](0, 0, Q, K))
    assert_matches(attention(*spread(mesh, inputs), made), expected)
    assert_matches(attention(*inputs, made), expected)


@ranks(2)
def test_bad_input_names_its_cause(mesh):
    tensors = spread(mesh, qkv(20))
    with pytest.raises(ValueError, match="plan is for 20 tokens on 4 ranks, but there are 20 on 2"):
        attention(*tensors, plan(None, 20, 4))
    with pytest.raises(ValueError, match="list of masks"):
        attention(*tensors, plan([None, masks.causal()], 20, 2))
    with pytest.raises(ValueError, match="each of the 4 query heads"):
        attention(*tensors, sinks=torch.zeros(2))
    with pytest.raises(ValueError, match="must return one"):
        attention(*tensors, lambda b, h, q, k: causal_mask(20)[q])
    with pytest.raises(ValueError, match=r"BlockMask for batch and heads \(3, 1\)"):
        attention(*tensors, create_block_mask(masks.causal(), 3, 1, 20, 20, "cpu"))
    with pytest.raises(TypeError, match="not str"):
        attention(*tensors, "causal")
