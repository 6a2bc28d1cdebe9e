"""A message may get the memory of an earlier one, but only once nothing can read that."""

import weakref

import pytest
import torch

from dtensor_cp import ZigZagShard, attention, distribute_tensor, masks
from dtensor_cp._attention import buffers
from dtensor_cp._attention.buffers import new_buffer
from tests.helpers.harness import assert_matches, on_threads, randn
from tests.helpers.models import causal_mask, dense_attention

LIKE, SIZE = torch.empty(0), 2**17


@pytest.fixture(autouse=True)
def nothing_kept():
    buffers._kept.clear()


def test_memory_is_reused_only_when_the_last_view_is_gone():
    view = new_buffer(LIKE, SIZE).fill_(1)[5:]
    address = view.untyped_storage().data_ptr()
    other = new_buffer(LIKE, SIZE).fill_(2)
    assert view.eq(1).all()
    del view
    again = new_buffer(LIKE, SIZE + 3, torch.bfloat16)
    assert (again.data_ptr(), again.shape, again.dtype) == (address, (SIZE + 3,), torch.bfloat16)
    assert other.eq(2).all()


def test_what_is_kept_is_bounded():
    for size in (*range(SIZE, SIZE + 20), 2**23 + 1):
        assert new_buffer(LIKE, size).untyped_storage().nbytes() == 4 * size
    assert [one.nbytes() // 4 for one in buffers._kept] == list(range(SIZE + 16, SIZE + 20))


def test_a_large_message_is_kept_for_one_pass_and_never_beside_a_new_one():
    def memory_of(size):
        return weakref.ref(new_buffer(LIKE, size).untyped_storage())

    large = 2**23 + 1
    with buffers.one_pass():
        first = memory_of(large)
        alive = new_buffer(LIKE, large)
        assert alive.untyped_storage() is first()
        second = memory_of(large)
        assert second() not in (None, first())
        third = memory_of(large + 1)
        assert second() is None and third() is not None
        del alive
    assert first() is None and third() is None and not buffers._kept


@pytest.mark.parametrize("between_calls", [True, False])
@pytest.mark.parametrize("strategy", ["sparse", "ring", "ulysses", "hybrid:2"])
def test_attention_in_used_memory(monkeypatch, strategy, between_calls):
    monkeypatch.setattr(buffers, "_WORTH_KEEPING", range(2**25 if between_calls else 0))
    mask, seen = masks.causal(), causal_mask(41)

    def run(mesh):
        for seed in range(3):
            plain = [randn(2, 4, 41, 8, seed=3 * seed + i).requires_grad_() for i in range(3)]
            sharded = [distribute_tensor(t, mesh, [ZigZagShard(2)]) for t in plain]
            results = attention(*sharded, mask, strategy=strategy), dense_attention(*plain, seen)[0]
            assert_matches(*results)
            for result in results:
                result.square().sum().backward()
            for actual, expected in zip(sharded, plain, strict=True):
                assert_matches(actual.grad, expected.grad)

    on_threads(4, run)
    assert bool(buffers._kept) == between_calls
