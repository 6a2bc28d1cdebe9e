"""Masks over a grid of tokens, and block-causal ones: their tiles, their plans and attention."""

import math
from unittest import mock

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from torch.distributed.tensor import Shard
from torch.nn.attention.flex_attention import create_mask

from dtensor_cp import LoadBalancedShard, attention, distribute_tensor, masks, plan
from dtensor_cp.masks._base import Kind
from dtensor_cp.masks._builtin import Builtin
from tests.helpers import mask_cases as cases
from tests.helpers.harness import assert_matches, placement_named, randn, ranks
from tests.masks.test_masks import times_covered


@st.composite
def videos(draw):
    most = draw(st.sampled_from([(3,), (700,), (3, 400), (30, 30), (3, 3, 3), (4, 20, 16)]))
    tile_order, is_tiled = draw(st.sampled_from([(False, False), (False, True), (True, True)]))
    tile = [draw(st.integers(1, min(n, 8) if is_tiled else 1)) for n in most]
    grid = [draw(st.integers(n // 3 or 1, n)) for n in most]
    if tile_order:
        grid = [max(n - n % side, side) for n, side in zip(grid, tile, strict=True)]
    window = [
        side * draw(st.integers(1, n // side + 2)) for n, side in zip(grid, tile, strict=True)
    ]
    prefix, suffix = (draw(st.sampled_from([0, 0, 1, 9])) for _ in range(2))
    case = cases.neighborhood(grid, window, tile if is_tiled else None, tile_order, prefix, suffix)
    n = case.dense.size(1)
    sizes = st.integers(1, n)
    others = st.one_of(
        st.builds(cases.block_causal, st.just(n), sizes, st.none() | sizes, st.just(prefix)),
        sizes.map(lambda size: cases.window(n, size)),
        sizes.map(lambda size: cases.documents([[size, n - size], [n]])),
        sizes.map(lambda size: cases.neighborhood([n], [size])),
        sizes.map(lambda seed: cases.padding(cases.holes(n, 0.2, seed))),
    )
    for other in draw(st.lists(others, max_size=2)):
        case = case & other if draw(st.booleans()) else case | other
    return case


def check_tiles_and_work(case):
    batch, n, _ = case.dense.shape
    assert torch.equal(times_covered(case.mask, case.dense.shape), case.dense.long())
    assert torch.equal(create_mask(case.mask, batch, 1, n, n, device="cpu")[:, 0], case.dense)
    made, pairs = plan(case.mask, n, 5, placement=Shard(1)), case.dense.sum((0, 2))
    assert made.work == tuple(int(own.sum()) for own in pairs.split(made.tokens))


@given(videos())
@settings(max_examples=40, derandomize=True, deadline=None, database=None)
def test_tiles_and_work_of_any_video(case):
    check_tiles_and_work(case)


@pytest.mark.slow
@given(videos())
@settings(max_examples=600, derandomize=True, deadline=None, database=None)
def test_tiles_and_work_of_many_videos(case):
    check_tiles_and_work(case)


@pytest.mark.parametrize("n", [1, 2, 7, 12])
@pytest.mark.parametrize("options", [(1,), (3,), (20,), (3, 1), (3, 2, 1), (2, 2, 9)])
def test_block_causal_at_any_length(n, options):
    case = cases.block_causal(n, *options)
    check_tiles_and_work(case)
    later = cases.offset(case, n // 2)
    assert torch.equal(times_covered(later.mask, later.dense.shape), later.dense.long())


def test_the_window_moves_inwards_at_a_border():
    def firsts(mask):
        return create_mask(mask, 1, 1, 8, 8, device="cpu")[0, 0].int().argmax(1).tolist()

    assert firsts(masks.neighborhood([8], 3)) == [0, 0, 1, 2, 3, 4, 5, 5]
    assert firsts(masks.neighborhood([8], 4)) == [0, 0, 0, 1, 2, 3, 4, 4]
    assert firsts(masks.sliding_tile([8], 6, 2)) == [0, 0, 0, 0, 2, 2, 2, 2]


def test_in_tile_order_no_pair_is_wasted():
    mask = masks.sliding_tile((8, 16, 20), 12, 4, tile_order=True, suffix=7)
    assert {tile.kind for tile in mask.tiles(2567, 2567)} == {Kind.FULL}


@ranks(3)
def test_attention_and_its_gradients(mesh):
    for case in [
        cases.neighborhood((1, 1, 1), (3, 3, 3)),
        cases.neighborhood((2, 1), (1, 1)),
        cases.neighborhood((3, 13, 11), (2, 5, 3), suffix=5) & cases.block_causal(434, 143),
        cases.neighborhood((4, 8, 12), (4, 4, 8), (4, 4, 4), tile_order=True, prefix=3),
    ]:
        n = case.dense.size(1)
        others = [placement_named(name, 2, n, 3) for name in ("zigzag", "shuffled")]
        for dtype in (torch.float64, torch.float32):
            qkv = [randn(1, 2, n, 8, seed=i, dtype=dtype).requires_grad_() for i in range(3)]
            expected = torch.nn.functional.scaled_dot_product_attention(*qkv, case.dense)
            gradients = torch.autograd.grad(expected.square().sum(), qkv)
            for placement in [LoadBalancedShard.for_mask(2, case.mask, n, 3), *others]:
                own = [distribute_tensor(t.detach(), mesh, [placement]) for t in qkv]
                out = attention(*(t.requires_grad_() for t in own), case.mask)
                out.square().sum().backward()
                tolerance = 1e-10 if dtype == torch.float64 else 1e-4
                for actual, wanted in zip(
                    [out, *(t.grad for t in own)], [expected, *gradients], strict=True
                ):
                    assert_matches(actual, wanted, tolerance)


@pytest.mark.parametrize(
    ("grid", "window"),
    [
        ((32, 125, 125), (15, 15, 15)),
        pytest.param((139, 45, 80), (9, 15, 15), marks=pytest.mark.slow),
    ],
)
def test_half_a_million_tokens_move_under_a_quarter_of_all_gather(grid, window):
    mask, n = masks.neighborhood(grid, window), math.prod(grid)
    with mock.patch.object(Builtin, "piece", side_effect=AssertionError("a pair was evaluated")):
        made = plan(mask, n, 8)
    assert len(mask.tiles(n, n)) < n / 20
    assert made.work == tuple(tokens * math.prod(window) for tokens in made.tokens)
    assert max(made.work) < 1.03 * sum(made.work) / 8
    # Few large frames need a division by height: by frames, a rank would fetch half of the rest.
    gathered = plan(mask, n, 8, strategy="all_gather").keys_received
    assert max(made.keys_received) < min(gathered) / 4


def test_repr_is_the_call_that_makes_it():
    text = (
        "neighborhood((2, 4), (3, 3), suffix=1) & block_causal(4, window=2, prefix=1) | "
        "sliding_tile((2, 4), (2, 2), (1, 2), tile_order=True, prefix=1)"
    )
    assert repr(eval(text, vars(masks).copy())) == text
    assert masks.neighborhood(torch.tensor([2, 4]), 3) == masks.neighborhood([2, 4], (3, 3))


@pytest.mark.parametrize(
    ("call", "error", "message"),
    [
        (lambda: masks.neighborhood((), 3), ValueError, "grid must have a size for each"),
        (lambda: masks.neighborhood((4, 0), 3), ValueError, "grid must be at least 1"),
        (lambda: masks.neighborhood((4, 4), (3,)), ValueError, r"each dimension of .* \(4, 4\)"),
        (lambda: masks.neighborhood((4, 4), 1.5), TypeError, "must be an integer, but is 1.5"),
        (lambda: masks.neighborhood((4, 4), 3, prefix=-1), ValueError, "prefix must be at least"),
        (lambda: masks.neighborhood((999, 720, 1280), 3), ValueError, "in patches, not in pixels"),
        (lambda: masks.sliding_tile((8, 8), 3, 2), ValueError, "window .* not a multiple"),
        (lambda: masks.sliding_tile((8, 7), 6, 2, tile_order=True), ValueError, "Pad the grid"),
        (lambda: plan(masks.neighborhood((4, 4), 3), 20, 2), ValueError, "16 tokens, but .* 20"),
        (lambda: masks.block_causal(0), ValueError, "block must be at least 1"),
        (lambda: masks.block_causal(4, window=0), ValueError, "counts blocks"),
    ],
)
def test_bad_input(call, error, message):
    with pytest.raises(error, match=message):
        call()
