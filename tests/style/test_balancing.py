"""The style chooses each batch's placement from what the call shows."""

import copy

import pytest
import torch
from torch.distributed.tensor import Shard
from torch.distributed.tensor.parallel import parallelize_module
from torch.nn.attention.flex_attention import create_block_mask
from torch.utils.data import DataLoader

from dtensor_cp import ContextParallel, ZigZagShard, attention, masks, plan
from tests.helpers.harness import assert_matches, assert_same_gradients, randn, ranks
from tests.helpers.models import Attention, dense_attention, initialized

LENGTHS = [600, 100, 100, 100, 124]
MASK = masks.documents(LENGTHS)
NUMBERS = torch.arange(5).repeat_interleave(torch.tensor(LENGTHS))
DENSE = (NUMBERS[:, None] == NUMBERS).tril()
POSITIONS = torch.cat([torch.arange(length) for length in LENGTHS])
HINTS = {
    "mask": {"mask": MASK},
    "nested": {"extras": {"masks": [MASK]}},
    "BlockMask": {"mask": create_block_mask(MASK, None, None, 1024, 1024, "cpu", 16)},
    "position_ids": {"position_ids": POSITIONS[None]},
    "cumulative lengths": {"cu_seqlens": torch.tensor([0, *LENGTHS]).cumsum(0).int()},
    "plan": {"mask": plan(MASK, 1024, 2)},
}


class Packed(Attention):
    def forward(
        self, x, mask=MASK, position_ids=None, cu_seqlens=None, extras=None, attention_mask=None
    ):
        self.attend = lambda *tensors: attention(*tensors, mask)
        return super().forward(x)


def imbalance(placement, dense):
    work = [dense[placement.indices(len(dense), 2, rank)].sum() for rank in range(2)]
    return 2 * max(work) / sum(work)


def parallelized(mesh, **style):
    return parallelize_module(initialized(Packed()), mesh, ContextParallel(**style))


@ranks(2)
@pytest.mark.parametrize("hint", HINTS)
def test_packed_documents_are_balanced_and_exact(mesh, hint):
    model, x = parallelized(mesh), randn(1, 1024, 16)
    reference = initialized(Attention(attend=lambda *t: dense_attention(*t, DENSE)[0]))
    out, expected = model(x, **HINTS[hint]), reference(x)
    out.square().mean().backward(), expected.square().mean().backward()
    assert_matches(out, expected)
    assert_same_gradients(model, reference)
    assert imbalance(out.placements[0], DENSE) < 1.05 < 1.5 < imbalance(ZigZagShard(1), DENSE)


@ranks(2)
def test_left_padding_is_balanced(mesh):
    real = torch.arange(1024) >= 700
    out = parallelized(mesh)(randn(1, 1024, 16), attention_mask=real[None].long())
    dense = torch.ones(1024, 1024).tril() * real
    assert imbalance(out.placements[0], dense) < 1.05 < imbalance(ZigZagShard(1), dense)


@ranks(2)
def test_what_is_no_hint_or_is_overruled_leaves_zigzag(mesh):
    x = randn(1, 1024, 16)
    for hints in (
        {"position_ids": torch.arange(1024)},
        {"position_ids": POSITIONS[:9], "cu_seqlens": torch.tensor([0, 5])},
        {"cu_seqlens": torch.tensor([9, 3, 1024])},
        {"cu_seqlens": torch.tensor([0.0, 600.0, 1024.0])},
        {"attention_mask": DENSE},
        {"extras": masks.documents([3, 4])},
    ):
        assert parallelized(mesh)(x, **hints).placements == (ZigZagShard(1),)
    assert parallelized(mesh, placement=ZigZagShard(1))(x, MASK).placements == (ZigZagShard(1),)
    # The caller of a module with local outputs must know which tokens it gets.
    own = ZigZagShard(1).indices(1024, 2, mesh.get_local_rank())
    expected = initialized(Packed())(x)
    assert_matches(parallelized(mesh, use_local_output=True)(x, MASK), expected[:, own])


@ranks(2)
def test_batches_of_their_own_are_balanced_by_all_of_them(mesh):
    layouts = {"x": Shard(0), "position_ids": Shard(0)}
    x = randn(2, 1024, 16)
    out = parallelized(mesh, input_layouts=layouts)(
        x[mesh.get_local_rank(), None], position_ids=POSITIONS[None]
    )
    assert imbalance(out.placements[0], DENSE) < 1.05
    assert_matches(out, initialized(Packed())(x))


def collate(samples):
    return {"x": torch.stack(samples), "ahead": plan(MASK, 1024, 2)}


@pytest.fixture(scope="module")
def loaded():
    return next(iter(DataLoader([randn(1024, 16)], collate_fn=collate, num_workers=1)))


@ranks(2)
def test_a_plan_from_a_worker_goes_to_a_model_that_does_not_take_one(mesh, loaded):
    out = parallelized(mesh)(**copy.copy(loaded))
    assert out.placements == (loaded["ahead"].placement,)
    assert_matches(out, initialized(Packed())(loaded["x"]))
    with pytest.raises(ValueError, match="the style has another placement"):
        parallelized(mesh, placement=ZigZagShard(1))(**loaded)
    with pytest.raises(
        ValueError, match="plan is for 1024 tokens on 2 ranks, but there are 8 on 2"
    ):
        parallelized(mesh)(loaded["x"][:, :8], ahead=loaded["ahead"])
