"""flex_attention on sharded tensors, against the dense definition in fp64."""

import pytest
import torch
from torch.nn.attention.flex_attention import (
    AuxRequest,
    BlockMask,
    create_block_mask,
    create_mask,
    flex_attention,
)

from dtensor_cp import ZigZagShard, attention, distribute_tensor
from tests.attention.test_attention import check, leaves, qkv, spread
from tests.helpers.harness import assert_matches, randn, ranks
from tests.helpers.models import dense_attention

LENGTH = 150
POSITIONS = torch.arange(LENGTH)
DISTANCE = POSITIONS[:, None] - POSITIONS
DOCUMENTS = torch.stack([POSITIONS // 40, POSITIONS // 100])


def by_row_and_head(b, h, q_idx, kv_idx):
    return (DOCUMENTS[b][q_idx] == DOCUMENTS[b, kv_idx]) & (q_idx - kv_idx > 3 * h)


def block_mask(mask_mod, batch=2, heads=4, block_size=128):
    return create_block_mask(mask_mod, batch, heads, LENGTH, LENGTH, "cpu", block_size)


@pytest.mark.parametrize("block_size", [128, 16, (32, 8)])
@pytest.mark.parametrize("names", ["shuffled", ("zigzag", None, None)])
def test_masks_that_differ_by_row_and_head_with_a_differentiable_lse(block_size, names):
    mask = block_mask(by_row_and_head, block_size=block_size)
    dense = create_mask(by_row_and_head, 2, 4, LENGTH, LENGTH, "cpu")

    def flex(*tensors):
        out, aux = flex_attention(
            *tensors, block_mask=mask, enable_gqa=True, return_aux=AuxRequest(lse=True)
        )
        return out, aux.lse

    check(3, qkv(LENGTH, kv_heads=2), flex, lambda *t: dense_attention(*t, dense), names)


def test_tensors_that_a_score_mod_captures_get_gradients():
    def flex(q, k, v, slopes, table):
        def score_mod(score, b, h, q_idx, kv_idx):
            return 5 * torch.tanh(score / 5) * slopes[h] + table[b][(q_idx - kv_idx).abs()]

        return flex_attention(q, k, v, score_mod, return_lse=True)

    def dense(q, k, v, slopes, table):
        def modify(scores):
            return 5 * (scores / 5).tanh() * slopes[:, None, None] + table[:, None, DISTANCE.abs()]

        return dense_attention(q, k, v, modify=modify)

    check(3, [*qkv(LENGTH), randn(4), randn(2, LENGTH)], flex, dense, "shuffled")


def test_backward_uses_what_the_score_mod_captured_in_forward():
    def flex(*tensors):
        gain = torch.tensor(2.0)
        out = flex_attention(*tensors, lambda score, *_: score * gain)
        gain = torch.tensor(7.0)
        return out

    check(2, qkv(20), flex, lambda *t: dense_attention(*t, modify=lambda s: 2 * s)[0])


@ranks(2)
def test_a_score_mod_may_capture_a_sharded_tensor(mesh):
    inputs, gate = qkv(20), randn(2, 20).requires_grad_()
    sharded = distribute_tensor(gate, mesh, [ZigZagShard(1)])
    out = flex_attention(*spread(mesh, inputs), lambda s, b, h, q, kv: s + sharded[b, kv])
    expected, _ = dense_attention(*inputs, modify=lambda s: s + gate[:, None, None])
    out.square().sum().backward(), expected.square().sum().backward()
    assert_matches(out, expected)
    assert_matches(sharded.grad, gate.grad)


def test_blocks_count_as_listed_whatever_the_mask_mod_says():
    listed = torch.tensor([[1, 0, 0], [0, 0, 0], [1, 0, 1]], dtype=torch.int32)
    indices = listed.argsort(dim=-1, descending=True, stable=True).int()
    mask = BlockMask.from_kv_blocks(
        listed.sum(-1).int()[None, None], indices[None, None], BLOCK_SIZE=64, seq_lengths=(150, 150)
    )
    dense = listed.bool()[POSITIONS[:, None] // 64, POSITIONS // 64]
    check(
        3,
        qkv(LENGTH),
        lambda *t: flex_attention(*t, block_mask=mask),
        lambda *t: dense_attention(*t, dense)[0],
    )


def test_functions_that_work_in_place_without_grad_or_only_where_visible():
    def mask_mod(b, h, q_idx, kv_idx):
        q_idx += 3
        return kv_idx <= q_idx

    def score_mod(score, b, h, q_idx, kv_idx):
        with torch.no_grad():
            size = score.abs()
        score += size
        return score / torch.sqrt((q_idx - kv_idx + 4).double())

    def modify(scores):
        return (scores + scores.detach().abs()) / (DISTANCE + 4).clamp(min=1).double().sqrt()

    check(
        2,
        qkv(LENGTH),
        lambda *t: attention(*t, mask_mod, score_mod=score_mod),
        lambda *t: dense_attention(*t, DISTANCE >= -3, modify=modify)[0],
    )


@ranks(2)
def test_no_option_is_dropped_silently(mesh):
    q, k, v = spread(mesh, leaves(qkv(20)))
    with pytest.raises(ValueError, match="for 150 queries and 150 keys, but there are 20 and 20"):
        flex_attention(q, k, v, block_mask=block_mask(by_row_and_head))
    with pytest.raises(NotImplementedError, match="max_scores"):
        flex_attention(q, k, v, return_aux=AuxRequest(max_scores=True))
    with pytest.raises(ValueError, match="enable_gqa"):
        flex_attention(q, k[:, :2], v[:, :2])
    with pytest.raises(ValueError, match=r"Use torch\.where"):
        flex_attention(q, k, v, lambda s, b, h, i, j: s if i >= j else -s)
