"""`plan` and `LoadBalancedShard.for_mask`: their figures, their targets and their limits."""

import dataclasses
import os
import pickle
import subprocess
import sys
import textwrap
from functools import partial
from statistics import mean

import pytest
import torch
from expecttest import assert_expected_inline
from hypothesis import given, settings
from hypothesis import strategies as st
from torch.distributed.tensor import Replicate, Shard
from torch.nn.attention.flex_attention import create_block_mask

from dtensor_cp import LoadBalancedShard, Profile, ZigZagShard, masks, plan
from dtensor_cp._core.runs import as_index
from dtensor_cp._planning import balance
from dtensor_cp._planning.cost import Shape, estimate, least_seconds
from dtensor_cp._planning.rank_plan import plan_rank
from dtensor_cp._planning.schedules import schedule_for
from dtensor_cp.masks._base import Kind
from dtensor_cp.placements import _layout_of
from tests.helpers import mask_cases as cases
from tests.helpers.harness import placement_named, randint

N = 300
LONG, RANKS = 2**17, 8
PACKED = [2900, 310, 1450, 95, 780, 1210, 400, 1047]


def positions(made):
    if isinstance(made.placement, Shard):
        chunks = torch.arange(made.seq_len).chunk(made.world_size)
        return [*chunks, *[torch.arange(0)] * (made.world_size - len(chunks))]
    ranks = range(made.world_size)
    return [made.placement.indices(made.seq_len, made.world_size, rank) for rank in ranks]


def assert_figures(made, dense, exact_traffic):
    """Against ``dense``, which is ``[batch, queries, keys]``."""
    owned = positions(made)
    assert sorted(torch.cat(owned).tolist()) == list(range(made.seq_len))
    assert made.tokens == tuple(map(len, owned))
    assert made.work == tuple(int(dense[:, rows].sum()) for rows in owned)
    assert sum(made.keys_sent) == sum(made.keys_received)
    reads = [dense[:, rows].any(dim=(0, 1)) for rows in owned]
    needed = torch.tensor([[int(read[keys].sum()) for keys in owned] for read in reads])
    needed.fill_diagonal_(0)
    for figure, least in [(made.keys_received, needed.sum(1)), (made.keys_sent, needed.sum(0))]:
        assert (torch.tensor(figure) >= least).all()
        assert not exact_traffic or list(figure) == least.tolist()


@given(
    cases.combinations(offsets=False),
    st.integers(1, 9),
    st.sampled_from([None, "zigzag", "shuffled", "shard"]),
)
@settings(max_examples=120, derandomize=True, deadline=None, database=None)
def test_figures_match_the_dense_mask(case, world_size, name):
    length = case.dense.size(-1)
    placement = name and placement_named(name, 1, length, world_size)
    made = plan(case.mask, length, world_size, placement=placement)
    kinds = {tile.kind for tile in case.mask.tiles(length, length)}
    assert_figures(made, case.dense, exact_traffic=Kind.PARTIAL not in kinds)
    if name is None:
        assert max(made.tokens) <= max(1.1 * length / world_size, -(-length // world_size))


@pytest.mark.parametrize("form", ["bool", "additive", "BlockMask"])
@pytest.mark.parametrize("shape", [(1, 1), (2, 3)])
def test_tensors_and_block_masks(form, shape):
    dense = (randint(4, *shape, N, N) == 0) & cases.window(N, 60).dense
    dense[..., 128:256, :128] = True
    mask = {
        "bool": lambda: dense,
        "additive": lambda: dense.log() + 0.5,
        "BlockMask": lambda: create_block_mask(
            lambda b, h, q, k: dense[b, h, q, k], *shape, N, N, device="cpu", BLOCK_SIZE=32
        ),
    }[form]()
    made = plan(mask, N, 3)
    assert made.mask is mask
    assert_figures(made, dense.any(1), exact_traffic=False)


def test_a_tensor_that_changed_is_planned_anew():
    dense = cases.causal(N).dense.clone()
    plan(dense, N, 2)
    dense[:, 100:] = False
    assert_figures(plan(dense, N, 2), dense, exact_traffic=False)


def imbalance(made):
    return max(made.work) / mean(made.work)


def remote_share(made):
    pairs = zip(made.keys_received, made.tokens, strict=True)
    return mean(keys / (made.seq_len - own) for keys, own in pairs)


def checked_long_plan(mask):
    made = plan(mask, LONG, RANKS)
    assert imbalance(made) <= 1.03
    assert max(made.tokens) <= 1.1 * LONG / RANKS
    assert sum(int((rows.diff() != 1).sum()) + 1 for rows in positions(made)) <= 3 * RANKS
    return made


def test_causal_and_window_at_128k():
    assert checked_long_plan(masks.causal()).placement == ZigZagShard(1)
    assert remote_share(checked_long_plan(masks.sliding_window(4096))) <= 0.04
    table = LoadBalancedShard.for_mask(2, masks.causal(), LONG, RANKS)
    assert (table.dim, table.block_size) == (2, 128)
    assert imbalance(plan(masks.causal(), LONG, RANKS, placement=table)) <= 1.03


@pytest.mark.parametrize(("mix", "limit"), [("short", 0.13), ("long-tailed", 0.32)])
def test_documents_at_128k(mix, limit):
    # Balance holds for each draw. Traffic cannot: a draw may be a single causal document.
    draws = [masks.documents(cases.document_mix(mix, LONG, seed)) for seed in range(20)]
    plans = list(map(checked_long_plan, draws))
    assert mean(map(remote_share, plans)) <= limit
    assert mean(max(made.tokens) for made in plans) <= 1.035 * LONG / RANKS


@pytest.mark.parametrize("world_size", [2, 3, 5, 7, 12])
@pytest.mark.parametrize("length", [1000, 8192])
def test_any_number_of_ranks(world_size, length):
    lengths = [size * length // 8192 for size in PACKED]
    made = plan(masks.documents([*lengths, length - sum(lengths)]), length, world_size)
    assert imbalance(made) <= 1.03 and max(made.tokens) <= 1.1 * length / world_size


def test_a_million_tokens_on_64_ranks():
    made = plan(masks.documents(cases.document_mix("long-tailed", 2**20, 0)), 2**20, 64)
    assert imbalance(made) <= 1.03 and max(made.tokens) <= 1.1 * 2**20 / 64


@pytest.mark.parametrize("length", [0, 1, 3])
def test_ranks_with_no_work(length):
    made = plan(masks.sliding_window(1), length, 8)
    assert sorted(made.work) == sorted(made.tokens) == [0] * (8 - length) + [1] * length
    table = LoadBalancedShard.for_mask(1, masks.sliding_window(1), length, 8)
    assert sum(map(len, table.assignment)) == length


def test_a_mask_that_hides_everything():
    made = plan(torch.tensor(False), 64, 4)
    assert made.work == made.keys_received == (0,) * 4 and made.tokens == (16,) * 4


def test_zigzag_only_where_it_is_as_good():
    for mask in (None, masks.causal(), masks.documents([N]), [masks.causal(), None]):
        assert plan(mask, N, 4).placement == ZigZagShard(1)
    assert plan(masks.prefix_lm(3), 8192, 4).placement == ZigZagShard(1)
    # Zigzag balances these too, but cuts each document in two.
    assert plan(masks.documents([64] * 4), 256, 4).keys_received == (0,) * 4


def test_one_placement_suits_the_sum_of_layers():
    local, packed = cases.window(1024, 32), cases.documents([[700, 324], [100, 24, 900]])
    made = plan([local.mask] * 5 + [packed.mask], 1024, 4)
    pairs = 5 * 2 * local.dense.sum((0, 2)) + packed.dense.sum((0, 2))
    assert made.work == tuple(int(pairs[rows].sum()) for rows in positions(made))
    assert imbalance(made) <= 1.03
    one, other = (plan(c.mask, 1024, 4, placement=made.placement) for c in (local, packed))
    for rank in range(4):
        assert made.keys_sent[rank] == 5 * one.keys_sent[rank] + other.keys_sent[rank]
    assert made.placement != plan([local.mask, packed.mask], 1024, 4).placement


@pytest.mark.parametrize("world_size", [2, 3, 8])
@pytest.mark.parametrize("name", [None, "shuffled"])
def test_each_send_has_its_receive(world_size, name):
    mask = masks.documents([[100, 200], [250, 50]]) & masks.sliding_window(150)
    made = plan(mask, N, world_size, placement=name and placement_named(name, 1, N, world_size))
    layout = _layout_of(made.placement, N, world_size).ascending
    plans = [
        plan_rank(mask.tiles(N, N), layout, layout, rank, schedule_for("sparse"))
        for rank in range(world_size)
    ]
    owned = [rows.sort().values for rows in positions(made)]
    for stages in zip(*(one.stages for one in plans), strict=True):
        for reader, stage in enumerate(stages):
            sent = [own[as_index(s.send[reader])] for own, s in zip(owned, stages, strict=True)]
            assert tuple(map(len, sent)) == stage.receive
            assert torch.equal(
                torch.cat(sent), as_index(stage.positions.runs)[as_index(stage.arrival)]
            )
    assert made.keys_received == tuple(sum(sum(s.receive) for s in one.stages) for one in plans)


def test_plans_are_cached():
    first, second = (plan(masks.documents(PACKED), 8192, 4) for _ in range(2))
    assert first == second and first.placement is second.placement


def test_a_plan_is_a_small_frozen_value():
    made = plan([masks.documents(PACKED * 16)], LONG, RANKS, strategy="sparse")
    data = pickle.dumps(made)
    assert len(data) < 8000
    assert pickle.loads(data) == made and hash(pickle.loads(data)) == hash(made)
    assert made.strategy == "sparse"
    with pytest.raises(dataclasses.FrozenInstanceError):
        made.seq_len = 1


def test_another_process_makes_the_same_plan():
    call = f"plan([masks.documents({PACKED}), masks.sliding_window(99), None], 8192, 5).placement"
    script = f"import torch; from dtensor_cp import *; torch.set_num_threads(3); print({call})"
    env = os.environ | {"PYTHONHASHSEED": "7"}
    printed = subprocess.check_output([sys.executable, "-c", script], env=env, text=True)
    assert printed.strip() == repr(eval(call))


def test_some_plans():
    assert_expected_inline(
        repr(plan(masks.causal(), 16, 2)),
        """\
Plan(
  mask=causal(),
  seq_len=16, world_size=2, strategy='auto',
  placement=ZigZagShard(dim=1),
  work=(68, 68),
  tokens=(8, 8),
  keys_received=(8, 4),
  keys_sent=(4, 8),
  chosen='sparse',
  reason='sparse (0.5 ms, 0 MiB) is the default, and within 3% of ulysses (0.5 ms, 0 MiB).',
)""",
    )
    assert_expected_inline(
        repr(plan(masks.documents(PACKED), 8192, 4)),
        """\
Plan(
  mask=documents([2900, 310, 1450, 95, 780, 1210, 400, 1047]),
  seq_len=8192, world_size=4, strategy='auto',
  placement=LoadBalancedShard(dim=1, assignment=[[0, 1, 2, 3,  ... 43, 144]], block_size=32),
  work=(1734512, 1746682, 1746745, 1749324),
  tokens=(2080, 2048, 2080, 1984),
  keys_received=(631, 2369, 3606, 2656),
  keys_sent=(4992, 1655, 1185, 1430),
  chosen='ulysses',
  reason='ulysses (1.4 ms, 55 MiB) is predicted to be the fastest, ahead of sparse in 1 stage (1.4 ms, 176 MiB).',
)""",
    )
    table = LoadBalancedShard.for_mask(1, masks.causal(), 8, 2)
    assert table == LoadBalancedShard(1, [[0, 1, 6, 7], [2, 3, 4, 5]], block_size=1)


def test_messages():
    def message(*args, **kwargs):
        with pytest.raises((TypeError, ValueError)) as caught:
            plan(*args, **kwargs)
        return textwrap.fill(str(caught.value), 80)

    assert_expected_inline(
        message(masks.documents([3, 4]), 8, 2),
        """\
The document lengths sum to 7, but the sequence has 8 tokens. List the documents
of the whole sequence, with any padding as one more.""",
    )
    assert_expected_inline(message(None, 8, 0), """world_size must be at least 1, but is 0.""")
    assert_expected_inline(
        message([], 8, 2),
        """The list of masks is empty. Give one for each layer, or None for no mask.""",
    )
    assert_expected_inline(
        message(None, 8, 2, placement=Replicate()),
        """\
placement must be a Shard, a ZigZagShard or a LoadBalancedShard, not
Replicate(). Leave it out to let the planner choose.""",
    )
    assert_expected_inline(
        message(torch.ones(7, 7), 8, 2),
        """\
A mask of shape (7, 7) does not broadcast to the scores, (1, 1, 8, 8). Build it
for the whole batch and sequence, as on one device.""",
    )
    assert "seq_len must be at least 0" in message(None, -1, 2)
    assert "Unknown strategy 'fast'" in message(None, 8, 2, strategy="fast")
    assert "mask must be None" in message("causal", 8, 2)
    assert "bool or floating point" in message(torch.ones(8, 8).long(), 8, 2)
    assert "3 ranks" in message(None, 3, 2, placement=LoadBalancedShard(1, [[0], [1], [2]], 1))
    assert "batch rows" in message([masks.documents([[8]] * n) for n in (2, 3)], 8, 2)
    block_mask = create_block_mask(masks.causal(), 1, 1, 9, 9, device="cpu")
    assert "BlockMask is for 9 queries" in message(block_mask, 8, 2)


@pytest.mark.parametrize("planner", [plan, partial(LoadBalancedShard.for_mask, 1)])
def test_sizes_past_the_limits_are_refused(planner):
    with pytest.raises(ValueError, match="at most 2,048 ranks, but got 100,000"):
        planner(masks.causal(), LONG, 100_000)
    with pytest.raises(ValueError, match="at most 134,217,728 tokens"):
        planner(masks.sliding_window(8), 10**12, RANKS)
    with pytest.raises(ValueError, match="a mask covers at most 134,217,728"):
        planner(masks.documents([10**12]), 10**12, RANKS)
    with pytest.raises(ValueError, match="bare mask_mod covers at most 2,097,152 tokens"):
        planner(lambda b, h, q, k: q >= k, 2**21 + 1, RANKS)


def test_a_causal_plan_at_the_limits():
    length, ranks = 2**27, 2048
    made, chunk = plan(masks.causal(), length, ranks), length // (2 * ranks)
    assert made.work == (length * (length + 1) // 2 // ranks,) * ranks
    # Rank r reads all chunks up to its second, and holds two of them.
    assert made.keys_received == tuple((2 * ranks - r - 2) * chunk for r in range(ranks))
    assert made.keys_sent == tuple((ranks - 1 + r) * chunk for r in range(ranks))


@pytest.mark.parametrize(("length", "world_size"), [(2**14 + 77, 13), (1000, 16), (1024, 128)])
def test_many_blocks_are_halved_in_bundles(monkeypatch, length, world_size):
    lengths = [size * length // 8192 for size in PACKED]
    mask = masks.documents([*lengths, length - sum(lengths)])
    at_once = plan(mask, length, world_size)
    monkeypatch.setattr(balance, "_MAX_BLOCKS_AT_ONCE", 500)
    monkeypatch.setattr(balance, "_BUNDLES", 250)
    layers = ((mask, 1),)
    table = LoadBalancedShard(1, *balance._balanced_table.__wrapped__(layers, length, world_size))
    made = plan(mask, length, world_size, placement=table)
    assert max(made.tokens) <= max(1.1 * length / world_size, -(-length // world_size))
    # With 8 tokens, no rank may take one more than another, and no plan balances the work.
    assert imbalance(made) <= 1.03 or length == 8 * world_size
    assert sum(made.keys_received) <= 1.25 * sum(at_once.keys_received)


@pytest.mark.slow
def test_ten_million_tokens_on_640_ranks():
    length, ranks = 10**7, 640
    for mask in (masks.causal(), masks.documents(cases.document_mix("long-tailed", length, 0))):
        table = LoadBalancedShard.for_mask(1, mask, length, ranks)
        made = plan(mask, length, ranks, placement=table)
        assert imbalance(made) <= 1.03 and max(made.tokens) <= 1.1 * length / ranks


@given(
    cases.combinations(offsets=False),
    st.sampled_from([2, 4, 6]),
    st.sampled_from(["zigzag", "shuffled", "shard"]),
)
@settings(max_examples=40, derandomize=True, deadline=None, database=None)
def test_no_estimate_is_below_the_bound_that_rules_schedules_out(case, world_size, name):
    length = case.dense.size(-1)
    layout = _layout_of(placement_named(name, 1, length, world_size), length, world_size).ascending
    shape = Shape(len(case.dense), 6, 2, 64, 64, 4)
    # With free calls and messages, the work decides.
    profile = dataclasses.replace(
        Profile.typical("cpu"), call_time=1e-12, latency=1e-12, setup_time=0.0
    )
    for strategy in ("sparse", "ulysses", "hybrid:2"):
        schedule = schedule_for(strategy, world_size)
        call = case.mask.tiles(length, length), layout, layout, shape, schedule, profile
        assert least_seconds(*call) <= estimate(*call).seconds
