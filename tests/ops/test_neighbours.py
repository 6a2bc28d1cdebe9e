"""Convolutions, pooling, shifts and scans along the sequence: exact, and little travels."""

import math
import random
from functools import partial

import pytest
import torch
import torch.nn.functional as F
from torch.distributed.tensor import DTensor
from torch.utils._pytree import tree_leaves
from torch.utils.checkpoint import checkpoint

from dtensor_cp import distribute_tensor
from tests.helpers.harness import assert_matches, placement_named, randint, randn, ranks
from tests.helpers.traffic import received  # noqa: F401

B, C = 2, 4
SETTINGS = [(1, "zigzag"), (2, "shuffled"), (7, "shard"), (13, "zigzag"), (29, "shuffled")]
pytestmark = pytest.mark.filterwarnings("ignore:Using padding='same'")


def causal(x, w, b):
    """As Transformers writes it."""
    return F.conv1d(x, w[:, :1], b, padding=3, groups=C)[..., : x.size(-1)]


def after_a_state(x, w, b):
    return F.conv1d(torch.cat([w[:B], x], -1), w[:, :1], b, groups=C)[..., -x.size(-1) :]


def with_holes(x):
    return x.masked_fill(randint(3, *x.shape) > 0, -math.inf)


def after_a_number(x):
    return torch.cat([x[..., :1], with_holes(x)], -1)


def next_tokens(x, w, b):
    """As multi-token prediction shifts its labels and hidden states."""
    labels, hidden = (x[:, 0] * 5).long().roll(-1, 1), x.mT.roll(-1, 1)
    labels[:, -1], hidden[:, -1] = -100, 0
    return labels, hidden


def image(x):
    return x[..., None] * randn(5)


# Each takes x [B, C, S], a weight [C, C, 4] and a bias. These give a result that lies as x does.
IN_PLACE_OF_X = {
    "causal": causal,
    "padded in front": lambda x, w, b: F.conv1d(F.pad(x, (6, 0)), w, b, dilation=2),
    "padded on both sides": lambda x, w, b: F.conv1d(F.pad(x, (1, 2)), w, b),
    "after a state": after_a_state,
    "same": lambda x, w, b: F.conv1d(x, w[:, :2], padding="same", groups=2),
    "centred": lambda x, w, b: F.conv1d(x, w[..., :3], b, padding=3, dilation=3),
    "pointwise": lambda x, w, b: F.conv1d(x, w[..., :1], b),
    "replicate": lambda x, w, b: F.conv1d(F.pad(x, (2, 1), "replicate"), w),
    "circular": lambda x, w, b: F.conv1d(F.pad(x, (1, 1), "circular"), w[..., :3]),
    "moving average": lambda x, w, b: F.avg_pool1d(x, 5, 1, 2, count_include_pad=False),
    "moving maximum": lambda x, w, b: F.max_pool1d(x, 3, 1, 1),
    "unfold": lambda x, w, b: F.pad(x, (2, 0)).unfold(-1, 3, 1).prod(-1),
    "roll": lambda x, w, b: x.roll(-1, -1),
    "roll both": lambda x, w, b: x.roll((2, 1), (2, 1)),
    "diff": lambda x, w, b: x.diff(prepend=w[:B, :, :1]),
    "diff ahead": lambda x, w, b: x.diff(2, append=w[:B, :, :2]),
    "cumsum": lambda x, w, b: x.cumsum(-1),
    "cumprod": lambda x, w, b: x.cumprod(-1),
    "cummax": lambda x, w, b: x.cummax(-1).values,
    "logcumsumexp": lambda x, w, b: x.logcumsumexp(-1),
}
OTHERS = {
    "patches": lambda x, w, b: F.conv1d(x, w, b, stride=4),
    "speech": lambda x, w, b: F.conv1d(F.conv1d(x, w, b, 2).tanh(), w[..., :3], b, 2, 1),
    "group_norm": lambda x, w, b: (F.group_norm(x, 2, b, w[0, 0]), F.group_norm(image(x), C)),
    "unbatched": lambda x, w, b: F.conv1d(x[0], w, b, 3, 5, 2),
    "transposed": lambda x, w, b: F.conv_transpose1d(x, w, b, 2, 1, 1),
    "rows": lambda x, w, b: F.conv2d(image(x), w.view(C, C, 2, 2), b, (2, 1), (1, 2)),
    "columns": lambda x, w, b: F.conv2d(image(x).mT, w.view(C, C, 2, 2), padding="same"),
    "frames": lambda x, w, b: F.conv3d(image(image(x)), w.view(C, C, 2, 1, 2), b, 2),
    "tokens as a batch": lambda x, w, b: F.conv1d(image(x)[0].transpose(0, 1), w, b),
    "average": lambda x, w, b: F.avg_pool1d(x, 3, 2, 1, ceil_mode=True),
    "average rows": lambda x, w, b: F.avg_pool2d(image(x), (2, 3), 2, 1, True, False),
    "maximum": lambda x, w, b: F.max_pool1d(x.round(), 3, 2, 1, return_indices=True),
    "maximum of -inf": lambda x, w, b: F.max_pool1d(with_holes(x), 2, 2, 1, return_indices=True),
    "maximum columns": lambda x, w, b: F.max_pool2d(image(x).mT, 2, 2, 1, return_indices=True),
    "power": lambda x, w, b: F.lp_pool1d(F.pad(x, (2, 0)), 2, 3, 2),
    "adaptive": lambda x, w, b: F.adaptive_max_pool1d(x, x.size(-1), return_indices=True),
    "uneven": lambda x, w, b: [F.adaptive_avg_pool1d(x, n) for n in (2, 5, 40)],
    "uneven maximum": lambda x, w, b: [F.adaptive_max_pool1d(x.round(), n) for n in (3, 31)],
    "adaptive rows": lambda x, w, b: F.adaptive_avg_pool2d(image(x), (4, None)),
    "adaptive ties": lambda x, w, b: F.adaptive_max_pool3d(image(image(x).mT).round(), (2, 3, 2)),
    "tokens as channels": lambda x, w, b: (
        F.avg_pool1d(x.mT, 2),
        F.adaptive_max_pool1d(x.mT, 3, return_indices=True),
        F.pad(x.mT, (1, 2), "reflect"),
    ),
    "torch's names": lambda x, w, b: (torch.max_pool1d(x, 2), torch.constant_pad_nd(x, (2, -1), 3)),
    "next tokens": next_tokens,
    "backwards": lambda x, w, b: x.flip(2).cumsum(2).flip(2),
    "windows": lambda x, w, b: (x.unfold(2, 4, 3), x.unfold(1, 2, 1)),
    "im2col": lambda x, w, b: (F.unfold(image(x), (3, 2), 1, 1), F.unfold(image(x).mT, 2, 2, 1, 2)),
    "far roll": lambda x, w, b: (x.roll(11, 2), x.roll(3), x.roll(0, 2)),
    "reflect": lambda x, w, b: (F.pad(x, (4, 2), "reflect"), F.pad(x, (1, 0, 2, 1), "reflect")),
    "differences": lambda x, w, b: (x.diff(), x.diff(3), (x > 0).diff()),
    "counts": lambda x, w, b: ((x > 0).cumsum(2), x.int().cumsum(2, dtype=torch.int8)),
    "cumsum in place": lambda x, w, b: (x.clone().cumsum_(2), x.clone().cumprod_(2)),
    "cumsum of infinities": lambda x, w, b: after_a_number(x).detach().cumsum(2),
    "cumprod of zeros": lambda x, w, b: x.masked_fill(x > 1.2, 0).cumprod(2),
    "ties": lambda x, w, b: (x.round().cummax(2), x.long().cummin(2), (x > 1).cummax(2)),
    "cummax of NaN": lambda x, w, b: with_holes(x).masked_fill(x > 1.5, math.nan).cummax(2),
    "logcumsumexp of -inf": lambda x, w, b: after_a_number(x).logcumsumexp(2),
    "flat cumsum": lambda x, w, b: x.flatten().cumsum(0),
}
REDUCTIONS = {
    "mean": lambda x, w, b: (F.avg_pool1d(x, x.size(-1)), F.adaptive_avg_pool1d(x, 1)),
    "image": lambda x, w, b: (
        F.adaptive_avg_pool2d(image(x), 1),
        F.adaptive_max_pool2d(image(x), 1),
    ),
    "max": lambda x, w, b: (F.max_pool1d(x.round(), x.size(-1)), F.adaptive_max_pool1d(x, 1)),
}


def operands(length, mesh=None, placement=None):
    x = randn(B, C, length)
    if mesh is not None:
        placed = placement_named(placement, 2, length, mesh.size())
        x = distribute_tensor(x, mesh, [placed], src_data_rank=None)
    return [t.requires_grad_() for t in (x, randn(C, C, 4, seed=1), randn(C, seed=2))]


def outcome(op, leaves, order=1):
    """The results, and the gradients of the leaves."""
    results = tree_leaves(op(*leaves))
    terms = [(r * randn(*r.shape, seed=3)).sum() for r in results if r.requires_grad]
    if order == 2:
        terms = [
            g.square().sum() for g in torch.autograd.grad(sum(terms), leaves, None, True, True)
        ]
    if terms:
        sum(terms).backward()
    return results, [leaf.grad for leaf in leaves]


def assert_exact(op, mesh, length, placement, order=1):
    leaves = operands(length, mesh, placement)
    expected, expected_grads = outcome(op, operands(length), order)
    results, grads = outcome(op, leaves, order)
    for actual, value in zip(results + grads, expected + expected_grads, strict=True):
        assert_matches(actual, value)
    return leaves[0], results


@ranks(3)
@pytest.mark.parametrize("name", IN_PLACE_OF_X)
def test_the_result_lies_as_the_input_does(mesh, name):
    for length, placement in SETTINGS:
        x, (result,) = assert_exact(IN_PLACE_OF_X[name], mesh, length, placement)
        assert length == 1 or result.placements == x.placements


@ranks(3)
@pytest.mark.parametrize("name", OTHERS)
def test_the_result_stays_sharded(mesh, name):
    for length, placement in SETTINGS[2:]:
        _, results = assert_exact(OTHERS[name], mesh, length, placement)
        assert all(isinstance(result, DTensor) for result in results)


@ranks(3)
@pytest.mark.parametrize("name", REDUCTIONS)
def test_pooling_the_whole_sequence_is_a_reduction(mesh, name):
    _, results = assert_exact(REDUCTIONS[name], mesh, 13, "zigzag")
    assert not any(isinstance(result, DTensor) for result in results)


@ranks(3)
def test_second_derivatives_and_checkpoints(mesh):
    def block(x, w, b):
        return F.conv1d(causal(x, w, b).sin().cumsum(2).roll(1, 2), w / 8, b, 4, 2).sin()

    for length, placement in SETTINGS[1:4]:
        assert_exact(block, mesh, length, placement, order=2)
        assert_exact(partial(checkpoint, block, use_reentrant=False), mesh, length, placement)


@ranks(4)
def test_what_travels_does_not_grow_with_the_sequence(mesh, received):  # noqa: F811
    token = B * C * 8

    def traffic(op, length):
        x, w, b = operands(length, mesh, "zigzag")
        with received() as count:
            (x + op(x, w.detach(), b.detach())).to_local().sum().backward()
        return count.bytes

    for name, op in IN_PLACE_OF_X.items():
        assert traffic(op, 64) == traffic(op, 256) < 32 * token, name
    # Three tokens in front of each of two runs, and as many gradients.
    assert traffic(causal, 256) <= 12 * token
    with received() as count:
        OTHERS["patches"](*operands(256, mesh, "zigzag"))
    assert count.bytes == 0


@ranks(2)
def test_half_precision_scans_accumulate_in_fp32(mesh):
    ones = torch.ones(1000, dtype=torch.bfloat16)
    x = distribute_tensor(ones, mesh, [placement_named("shuffled", 0, 1000, 2)])
    assert_matches(x.cumsum(0), torch.arange(1, 1001).bfloat16())


def drawn(rng):
    size, stride, gap = rng.randint(1, 4), rng.randint(1, 5), rng.randint(1, 3)
    pad, half, ceil = rng.randint(0, 6), rng.randint(0, size // 2), rng.random() < 0.5
    extra, counted = rng.randrange(max(stride, gap)), rng.random() < 0.5
    return rng.choice(
        [
            lambda x, w, b: F.conv1d(x, w[..., :size], b, stride, pad, gap),
            lambda x, w, b: F.conv_transpose1d(x, w[..., :size], b, stride, pad, extra, 1, gap),
            lambda x, w, b: F.avg_pool1d(x, size, stride, half, ceil, counted),
            lambda x, w, b: F.max_pool1d(x.round(), size, stride, half, gap, ceil, True),
            lambda x, w, b: x.unfold(2, size, stride),
            lambda x, w, b: F.adaptive_avg_pool1d(x, size * stride + pad),
            lambda x, w, b: F.adaptive_max_pool2d(image(x).mT.round(), (gap, size + pad)),
        ]
    )


@ranks(4)
@pytest.mark.parametrize("count", [25, pytest.param(1000, marks=pytest.mark.slow)])
def test_any_window(mesh, count):
    rng = random.Random(count)
    for _ in range(count):
        op, length = drawn(rng), rng.randint(3, 30)
        placement = rng.choice(["zigzag", "shuffled", "shard"])
        try:
            op(*operands(length))
        except RuntimeError:  # the sequence is too short for it
            continue
        assert_exact(op, mesh, length, placement)
