"""Ops for which a rank holds whole rows of the batch: the CTC loss, and attention within images."""

import pytest
import torch
import torch.nn.functional as F
from torch.distributed.tensor import Shard

from dtensor_cp import ZigZagShard, distribute_tensor
from tests.helpers.harness import assert_matches, on_threads, randint, randn, whole
from tests.helpers.traffic import received  # noqa: F401

pytestmark = pytest.mark.filterwarnings("error::dtensor_cp.GatherWarning")


def check(function, x, placement, world_size=3):
    def step(x):
        out = function(x)
        whole(out).sin().sum().backward()
        return out, x.grad

    expected = step(x.clone().requires_grad_())

    def run(mesh):
        actual = step(distribute_tensor(x, mesh, [placement]).requires_grad_())
        for one, wanted in zip(actual, expected, strict=True):
            assert_matches(one, wanted)

    on_threads(world_size, run)


@pytest.mark.parametrize("reduction", ["none", "mean", "sum"])
@pytest.mark.parametrize(("rows", "is_flat"), [(1, False), (4, False), (4, True)])
def test_ctc_loss(rows, is_flat, reduction):
    frames, labels = [13, 7, 2, 11][:rows], [4, 0, 3, 2][:rows]  # the third cannot be aligned
    targets = randint(4, rows, 4) + 1
    if is_flat:
        targets = torch.cat([row[:n] for row, n in zip(targets, labels, strict=True)])
        frames, labels = torch.tensor(frames), torch.tensor(labels)

    def loss(x):
        return F.ctc_loss(x.log_softmax(2), targets, frames, labels, 0, reduction, True)

    check(loss, randn(13, rows, 5), ZigZagShard(0))


def test_ctc_lengths_that_do_not_fit_raise_on_every_rank():
    def run(mesh):
        x = distribute_tensor(randn(6, 2, 5), mesh, [ZigZagShard(0)])
        with pytest.raises(RuntimeError, match="do not fit 6 frames"):
            F.ctc_loss(x, torch.ones(2, 2, dtype=torch.int64), [6, 7], [2, 2])

    on_threads(3, run)


@pytest.mark.parametrize("mask_rows", [None, 1, 5])
def test_attention_within_rows_sends_nothing(mask_rows, received):  # noqa: F811
    mask = mask_rows and randn(mask_rows, 1, 7, 7, seed=1)

    def attend(x):
        with received() as count:
            out = F.scaled_dot_product_attention(x, x.sin(), x.cos(), mask, is_causal=mask is None)
        assert not count.bytes
        return out

    check(attend, randn(5, 2, 7, 4), Shard(0))


def test_rows_stay_with_their_owners(received):  # noqa: F811
    def joined(x):
        with received() as count:
            rows = list(x)
            out = torch.cat([rows[3][1:], rows[0] * 2])
        assert not count.bytes
        return out

    check(joined, randn(4, 3, 2), Shard(0))


def test_sizes_to_split_by_may_be_tensors():
    check(lambda x: x.split(list(torch.tensor([2, 3])))[1], randn(5, 2), Shard(0))


@pytest.mark.parametrize("training", [False, True])
@pytest.mark.parametrize("dim", [0, 2])
def test_batch_norm_sums_its_statistics_over_the_ranks(dim, training):
    def normalized(x):
        mean, variance = randn(3, seed=1), randn(3, seed=2).exp()
        out = F.batch_norm(x, mean, variance, randn(3, seed=3), randn(3, seed=4), training)
        return out + (mean * variance)[:, None]

    check(normalized, randn(2, 3, 7), Shard(dim))
