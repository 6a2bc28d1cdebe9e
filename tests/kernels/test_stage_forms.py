"""Each form in which a backend takes a stage holds exactly the stage's pairs."""

import pytest
import torch
from hypothesis import strategies as st

from dtensor_cp import masks, plan
from dtensor_cp._attention.work import pairs_of
from dtensor_cp._core.runs import as_index
from dtensor_cp._kernels import flash, flex
from dtensor_cp._kernels.registry import choose_backend
from dtensor_cp._kernels.request import Request
from dtensor_cp._kernels.spans import FULL, calls_of
from dtensor_cp._planning.rank_plan import plan_rank
from dtensor_cp._planning.schedules import SPARSE
from dtensor_cp.placements import _layout_of
from tests.attention.test_properties_attention import PLACEMENTS, placed, random_length, random_mask
from tests.helpers import mask_cases as cases
from tests.helpers.generated import generated, randoms
from tests.helpers.stand_ins import AMPERE, HOPPER


def request_for(tiles, hardware=HOPPER, batch=2, **options):
    return Request(
        hardware, torch.bfloat16, batch, 32, 8, 128, 128, None, tiles.closed_form, **options
    )


def in_spans(spans, others):
    other = torch.arange(others)
    return ((other >= spans.starts[..., None]) & (other < spans.stops[..., None])).expand(2, -1, -1)


def in_calls(pairs):
    times = torch.zeros(2, len(pairs.rows), len(pairs.keys), dtype=torch.int64)
    for window, segments in calls_of(pairs.segments, 2).items():
        for one in segments:
            seen, diagonal = torch.ones(one.height, one.width).long(), one.width - one.height
            if window != FULL:
                seen = seen.tril(diagonal).triu(diagonal + 1 - int(min(window, one.width)))
            assert seen.any(1).all()  # the kernel gives an empty row an lse of +inf
            times[one.batch, slice(*one.rows), slice(*one.keys)] += (
                seen.flip(0, 1) if one.is_reversed else seen
            )
    return times


def check_blocks(pairs, dense):
    grid = flex.grid_of(pairs.tiles, 2, *dense.shape[1:])
    padded = torch.nn.functional.pad(dense, (0, -dense.size(2) % 128, 0, -dense.size(1) % 128))
    visible = padded.unflatten(2, (-1, 128)).unflatten(1, (-1, 128)).sum((2, 4))
    assert (visible[grid == flex.HIDDEN] == 0).all()
    assert (visible[grid == flex.FULL] == 128 * 128).all() and grid.max() <= flex.FULL


@generated(
    quick=120,
    long=3000,
    rng=randoms,
    ranks=st.integers(1, 4),
    placement=st.sampled_from(PLACEMENTS),
)
def test_spans_sequences_and_blocks(rng, ranks, placement):
    case = random_mask(rng, random_length(rng) * rng.choice([1, 1, 3]))
    lengths = case.dense.shape[1:]
    layouts = [
        _layout_of(placed(placement, rng, case, n, ranks), n, ranks).ascending for n in lengths
    ]
    tiles = case.mask.tiles(*lengths)
    request = request_for(tiles)._replace(closed_form=rng.choice([tiles.closed_form, None]))
    for pairs in pairs_of(plan_rank(tiles, *layouts, rng.randrange(ranks), SPARSE), request):
        if not pairs.tiles:
            continue
        dense = case.dense.expand(2, -1, -1)[:, as_index(pairs.rows.runs)][
            ..., as_index(pairs.keys.runs)
        ]
        check_blocks(pairs, dense)
        if pairs.spans is not None:
            assert torch.equal(in_spans(pairs.spans, len(pairs.keys)), dense)
            assert torch.equal(in_calls(pairs), dense.long())


def own_pairs(mask, length, hardware=HOPPER, **options):
    tiles, layout = mask.tiles(length, length), plan(mask, length, 1)._forecast.layout
    request = request_for(tiles, hardware, 1, **options)
    return request, pairs_of(plan_rank(tiles, layout, layout, 0, SPARSE), request)[0]


@pytest.mark.parametrize(
    "lengths", [[1] * 16384, [5000, *[1] * 16384], [2] * 8192, [3, 1, 1, 7] * 999]
)
@pytest.mark.parametrize("dropout", [False, True])
def test_tiny_documents_do_not_blow_up_the_flash_backward(lengths, dropout):
    """It pads each sequence by 128 rows of fp32."""
    request, pairs = own_pairs(masks.documents(lengths), sum(lengths), AMPERE, dropout=dropout)
    assert choose_backend(request, pairs).backend.name in (
        ["flash"] if dropout else ["flash", "flex"]
    )
    assert all(
        128 * len(own) <= max(sum(lengths), 2**14) for _, own in flash._calls(request, pairs)
    )


@pytest.mark.parametrize(
    ("mask", "hardware", "options", "expected", "reason"),
    [
        (masks.causal(), HOPPER, {"recurs": True}, "cudnn", "x86 CPU"),
        (masks.causal(), HOPPER, {}, "flash", "may not recur"),
        (masks.causal(), AMPERE, {"recurs": True}, "flash", "as fast"),
        (
            masks.causal(),
            HOPPER._replace(flash_version="FA3"),
            {"recurs": True},
            "flash",
            "as fast",
        ),
        (masks.causal(), HOPPER, {"dropout": True}, "flash", "FlashAttention takes dropout"),
        (
            masks.causal(),
            HOPPER._replace(flash_version="FA4"),
            {"dropout": True},
            "tiled",
            "FA4 has no dropout",
        ),
        (masks.causal(), AMPERE._replace(flash=False), {}, "flex", "switched off"),
        (masks.causal(), AMPERE, {"lse_has_gradient": True}, "flex", "no gradient of the lse"),
        (masks.causal(), HOPPER, {"score_mod": True}, "flex", "no score_mod"),
        (masks.causal(), HOPPER, {"score_mod": True, "learns": True}, "tiled", "needs a gradient"),
        (
            masks.sliding_window(9)
            | masks.prefix_lm(4) & cases.padding(cases.holes(4096, 0.5, 0)[:1]).mask,
            HOPPER,
            {},
            "flex",
            "several runs",
        ),
    ],
)
def test_each_backend_says_why_it_declines(mask, hardware, options, expected, reason):
    verdict = choose_backend(*own_pairs(mask, 4096, hardware, **options))
    assert verdict.backend.name == expected and reason in str(verdict)
