"""``tree_decode`` and ``ShardedKVCache``."""

import copy
import math

import pytest
import torch
import torch.nn.functional as F
from torch.distributed.tensor.parallel import parallelize_module

from dtensor_cp import ContextParallel, ShardedKVCache, ZigZagShard, distribute_tensor, tree_decode
from dtensor_cp._decode.schedule import decoding_collectives
from dtensor_cp._kernels.tiled import decode
from tests.helpers.decode_cases import attended, collectives_run, last_queries
from tests.helpers.harness import (
    assert_matches,
    on_threads,
    placement_named,
    randint,
    randn,
    ranks,
    whole,
)

OPTIONS = {"scale": 0.7, "softcap": 2.0, "sinks": randn(6, seed=9)}


def inputs(queries, keys, batch=2, dtype=torch.float64):
    shapes = (6, queries, 8), (2, keys, 8), (2, keys, 5)
    return [randn(batch, *shape, seed=i, dtype=dtype) for i, shape in enumerate(shapes)]


def own(mesh, *tensors, sizes=None):
    parts = (
        t.tensor_split(mesh.size(), 2) if sizes is None else t.split(sizes, 2) for t in tensors
    )
    return [part[mesh.get_local_rank()] for part in parts]


@pytest.mark.parametrize("heads", [1, pytest.param(16, marks=pytest.mark.slow)])
def test_64000_half_precision_keys(heads):
    generator = torch.Generator().manual_seed(0)
    k, v = (torch.rand(1, heads, 64_000, 128, generator=generator).sub_(0.5).half() for _ in "kv")
    q = 12 * randn(1, heads, 1, 128, dtype=torch.float16)  # far from an even average
    by_head = zip(*(t.split(1, 1) for t in (q, k, v)), strict=True)
    expected = torch.cat([attended(*head) for head in by_head], 1)
    for world_size in (1, 2, 4):
        for out in on_threads(world_size, lambda mesh: tree_decode(q, *own(mesh, k, v), mesh)):
            assert out.dtype == torch.float16
            torch.testing.assert_close(out.double(), expected, rtol=1e-3, atol=1e-6)


@pytest.mark.parametrize("sizes", [[20], [7, 0, 13], [0, 19, 1], [0, 0]])
@pytest.mark.parametrize("queries", [1, 4])
@pytest.mark.parametrize("window", [None, 1, 6])
@pytest.mark.parametrize("options", [{}, OPTIONS])
def test_uneven_shards(sizes, queries, window, options):
    q, k, v = inputs(queries, sum(sizes))
    expected = attended(q, k, v, last_queries(queries, sum(sizes), window), **options)

    def run(mesh):
        return tree_decode(q, *own(mesh, k, v, sizes=sizes), mesh, window=window, **options)

    first, *others = on_threads(len(sizes), run)
    assert_matches(first, expected)
    assert all(torch.equal(other, first) for other in others)
    assert_matches(tree_decode(q, k, v, window=window, **options), expected)


@ranks(2)
def test_queries_that_are_not_causal(mesh):
    q, k, v = inputs(4, 9)
    assert_matches(tree_decode(q, *own(mesh, k, v), mesh, causal=False), attended(q, k, v))


@pytest.mark.parametrize(("queries", "window"), [(1, None), (3, None), (3, 4)])
@ranks(3)
def test_each_row_has_its_own_length_and_unused_slots_hold_anything(mesh, queries, window):
    counts = torch.tensor([[5, 0, 2], [0, 0, 0], [1, 6, 6]])  # rows by ranks
    q, k, v = inputs(queries, 13, batch=3)
    lengths = counts[:, mesh.get_local_rank()]
    buffers = [torch.full_like(t[:, :, :6], math.nan) for t in (k, v)]
    expected = []
    for row, sizes in enumerate(counts.tolist()):
        whole = [t[row : row + 1, :, : sum(sizes)] for t in (k, v)]
        for buffer, part in zip(buffers, own(mesh, *whole, sizes=sizes), strict=True):
            buffer[row, :, : lengths[row]] = part[0]
        expected.append(
            attended(q[row : row + 1], *whole, last_queries(queries, sum(sizes), window))
        )
    assert_matches(
        tree_decode(q, *buffers, mesh, lengths=lengths, window=window), torch.cat(expected)
    )


@ranks(3)
def test_keys_in_any_order_and_left_padding(mesh):
    q, k, v = inputs(3, 25)
    held = placement_named("shuffled", 2, 25, 3).indices(25, 3, mesh.get_local_rank())
    padding = torch.tensor([[0], [20]])
    seen = last_queries(3, 25, 9) & (torch.arange(25) >= padding)[:, None, None]
    shards, options = (k[:, :, held], v[:, :, held]), {"window": 9, "positions": held - padding}
    assert_matches(tree_decode(q, *shards, mesh, **options), attended(q, k, v, seen))
    with collectives_run() as calls:
        out = tree_decode(q, *shards, mesh, query_start=[22, 2], **options)
    assert_matches(out, attended(q, k, v, seen))
    assert len(calls) == 1
    earlier = tree_decode(q[:, :, :1], *shards, mesh, positions=held, query_start=10)
    assert_matches(earlier, attended(q[:, :, :1], k[:, :, :11], v[:, :, :11]))


@pytest.mark.parametrize("keys", [10, 1000])
@ranks(4)
def test_a_step_is_one_collective_whose_size_ignores_the_keys(mesh, keys):
    q, k, v = inputs(1, keys, dtype=torch.bfloat16)
    with collectives_run() as calls:
        for _ in range(2):
            tree_decode(q, *own(mesh, k, v), mesh)
    (step,) = decoding_collectives(2, 6, 1, 5, torch.bfloat16, 4)
    hosts = "all_to_all_single", 4 * 8  # a group's first step finds its nodes
    assert calls == [hosts, *[("all_to_all_single", step.buffer_bytes)] * 2]
    assert step.sent_bytes == 3 * 2 * 6 * (5 + 1 + 4) * 4  # out, lse and fingerprint


@pytest.mark.parametrize(("heads", "queries"), [(2, 1), (8, 1), (8, 5)])
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
@pytest.mark.parametrize("transposed", [False, True])
def test_long_rows_in_pieces(monkeypatch, heads, queries, dtype, transposed):
    monkeypatch.setattr(decode, "_SCORES_IN_PIECE", 2**13)
    q = randn(2, heads, queries, 128, dtype=dtype)
    k, v = (randn(2, 4300, 2, 128, seed=seed, dtype=dtype).transpose(1, 2) for seed in (1, 2))
    k, v = (k, v) if transposed else (k.contiguous(), v.contiguous())
    seen = torch.stack([F.pad(last_queries(queries, n), (0, 4300 - n)) for n in (4300, 2100)])
    expected = attended(q, k, v, seen[:, None])
    with torch.autocast("cpu", enabled=dtype == torch.bfloat16):
        out = tree_decode(q.float(), k, v, lengths=[4300, 2100])
    torch.testing.assert_close(out.double(), expected, rtol=torch.finfo(dtype).eps, atol=1e-6)


@pytest.mark.parametrize("poisoned", range(3))
@ranks(2)
def test_a_nan_that_is_seen_stays_visible(mesh, poisoned):
    q, k, v = tensors = inputs(2, 8)
    tensors[poisoned][0, :, 0] = math.nan
    out = tree_decode(q, *own(mesh, k, v), mesh, sinks=OPTIONS["sinks"])
    assert out[0, :, 0].isnan().all() and out[1].isfinite().all()


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"q": randn(2, 5, 1, 8)}, "KV heads must divide"),
        ({"q": randn(2, 6, 8)}, "q must be"),
        ({"q": randn(2, 6, 1, 7)}, "head_dim of 8"),
        ({"v": randn(2, 2, 3, 5)}, "agree in all but head_dim"),
        ({"q": randn(2, 6, 1, 8).float()}, "share the dtype"),
        ({"q": randn(2, 6, 1, 8).to("meta")}, "meta and cpu"),
        ({"window": 0}, "window must be"),
        ({"window": 2, "causal": False}, "needs causal=True"),
        ({"softcap": 0}, "softcap must be"),
        ({"sinks": randn(2)}, "each of the 6 query heads"),
        ({"lengths": [1]}, "lengths must hold integers"),
        ({"lengths": [1, 5]}, "from 0 to 4"),
        ({"positions": randn(4)}, "positions must hold integers"),
        ({"query_start": [1, 2, 3]}, "query_start must hold"),
    ],
)
def test_bad_arguments(changes, message):
    with pytest.raises(ValueError, match=message):
        tree_decode(**dict(zip("qkv", inputs(1, 4), strict=True)) | changes)


def test_gradients_are_refused():
    q, k, v = inputs(1, 4)
    with pytest.raises(RuntimeError, match=r"torch\.no_grad"):
        tree_decode(q.requires_grad_(), k, v)


def sharded(mesh, name, *tensors):
    placement = placement_named(name, 2, tensors[0].size(2), mesh.size())
    return [distribute_tensor(t, mesh, [placement], src_data_rank=None) for t in tensors]


@pytest.mark.parametrize("name", ["zigzag", "shuffled", "contiguous"])
@pytest.mark.parametrize(("window", "options"), [(None, {}), (11, OPTIONS)])
@ranks(1, 3)
def test_a_cache_through_chunks_steps_crops_and_beams(mesh, name, window, options):
    cache = ShardedKVCache(mesh, window=[None, window])
    _, all_k, all_v = inputs(1, 0)
    real = torch.ones(2, 0, dtype=torch.bool)
    script = "chunk 2, step 1, chunk 30, crop -4, step 1, step 5, crop -3, beams 0, chunk 9, step 2"
    for seed, (action, count) in enumerate(line.split() for line in script.split(", ")):
        count, batch = int(count), len(real)
        if action == "crop":
            cache.crop(count)
            all_k, all_v, real = all_k[:, :, :count], all_v[:, :, :count], real[:, :count]
        elif action == "beams":
            cache.reorder([1, 1, 0])
            all_k, all_v, real = (t[[1, 1, 0]] for t in (all_k, all_v, real))
        else:
            q, k, v = new = [t.roll(seed, 3) for t in inputs(count, count, batch)]
            all_k, all_v = torch.cat([all_k, k], 2), torch.cat([all_v, v], 2)
            real = torch.cat([real, randint(5, batch, count, seed=seed) > 0], 1)
            new = sharded(mesh, name, *new) if action == "chunk" else new
            with collectives_run() as calls:
                cache.append(*new[1:], layer=1)
            assert not calls
            out = cache.attend(new[0], 1, attention_mask=real, **options)
            seen = last_queries(count, real.size(1), window) & real[:, None, None]
            assert type(out) is type(new[0])
            assert_matches(out, attended(q, all_k, all_v, seen, **options))
        assert cache.length(1) == real.size(1)
        k, v = cache.tensors(1)
        assert_matches(k, all_k[:, :, -k.size(2) :])
        assert_matches(v, all_v[:, :, -k.size(2) :])


@ranks(2)
def test_a_growing_cache_stays_even_and_is_not_copied(mesh):
    q, k, v = inputs(1, 2600, batch=1)
    cache, per_token = ShardedKVCache(mesh), (k.nbytes + v.nbytes) // 2600
    cache.append(*sharded(mesh, "zigzag", k[:, :, :1000], v[:, :, :1000]))
    pages = cache._layer(0).pages
    address = pages.sample[0].data_ptr()
    for stop in range(1001, 2601):
        cache.append(k[:, :, stop - 1 : stop], v[:, :, stop - 1 : stop])
        assert cache.nbytes <= 1.1 / 2 * stop * per_token
    assert pages.sample[0].data_ptr() == address and 1 < len(pages.parts()) <= 4
    assert cache.tensors()[0].to_local().size(2) == 1300
    assert_matches(cache.attend(q), attended(q, k, v))
    cache.crop(100)
    assert cache.nbytes <= 100 * per_token
    assert_matches(cache.attend(q), attended(q, k[:, :, :100], v[:, :, :100]))


@ranks(2)
def test_a_window_bounds_the_memory(mesh):
    q, k, v = inputs(1, 900, batch=1)
    cache = ShardedKVCache(mesh, window=40)
    cache.append(*sharded(mesh, "zigzag", k[:, :, :600], v[:, :, :600]))
    for stop in range(601, 901):
        cache.append(k[:, :, stop - 1 : stop], v[:, :, stop - 1 : stop])
        assert cache.nbytes <= 100 * (k.nbytes + v.nbytes) // 900
    with pytest.raises(ValueError, match="were evicted"):
        cache.crop(-2)
    assert_matches(cache.attend(q), attended(q, k[:, :, -40:], v[:, :, -40:]))
    cache.crop(0)
    cache.append(k[:, :, :3], v[:, :, :3])
    assert_matches(cache.attend(q), attended(q, k[:, :, :3], v[:, :, :3]))


@ranks(2)
def test_a_copy_of_a_cache_goes_its_own_way_even_out_of_inference_mode(mesh):
    q, k, v = inputs(1, 9)
    cache = ShardedKVCache(mesh)
    with torch.inference_mode():
        cache.append(*sharded(mesh, "zigzag", k[:, :, :6], v[:, :, :6]))
        cache.reorder([0, 1])
        twin = copy.deepcopy(cache)
    twin.append(k[:, :, 6:], v[:, :, 6:])
    cache.append(-k[:, :, 6:], v[:, :, 6:])
    assert_matches(twin.attend(q), attended(q, k, v))


@ranks(2)
def test_keys_that_are_split_by_heads_are_moved(mesh):
    q, k, v = inputs(1, 9)
    cache = ShardedKVCache(mesh)
    cache.append(distribute_tensor(k, mesh, [ZigZagShard(1)]), v)
    assert_matches(cache.attend(q), attended(q, k, v))


class Cached(torch.nn.Module):
    def forward(self, q, k, v, cache):
        cache.append(k, v)
        return cache.attend(q)


@ranks(2)
def test_a_styled_module_splits_a_prompt_but_not_a_step(mesh):
    module, cache = (
        parallelize_module(Cached(), mesh, ContextParallel(seq_dim=2)),
        ShardedKVCache(mesh),
    )
    tensors = inputs(70, 70)
    chunks = zip(*(t.split([5, 33, 32], 2) for t in tensors), strict=True)
    outs = [module(*chunk, cache) for chunk in chunks]
    assert [type(out) is torch.Tensor for out in outs] == [False, False, True]
    assert_matches(torch.cat(list(map(whole, outs)), 2), attended(*tensors, last_queries(70, 70)))


@ranks(2)
def test_bad_uses_of_a_cache(mesh):
    q, k, v = inputs(5, 4)
    cache = ShardedKVCache(mesh, window=[None])
    with pytest.raises(ValueError, match="is empty"):
        cache.attend(q)
    cache.append(k, v)
    mistakes = {
        "only 4 tokens": lambda: cache.attend(q),
        "must match the cached ones": lambda: cache.append(k[:1], v[:1]),
        "no layer 1": lambda: cache.append(k, v, 1),
        "from 0 to 1": lambda: cache.reorder([2]),
        "whole sequence": lambda: cache.attend(q[:, :, :1], attention_mask=torch.ones(2, 1)),
        "window must be": lambda: ShardedKVCache(mesh, window=0),
    }
    for message, mistake in mistakes.items():
        with pytest.raises(ValueError, match=message):
            mistake()
    with pytest.raises(RuntimeError, match=r"torch\.no_grad"):
        cache.append(k.requires_grad_(), v)
    assert cache.length() == 4
