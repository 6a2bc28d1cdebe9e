"""Generated masks, placements, schedules and heads, against the dense definition."""

import math
from itertools import accumulate, product
from unittest import mock

import torch
from hypothesis import strategies as st
from torch.distributed.tensor import Shard
from torch.nn.attention.flex_attention import create_block_mask

from dtensor_cp import LoadBalancedShard, ZigZagShard, attention, distribute_tensor
from dtensor_cp._attention import dispatch
from dtensor_cp._core.runs import as_index
from dtensor_cp._kernels.tiled.backend import with_documents_joined
from dtensor_cp._planning.rank_plan import plan_rank
from dtensor_cp._planning.schedules import QUERIES, STRATEGIES, schedule_for
from dtensor_cp._planning.ulysses import members, slots, split_heads
from dtensor_cp.masks._base import Kind, Tile, batch_slice
from dtensor_cp.placements import _layout_of
from tests.helpers import mask_cases as cases
from tests.helpers.generated import generated, randoms
from tests.helpers.harness import assert_matches, on_threads, randn, shuffled
from tests.helpers.models import dense_attention

PLACEMENTS = ["zigzag", "contiguous", "shuffled", "planned"]
COMMON = {
    "rng": randoms,
    "world_size": st.sampled_from([2, 3, 4, 1, 5, 6, 8]),
    "strategy": st.sampled_from(["queries", "hybrid:N", *STRATEGIES]),
    "placement": st.sampled_from(PLACEMENTS),
    "kv_heads": st.integers(1, 3),
    "group": st.integers(1, 4),
}


def random_length(rng):
    """A few are long enough for several blocks of a mask, and for a triangle that is cut up."""
    return rng.randint(*rng.choices([(1, 8), (9, 60), (120, 420)], [6, 12, 1])[0])


def random_mask(rng, n):
    """With its dense form, for 2 batch rows. It may have fewer queries than keys."""

    def packing():
        cuts = rng.choices(range(n + 1), k=rng.choice([0, 1, 3, 8, n]))
        return torch.tensor([0, *sorted(cuts), n]).diff().tolist()

    def size():
        return rng.randint(0, rng.choice([n, n // 4]))

    leaves = [
        lambda: cases.causal(n),
        lambda: cases.window(n, size() + 1),
        lambda: cases.two_sided(n, size(), size()),
        lambda: cases.prefix(n, size()),
        lambda: cases.documents(packing(), rng.random() < 0.6),
        lambda: cases.documents([packing(), packing()], rng.random() < 0.6),
        lambda: cases.padding(cases.holes(n, rng.choice([0.1, 0.5, 0.9]), size())),
    ]
    case = rng.choice(leaves)()
    for _ in range(rng.choice([0, 0, 1, 2])):
        other = rng.choice(leaves)()
        case = case & other if rng.random() < 0.5 else case | other
    return cases.offset(case, rng.randrange(n)) if rng.random() < 0.2 else case


def placed(name, rng, case, length, world_size):
    if name == "planned" and case.dense.size(1) == case.dense.size(2):
        return LoadBalancedShard.for_mask(2, case.mask, length, world_size)
    if name in ("shuffled", "planned"):
        block_size = rng.randint(1 + length // 60, 1 + length // 3)
        return shuffled(2, length, world_size, block_size, rng.randrange(999))
    return {"zigzag": ZigZagShard(2), "contiguous": Shard(2), "by heads": Shard(1)}.get(name)


def spelled_out(strategy, rng, world_size):
    sizes = [size for size in range(1, world_size + 1) if world_size % size == 0]
    return strategy.replace("N", str(rng.choice(sizes)))


def in_form(form, case, heads):
    """The mask as `attention` is given it, and as the reference is."""
    dense = case.dense[:, None]
    if form == "built in":
        return case.mask, dense
    if form == "none":
        return None, None
    holes = randn(heads, *dense.shape[2:], seed=6) < 1
    dense = dense.expand(2, heads, -1, -1) & holes if form.endswith("by head") else dense
    if form.startswith(("additive", "learned")):
        bias = randn(*dense.shape, seed=7).masked_fill(~dense, -math.inf)
        return bias, bias
    table = dense.expand(2, heads, -1, -1)

    def mask_mod(b, h, q, k):
        return table[b, h, q, k]

    if form.startswith("BlockMask"):
        return create_block_mask(mask_mod, *table.shape, "cpu", 16), dense
    return mask_mod if form.startswith("mask_mod") else dense, dense


FORMS = ["bool", "additive", "learned", "mask_mod", "BlockMask"]


ANY_FORM = st.just("built in") | st.sampled_from(["none", *FORMS, *(f"{f} by head" for f in FORMS)])


@generated(quick=80, long=1500, form=ANY_FORM, **COMMON)
def test_attention(**drawn):
    check_attention(dtype=torch.float64, **drawn)


@generated(quick=60, long=1500, form=ANY_FORM, **COMMON)
def test_attention_in_fp32(**drawn):
    """The compiled kernel runs here, beside torch's."""
    check_attention(dtype=torch.float32, **drawn)


def check_attention(rng, world_size, strategy, placement, kv_heads, group, form, dtype):
    case = random_mask(rng, random_length(rng))
    q_len, k_len = case.dense.shape[1:]
    kv_heads, group = (kv_heads, group) if k_len < 100 else (1, min(group, 2))
    heads, sizes = kv_heads * group, [rng.randint(1, 3) for _ in range(2)]
    shapes = [(2, heads, q_len, sizes[0]), *((2, kv_heads, k_len, size) for size in sizes)]
    mask, dense = in_form(form, case, heads)
    has_lse, has_sinks, has_slopes, is_mixed = (rng.random() < 0.2 for _ in range(4))
    scale, order = rng.choice([None, None, 0.3, -1.0]), rng.sample(range(4), 4)
    names = rng.choices([*PLACEMENTS, "by heads", "whole"], k=3) if is_mixed else [placement] * 3
    places = [placed(n, rng, case, s[2], world_size) for n, s in zip(names, shapes, strict=True)]
    places[2] = places[2] if is_mixed else places[1]
    name = spelled_out(strategy, rng, world_size).replace("queries", "sparse")

    def leaves(dtype=torch.float64):
        qkv = [
            torch.empty_permuted(shape, order, dtype=torch.float64).copy_(randn(*shape, seed=i))
            for i, shape in enumerate(shapes)
        ]
        bias = mask.clone() if form.startswith("learned") else randn(1)
        others = [randn(heads, seed=4), randn(heads, seed=5) / 50, bias]
        return [tensor.to(dtype).requires_grad_() for tensor in qkv + others]

    def results(state, inputs):
        outputs = state[: 1 + has_lse]
        loss = sum((o.where(o.isfinite(), 0) * randn(*o.shape, seed=9)).sum() for o in outputs)
        return [*outputs, *torch.autograd.grad(loss, inputs, allow_unused=True)]

    q, k, v, sinks, slopes, bias = inputs = leaves()
    distances = torch.arange(q_len)[:, None] - torch.arange(k_len)
    modify = (lambda scores: scores + slopes[:, None, None] * distances) if has_slopes else None
    out, lse = dense_attention(
        q, k, v, bias if form.startswith("learned") else dense, scale, modify
    )
    if has_sinks:
        finite = lse.masked_fill(lse.isneginf(), -1e4)
        lse = finite.logaddexp(sinks[:, None])
        out = out * (finite - lse).exp()[..., None]
    expected = results((out, lse), inputs)

    def run(mesh):
        *qkv, sinks, slopes, bias = leaves(dtype)
        qkv = [
            distribute_tensor(t, mesh, [p]) if p else t for t, p in zip(qkv, places, strict=True)
        ]
        state = attention(
            *qkv,
            bias if form.startswith("learned") else mask.to(dtype) if "additive" in form else mask,
            score_mod=(lambda s, b, h, i, j: s + slopes[h] * (i - j)) if has_slopes else None,
            scale=scale,
            strategy=name,
            return_lse=has_lse,
            sinks=sinks if has_sinks else None,
        )
        actual = results(state if has_lse else [state], [*qkv, sinks, slopes, bias])
        for got, wanted in zip(actual, expected, strict=True):
            if dtype == torch.float64 or wanted is None:
                assert_matches(got, wanted)
            else:  # terms of about 1 may cancel
                largest = max(float(wanted.detach().nan_to_num(0, 0, 0).abs().max()), 1)
                assert_matches(got, wanted.float(), 1e-5 * largest)

    # Only "auto" moves the queries, so here "sparse" is made to.
    choose = (lambda *_: QUERIES) if strategy == "queries" else schedule_for
    with mock.patch.object(dispatch, "schedule_for", choose):
        on_threads(world_size, run)


def pairs_computed(mask, tiles, rows, keys, most_joined):
    """``[batch, rows, keys]``: how often the kernels' calls take each pair of positions."""
    times = torch.zeros(2, len(rows), len(keys), dtype=torch.int64)
    for tile, documents in with_documents_joined(tiles, most_joined):
        part = times[batch_slice(tile.batch), slice(*tile.rows), slice(*tile.keys)]
        assert part.numel() and part[0].numel() == tile.area  # an empty one kills the CPU kernel
        seen = torch.ones_like(part[0])
        if documents:
            seen = torch.block_diag(*(seen[:side, :side] for side in documents))
        if tile.kind is Kind.CAUSAL:
            assert seen.size(0) == seen.size(1)
            seen = seen.tril()
        if tile.kind is Kind.PARTIAL:
            positions = rows.positions(tile.rows), keys.positions(tile.keys)
            seen = mask.piece(*positions, torch.device("cpu"), tile.batch).bias[:, 0]
        part += seen
    return times


@generated(quick=200, long=9000, **COMMON)
def test_plans(rng, world_size, strategy, placement, kv_heads, group):
    case = random_mask(rng, random_length(rng))
    lengths, ranks = case.dense.shape[1:], range(world_size)
    places = [placed(placement, rng, case, length, world_size) for length in lengths]
    layouts = [_layout_of(p, n, world_size).ascending for p, n in zip(places, lengths, strict=True)]
    name, node = spelled_out(strategy, rng, world_size), rng.randint(1, 8)
    schedule = QUERIES if name == "queries" else schedule_for(name, world_size, node)
    plans = [plan_rank(case.mask.tiles(*lengths), *layouts, rank, schedule) for rank in ranks]
    size, most_joined = schedule.ulysses_size, rng.choice([0, 7, 192])

    # Each Ulysses group's members put their tokens where the plan expects them.
    for rank, side in product(ranks, range(2)):
        pool = as_index((plans[rank].rows, plans[rank].keys)[side].runs)
        filled = [pool[as_index(runs)].tolist() for runs in slots(layouts[side], rank, size)]
        assert filled == [as_index(layouts[side].runs[m]).tolist() for m in members(rank, size)]
        assert sum(map(len, filled)) == len(pool)

    # Each send has its receive, in the same stage, from a rank with the same heads.
    held = [as_index((p.rows if schedule.moves_queries else p.keys).runs) for p in plans]
    for stages in zip(*(plan.stages for plan in plans), strict=True):
        for reader, stage in enumerate(stages):
            sent = [own[as_index(s.send[reader])] for own, s in zip(held, stages, strict=True)]
            assert tuple(map(len, sent)) == stage.receive
            assert all((peer - reader) % size == 0 for peer in ranks if stage.receive[peer])
            arrived = as_index(stage.positions.runs)[as_index(stage.arrival)]
            assert torch.equal(torch.cat(sent), arrived) and len(arrived) == len(stage.positions)

    # Each visible pair is computed once by each place in a Ulysses group.
    times = torch.zeros(size, 2, *lengths, dtype=torch.int64)
    for rank, plan in enumerate(plans):
        work = [(tiles, plan.rows, plan.keys) for tiles in (plan.early_tiles, plan.late_tiles)]
        for s in plan.stages:
            sides = (s.positions, plan.keys) if plan.moves_queries else (plan.rows, s.positions)
            work.append((s.tiles, *sides))
        for tiles, rows, keys in work:
            index = slice(None), as_index(rows.runs)[:, None], as_index(keys.runs)
            times[rank % size][index] += pairs_computed(case.mask, tiles, rows, keys, most_joined)
    assert torch.equal(times, case.dense.long().expand_as(times))

    # The places take each query head once, with its own KV head.
    taken = []
    for heads in split_heads(kv_heads * group, kv_heads, size):
        for own, own_kv in heads.parts:
            query, kv = range(*heads.query)[slice(*own)], range(*heads.kv)[slice(*own_kv)]
            assert len(query) % len(kv) == 0
            taken += [(head, kv[i * len(kv) // len(query)]) for i, head in enumerate(query)]
    assert taken == [(head, head // group) for head in range(kv_heads * group)]


def test_joining_keeps_each_documents_kind():
    squares = product([1, 2], [Kind.FULL, Kind.CAUSAL])
    for documents in product(squares, repeat=3):
        *starts, length = accumulate((side for side, _ in documents), initial=0)
        runs = [(start, start + side) for start, (side, _) in zip(starts, documents, strict=True)]
        tiles = tuple(Tile(run, run, kind) for run, (_, kind) in zip(runs, documents, strict=True))
        blocks = (torch.ones(n, n).tril(n * (kind is Kind.FULL)) for n, kind in documents)
        times = pairs_computed(None, tiles, range(length), range(length), 9)
        assert torch.equal(times[0], torch.block_diag(*blocks).long()), documents
