"""Parameters that come after the style get the source rank's values too."""

import copy
from unittest import mock

import pytest
import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.fsdp import FullyShardedDataParallel, fully_shard
from torch.distributed.tensor.parallel import parallelize_module

from dtensor_cp import ContextParallel
from tests.helpers.harness import (
    ProcessTest,
    assert_matches,
    assert_same_gradients,
    randn,
    ranks,
    whole,
)
from tests.helpers.models import initialized
from tests.helpers.stacks import grid

X = randn(2, 5, 4)


class Layer(nn.Linear):
    def __init__(self, seed, size=4):
        super().__init__(4, size)
        self.register_buffer("offset", randn(1, seed=seed))
        initialized(self, seed=seed)

    def forward(self, x):
        return super().forward(x).tanh() + self.offset


def add_a_layer(model, seed):
    model.append(Layer(seed))


def replace_a_layer(model, seed):
    model[1] = Layer(seed, 3)


def replace_a_parameter(model, seed):
    model[0].weight = nn.Parameter(randn(4, 4, seed=seed))


def resize_in_place(model, seed):
    model[1].weight.data, model[1].bias.data = randn(6, 4, seed=seed), randn(6, seed=seed)


def check_step(model, reference):
    for module in (model, reference):
        module.zero_grad()
    out, expected = model(X), reference(X)
    assert_matches(out, expected)
    for result in (out, expected):
        result.square().sum().backward()
    assert_same_gradients(model, reference)


def pair(mesh, **options):
    reference = nn.Sequential(Layer(0), Layer(1))
    return parallelize_module(
        copy.deepcopy(reference), mesh, ContextParallel(), **options
    ), reference


@ranks(3)
@pytest.mark.parametrize(
    "change", [add_a_layer, replace_a_layer, replace_a_parameter, resize_in_place]
)
@pytest.mark.parametrize("steps_before", [0, 1])
def test_a_change_after_the_style_is_copied_from_the_source(mesh, change, steps_before):
    model, reference = pair(mesh, src_data_rank=2)
    if steps_before:
        with torch.no_grad():
            model(X)
    change(model, 10 + mesh.get_local_rank())
    change(reference, 12)
    check_step(model, reference)
    torch.testing.assert_close(model.state_dict(), reference.state_dict(), rtol=0, atol=0)


@ranks(2)
def test_without_a_source_each_rank_keeps_its_own(mesh):
    model, _ = pair(mesh, src_data_rank=None)
    add_a_layer(model, mesh.get_local_rank())
    model(X)
    assert torch.equal(model[2].weight, Layer(mesh.get_local_rank()).weight)


@ranks(2)
def test_ranks_that_add_different_parameters_raise(mesh):
    model, _ = pair(mesh)
    model.append(Layer(0, 3 + mesh.get_local_rank()))
    with pytest.raises(ValueError, match=r"2\.weight differs .* Add the same parameters"):
        model(X)


class TestOnProcesses(ProcessTest):
    world_size = 4

    def test_only_what_is_new_travels_and_only_once(self):
        def remake(module, args):  # as an offloading hook does
            module[0].bias = nn.Parameter(module[0].bias.detach())

        model, _ = pair(self.mesh)
        counts = []
        for change in (None, add_a_layer, None, "hook", None, None):
            if change == "hook":
                model.register_forward_pre_hook(remake, prepend=True)
            elif change is not None:
                change(model, self.rank)
            with mock.patch.object(dist, "broadcast", wraps=dist.broadcast) as broadcast:
                model(X)
            counts.append(broadcast.call_count)
        assert counts == [0, 3, 0, 1, 0, 0]

    def test_under_fsdp_over_the_data_ranks(self):
        mesh = grid("cp", "dp")
        for over in (mesh["dp"], mesh):  # the second is HSDP, replicated over the context ranks
            model, reference = pair(mesh["cp"])
            for module, seed in [(model, 5 + mesh["cp"].get_local_rank()), (reference, 5)]:
                add_a_layer(module, seed)
                add_a_layer(module, 2 * seed)
            for module in (model[2], model):  # the root's own are gathered when the style runs
                fully_shard(module, mesh=over)
            for _ in range(2):
                check_step(model, reference)
            for actual, expected in zip(model.parameters(), reference.parameters(), strict=True):
                assert torch.equal(whole(actual), expected)

    @pytest.mark.filterwarnings("ignore")
    def test_the_shards_of_the_first_fsdp_are_left_alone(self):
        for use_orig_params in (False, True):
            model, reference = pair(self.mesh)
            model[0] = FullyShardedDataParallel(
                model[0], device_id=torch.device("cpu"), use_orig_params=use_orig_params
            )
            with torch.no_grad():
                assert_matches(model(X), reference(X))

    def test_a_model_that_was_styled_on_the_meta_device(self):
        model = nn.Sequential(Layer(0), Layer(0)).to("meta")
        parallelize_module(model, self.mesh, ContextParallel()).to_empty(device="cpu")
        model.load_state_dict(nn.Sequential(Layer(self.rank), Layer(self.rank + 1)).state_dict())
        check_step(model, nn.Sequential(Layer(0), Layer(1)))
