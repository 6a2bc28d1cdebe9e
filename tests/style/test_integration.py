"""Integrations that a user writes outside the package."""

import copy
import subprocess
import sys
import types
from contextlib import contextmanager

import pytest
import torch
from torch import nn
from torch.distributed.tensor.parallel import parallelize_module

from dtensor_cp import (
    ContextParallel,
    Integration,
    ZigZagShard,
    masks,
    plan,
    register_integration,
    token_wise,
)
from dtensor_cp._style import integration
from tests.helpers.harness import assert_matches, assert_same_gradients, on_threads, randn


@pytest.fixture(autouse=True)
def own_registry(monkeypatch):
    monkeypatch.setattr(integration, "_REGISTRY", list(integration._REGISTRY))


class FusedNorm(nn.LayerNorm):
    def forward(self, x):
        assert type(x) is torch.Tensor  # as a kernel that reads its memory needs
        return super().forward(x)


class Video(nn.Module):
    def __init__(self):
        super().__init__()
        self.norm = FusedNorm(4, dtype=torch.float64)

    def forward(self, hidden_states, frames, position_ids=None):
        return self.norm(frames) * hidden_states.sum()


class Kernels(Integration):
    @staticmethod
    def prepare(module):
        for part in module.modules():
            if isinstance(part, FusedNorm):
                token_wise(part)


class Models(Integration):
    model_class = Video

    def main_input(self):
        return "frames"


def styled(mesh, model=None):
    return parallelize_module(model or Video(), mesh, ContextParallel(strict=True))


def test_two_integrations_apply_to_one_model():
    register_integration(__name__, Kernels)
    register_integration(__name__, f"{__name__}:Models")
    reference, text, frames = Video(), randn(1, 3, 4), randn(1, 9, 4, seed=1)
    expected = reference(text, frames)
    expected.square().sum().backward()

    def run(mesh):
        model = styled(mesh)
        for one in (copy.deepcopy(model), model):
            out = one(text, frames)
            out.square().sum().backward()
            assert_matches(out.full_tensor(), expected)
            assert_same_gradients(one, reference)

    on_threads(2, run)


def test_a_library_that_comes_late_prepares_the_module_once(monkeypatch):
    prepared = []

    class Late(Integration):
        prepare = staticmethod(prepared.append)

    register_integration("a_late_library", Late)
    register_integration("an_absent_library", "an_absent_library.hooks:Hooks")

    def run(mesh):
        model = styled(mesh, nn.Identity())
        model(randn(1, 5, 4))
        assert not prepared
        monkeypatch.setitem(sys.modules, "a_late_library", types.ModuleType("a_late_library"))
        model(randn(1, 5, 4))
        model(randn(1, 5, 4))
        assert prepared == [model]

    on_threads(1, run)


@pytest.mark.parametrize("apart", [True, False])
def test_masks_and_packing_choose_the_placement(apart):
    class Packing(Models):
        def layer_masks(self):
            return [masks.causal()]

        def keeps_documents_apart(self, arguments):
            return apart

    class Overruled(Integration):
        def layer_masks(self):
            return [masks.sliding_window(2)]

    for one in (Kernels, Overruled, Packing):
        register_integration(__name__, one)
    lengths = [3072, *[128] * 8]
    positions = torch.cat([torch.arange(n) for n in lengths])[None]
    outs = on_threads(2, lambda mesh: styled(mesh)(randn(1, 3), randn(1, 4096, 4), positions))
    placement = plan(masks.documents(lengths), 4096, 2).placement if apart else ZigZagShard(1)
    assert torch.equal(outs[0].placements[0].indices(4096, 2, 0), placement.indices(4096, 2, 0))


def test_the_context_spans_a_forward_pass_that_fails():
    events = []

    class Watching(Models):
        @contextmanager
        def forward_context(self, call):
            try:
                yield
            finally:
                events.append((call.seq_len, call.mesh.size(), call.document_start))

    register_integration(__name__, Watching)

    def run(mesh):
        with pytest.raises(AssertionError):  # the norm is not wrapped
            styled(mesh)(randn(1, 3), randn(1, 5, 4), torch.tensor([[0, 1, 2, 0, 1]]))

    on_threads(2, run)
    assert events == [(5, 2, (0, 3))] * 2


def test_an_instance_is_refused():
    with pytest.raises(TypeError, match="Expected a subclass of Integration"):
        register_integration(__name__, Models(Video()))


def test_the_style_loads_no_integration_without_its_library():
    program = """
import sys
from dtensor_cp._style import integration, style
assert not integration.loaded_integrations()
assert not [name for name in sys.modules if name.startswith("dtensor_cp._integrations")]
"""
    subprocess.run([sys.executable, "-c", program], check=True)
