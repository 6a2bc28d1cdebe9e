"""`verify`, on models that are right and on models with a planted fault."""

import copy
import math

import pytest
import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch import nn
from torch.distributed.tensor import DTensor, Shard
from torch.distributed.tensor.parallel import parallelize_module

from dtensor_cp import ContextParallel, distribute_tensor
from dtensor_cp.testing._verify.step import error_of
from dtensor_cp.testing._verify.verify import Verifier, verify
from tests.helpers.harness import ProcessTest, on_threads, randint, randn, ranks
from tests.helpers.models import Block, LanguageModel, initialized

IDS, X = randint(23, 2, 13), randn(2, 13, 16)


class Apply(nn.Module):
    def __init__(self, function):
        super().__init__()
        self.function = function

    def forward(self, *args, **kwargs):
        return self.function(*args, **kwargs)


def scaled_on_shards(x):
    return x * 1.01 if isinstance(x, DTensor) else x * 1


def wrong_in_backward(x):
    return x + (scaled_on_shards(x) - scaled_on_shards(x).detach())


def with_fault(function, **settings):
    model = initialized(LanguageModel(**settings))
    model.blocks[1].attention.wk = nn.Sequential(Apply(function), model.blocks[1].attention.wk)
    return model


def same_on_all_ranks(function, world_size=3):
    first, *others = on_threads(world_size, function)
    assert all(other == first for other in others)
    return first


@pytest.mark.parametrize("reentrant", [None, True, False])
@pytest.mark.parametrize("world_size, length", [(1, 13), (3, 13), (4, 2)])
def test_a_right_model_matches_and_stays_as_it_was(world_size, length, reentrant):
    model, ids = initialized(LanguageModel(reentrant=reentrant)), IDS[:, :length]
    before = copy.deepcopy(model.state_dict())
    report = same_on_all_ranks(lambda mesh: verify(model, mesh, ids, labels=ids), world_size)
    assert report and report.first_module is None and report.gathers == report.notes == []
    gradients = [f"gradient of {name}" for name, _ in model.named_parameters()]
    assert list(report.errors) == ["output[0]", "output[1]", *gradients]
    assert max(report.errors.values()) < 1e-12
    assert type(model(ids, ids)[1]) is torch.Tensor
    assert all(parameter.grad is None for parameter in model.parameters())
    torch.testing.assert_close(model.state_dict(), before, rtol=0, atol=0)


@pytest.mark.parametrize("reentrant", [None, False])
@pytest.mark.parametrize("fault", [scaled_on_shards, wrong_in_backward])
def test_the_faulty_module_is_named(fault, reentrant):
    model = with_fault(fault, reentrant=reentrant)
    report = same_on_all_ranks(lambda mesh: verify(model, mesh, IDS, IDS))
    assert not report and report.first_module == "blocks.1.attention.wk.0"
    assert (report.errors["output[1]"] > 1e-6) == (fault is scaled_on_shards)
    assert str(report).startswith("Differs from one process, first in module 'blocks.1.attention")


@pytest.mark.parametrize("fault", [scaled_on_shards, wrong_in_backward])
def test_a_fault_between_two_children_is_their_parents(fault):
    def attend(q, k, v):
        return F.scaled_dot_product_attention(q, fault(k), v, enable_gqa=True)

    model = initialized(nn.Sequential(Block(), Block(attend=attend), Block()))
    assert same_on_all_ranks(lambda mesh: verify(model, mesh, X)).first_module == "1.attention"


def test_a_fault_on_one_rank_is_in_every_ranks_report():
    def fault(x):
        return x * (2 if isinstance(x, DTensor) and dist.get_rank() == 2 else 1)

    model = with_fault(fault)
    report = same_on_all_ranks(lambda mesh: verify(model, mesh, IDS, IDS))
    assert report.first_module == "blocks.1.attention.wk.0"


@ranks(2)
def test_the_error_is_relative_and_the_tolerance_decides(mesh):
    report = verify(Apply(scaled_on_shards), mesh, X)
    assert report.errors == {"output": pytest.approx(0.01)} and report.first_module == ""
    assert "No gradients were compared" in str(report) and "the model's own code" in str(report)
    assert Verifier(tolerance=0.011)(Apply(scaled_on_shards), mesh, X)
    assert not Verifier(tolerance=0.009)(Apply(scaled_on_shards), mesh, X)


@ranks(2)
def test_gradients_without_a_loss_and_with_ones_own(mesh):
    model, x = Apply(lambda x: wrong_in_backward(x).softmax(-1)), X.clone().requires_grad_()
    report = verify(model, mesh, x * 1)
    assert report.errors["gradient of args[0]"] == pytest.approx(0.005) and x.grad is None
    assert "no scalar loss" in report.notes[0]
    report = Verifier(loss_fn=lambda out: out.square().mean())(model, mesh, x=x)
    assert report.errors["loss"] < 1e-12 and not report.notes
    assert report.errors["gradient of kwargs['x']"] == pytest.approx(0.005)


@ranks(2)
def test_keywords_go_to_the_model_and_inputs_are_copied(mesh):
    def function(x, model, mesh, style, tolerance):
        style.append(1)
        return {"y": x.mul_(len(style)), "number": x.sum().item() + model + mesh + tolerance}

    x, style = X.clone(), [1]
    report = verify(Apply(function), mesh, x, model=1, mesh=2, style=style, tolerance=3)
    assert report and list(report.errors) == ["output['y']", "output['number']"]
    assert torch.equal(x, X) and style == [1]


@ranks(2)
def test_gathers_are_listed_without_a_warning(mesh):
    def sorts(x):
        return x.sort(1).values

    report = verify(Apply(sorts), mesh, X)
    line = sorts.__code__.co_firstlineno + 1
    assert report and report.gathers == [f"sort at {__file__}:{line}"]
    with pytest.raises(RuntimeError, match="sort needs tokens from other ranks"):
        Verifier(style=ContextParallel(strict=True))(Apply(sorts), mesh, X)


@ranks(2)
def test_a_style_applies_without_its_layouts(mesh):
    seen = []
    model = Apply(lambda x: seen.append(getattr(x, "placements", None)) or x * 2)
    style = ContextParallel(
        seq_dim=2, placement=Shard(2), input_layouts=Shard(0), use_local_output=True
    )
    assert Verifier(style=style)(model, mesh, X)
    assert seen == [(Shard(2),), None] and "use_local_output=True" in repr(style)


@ranks(2)
def test_buffers_are_compared_and_left_alone(mesh):
    class Counts(nn.Module):
        def __init__(self):
            super().__init__()
            self.register_buffer("tokens", torch.zeros((), dtype=torch.int64))

        def forward(self, x):
            self.tokens += (x.to_local() if isinstance(x, DTensor) else x).size(1)
            return x

    norm = nn.BatchNorm1d(16, dtype=torch.float64)
    model = nn.Sequential(Apply(lambda x: x.mT), norm, Apply(lambda x: x.mT))
    report = verify(model, mesh, X)
    assert report and "buffer 1.running_var" in report.errors
    assert norm.num_batches_tracked == 0 and not norm.running_mean.any()
    report = verify(model.append(Counts()), mesh, X)
    assert report.errors["buffer 3.tokens"] == math.inf and report.first_module == "3"


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16, "autocast"])
@ranks(3)
def test_rounding_is_no_difference_even_in_a_gradient_that_should_be_zero(mesh, dtype):
    model = LanguageModel(rotary=False)
    model.blocks[0].attention.wk = nn.Linear(16, 16)  # a softmax cancels its bias
    model = initialized(model, torch.float32 if dtype == "autocast" else dtype)
    with torch.autocast("cpu", enabled=dtype == "autocast"):
        report = verify(model, mesh, ids := randint(23, 2, 200), ids)
    assert report, str(report)
    assert report.tolerance == (1e-4 if dtype == torch.float32 else 5e-2)


def test_values_that_are_not_finite_hide_nothing():
    right = torch.tensor([1, math.nan, -math.inf, -1e9])
    assert error_of(right.clone(), right) == 0
    assert error_of(right + torch.tensor([0.5, 0, 0, 0]), right) == 0.5
    for place, value in [(0, math.nan), (1, 0), (2, math.inf)]:
        assert error_of(right.index_fill(0, torch.tensor(place), value), right) == math.inf
    assert error_of(right[:2], right) == error_of(right.double(), right) == math.inf


@ranks(2)
def test_refusals(mesh):
    styled = parallelize_module(initialized(Block()), mesh, ContextParallel())
    for model in (styled, styled.attention, nn.Sequential(styled)):
        with pytest.raises(ValueError, match="parallelized already"):
            verify(model, mesh, X)
    with pytest.raises(ValueError, match="full_tensor"):
        verify(Block(), mesh, distribute_tensor(X, mesh, [Shard(1)]))
    with pytest.raises(ValueError, match="without values"):
        verify(nn.Linear(16, 1, device="meta"), mesh, X)
    with pytest.raises(ValueError, match="returned no tensor"):
        verify(Apply(lambda x: None), mesh, X)
    with pytest.raises(TypeError, match="then a DeviceMesh"):
        verify(Block(), X, mesh)
    with pytest.raises(ValueError, match="at least 0"):
        Verifier(tolerance=math.nan)


@pytest.mark.parametrize("family", ["Llama", "Mixtral"])
def test_a_transformers_model(family):
    transformers = pytest.importorskip("transformers")
    sizes = {"hidden_size": 16, "intermediate_size": 16, "num_hidden_layers": 2, "vocab_size": 23}
    heads = {"num_attention_heads": 4, "num_key_value_heads": 2}
    config = getattr(transformers, f"{family}Config")(**sizes, **heads, attention_dropout=0.1)
    model = initialized(getattr(transformers, f"{family}ForCausalLM")(config), torch.float32)
    mask = (torch.arange(13) < torch.tensor([[13], [9]])).long()
    inputs = {"input_ids": IDS, "attention_mask": mask, "labels": IDS.where(mask == 1, -100)}
    report = same_on_all_ranks(lambda mesh: verify(model, mesh, **inputs), 2)
    assert report and "output['loss']" in report.errors, str(report)
    assert report.notes == ["Dropout was turned off."] and not report.gathers
    layer = model.model.layers[1]
    layer.input_layernorm = nn.Sequential(layer.input_layernorm, Apply(scaled_on_shards))
    report = same_on_all_ranks(lambda mesh: verify(model, mesh, **inputs), 2)
    assert report.first_module == "model.layers.1.input_layernorm.1"


class TestRandomModels(ProcessTest):
    world_size = 2

    def test_ranks_with_their_own_weights_and_dropout(self):
        torch.manual_seed(self.rank)
        model = LanguageModel(dropout=0.5)
        state = torch.get_rng_state()
        report = verify(model, self.mesh, IDS, IDS)
        assert report and report.notes == ["Dropout was turned off."]
        assert model.blocks[0].dropout.p == 0.5 and torch.equal(torch.get_rng_state(), state)

    def test_other_randomness_takes_eval_mode_or_is_refused(self):
        class Noisy(nn.Module):
            def forward(self, x):
                return x + torch.randn_like(x) * self.training

        model = nn.Sequential(Noisy(), initialized(Block()))
        report = verify(model, self.mesh, X)
        assert report and "eval mode" in report.notes[0] and model.training
        assert verify(model.append(Apply(scaled_on_shards)), self.mesh, X).first_module == "2"
        with pytest.raises(ValueError, match="other results each time"):
            verify(Apply(torch.randn_like), self.mesh, X)
