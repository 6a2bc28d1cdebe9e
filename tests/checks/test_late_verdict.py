"""The ranks' check as it runs on GPUs, here on tensors that only claim to lie on one."""

import copy

import pytest
import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.tensor.parallel import parallelize_module

from dtensor_cp import ContextParallel, attention, masks
from dtensor_cp._checks import checksums
from dtensor_cp._core.lockstep.hosts import meeting
from tests.helpers.harness import ProcessTest, assert_matches, on_threads, randint, randn
from tests.helpers.models import initialized


class Branching(nn.Module):
    """Its mask, and so its messages, follow from the values of an input."""

    def __init__(self):
        super().__init__()
        self.embedding, self.calls = nn.Embedding(9, 4), 0

    def forward(self, ids, cut, scale):
        x = self.embedding(ids)[:, None] * scale
        first = int(cut[0, 0])
        loss = attention(x, x, x, masks.documents([first, ids.size(1) - first])).square().mean()
        self.calls += 1
        return loss


@pytest.fixture(autouse=True)
def on_a_gpu(monkeypatch):
    monkeypatch.setattr(checksums, "is_compared_late", lambda tensor: True)


def inputs():
    return {"ids": randint(9, 2, 24), "cut": torch.tensor([5]).expand(2, 3), "scale": randn(4)}


def styled(mesh):
    reference = initialized(Branching())
    return parallelize_module(copy.deepcopy(reference), mesh, ContextParallel()), reference


@pytest.mark.parametrize("name", ["ids", "cut", "scale"])
def test_ranks_that_differ_all_finish_the_pass_and_then_raise(name):
    def run(mesh):
        model, reference = styled(mesh)
        given = inputs()
        if dist.get_rank() == 1:
            given[name] = (given[name] * 4 % 9)[:1].expand_as(given[name])
        before = copy.deepcopy(given)
        with pytest.raises(ValueError, match=f"{name} differs between ranks 0 and 1"):
            model(**given)
        assert model.calls == 1 and all(torch.equal(given[key], before[key]) for key in given)
        assert_matches(model(**inputs()), reference(**inputs()))

    on_threads(3, run)


def test_a_difference_in_rounding_passes_and_backward_runs():
    def run(mesh):
        model, reference = styled(mesh)
        given = inputs()
        given["scale"] *= 1 + 2e-16 * dist.get_rank()
        losses = model(**given), reference(**inputs())
        sum(losses).backward()
        assert_matches(*losses)
        assert_matches(model.embedding.weight.grad, reference.embedding.weight.grad)

    on_threads(2, run)


def test_an_input_too_large_to_hand_round_is_checked_at_once(monkeypatch):
    monkeypatch.setattr(checksums, "_LARGEST_BROADCAST", 40)

    def run(mesh):
        model, _ = styled(mesh)
        with pytest.raises(ValueError, match="cut differs"):
            model(**inputs() | {"cut": torch.full((2, 3), 5 + dist.get_rank())})
        assert not model.calls

    on_threads(2, run)


class TestHosts(ProcessTest):
    world_size = 3

    def test_they_exchange_numbers_and_leave_few_keys_behind(self):
        group, store = self.mesh.get_group(), dist.distributed_c10d._get_default_store()
        with meeting(group, torch.device("cpu")) as hosts:
            before = store.num_keys()
        for step in range(20):
            everyone = hosts.gather([step, self.rank])
            assert everyone == [[step, rank] for rank in range(3)]
        assert store.num_keys() <= before + 2 * 3
