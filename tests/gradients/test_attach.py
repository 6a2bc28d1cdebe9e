"""`attach`: an autograd node whose backward is a Python function."""

import weakref

import pytest
import torch
from torch.autograd import forward_ad

from dtensor_cp._gradients.attach import attach
from dtensor_cp._tensor import op_cache
from tests.helpers.harness import (
    assert_matches,
    randn,
)


def attached(source, backward, state=None, wants_zeros=False):
    result = source.detach()
    assert attach(result, source, backward, state, wants_zeros) is result.grad_fn
    assert isinstance(result.grad_fn, torch.autograd.graph.Node)
    return result


class Forgets(torch.autograd.Function):
    forward = staticmethod(lambda ctx, x: x.clone())
    backward = staticmethod(lambda ctx, grad: None)


class TestAttach:
    def test_it_passes_on_what_its_function_gives_and_is_differentiable(self):
        x = randn(3).requires_grad_()
        y = attached(x, torch.mul, 5.0).pow(3).sum()
        (first,) = torch.autograd.grad(y, x, create_graph=True)
        assert_matches(first, 15 * x**2)
        assert_matches(torch.autograd.grad(first.sum(), x)[0], 150 * x)

    @pytest.mark.parametrize("wants_zeros", [False, True])
    def test_a_missing_gradient(self, wants_zeros):
        x, seen = randn(3).requires_grad_(), []
        Forgets.apply(attached(x, list.append, seen, wants_zeros)).sum().backward()
        assert x.grad is None and len(seen) == 1
        assert torch.equal(seen[0], torch.zeros_like(x)) if wants_zeros else seen[0] is None

    def test_an_exception_keeps_its_class(self):
        with pytest.raises(KeyError, match="absent"):
            attached(randn(1).requires_grad_(), lambda key, _: {}[key], "absent").backward()

    def test_its_state_lives_as_long_as_the_graph(self):
        state = torch.ones(())
        y, alive = attached(randn(3).requires_grad_(), torch.mul, state).sum(), weakref.ref(state)
        del state
        assert alive() is not None
        del y
        assert alive() is None

    def test_a_frozen_source_gets_no_node(self):
        source, result = randn(3), randn(3)
        attach(result, source, torch.mul, 1.0, False)
        assert not result.requires_grad

    def test_other_kinds_of_differentiation_are_refused(self):
        x = randn(3).requires_grad_()
        with forward_ad.dual_level(), pytest.raises(NotImplementedError, match="jvp"):
            attached(forward_ad.make_dual(x, torch.ones_like(x)), torch.mul, 1.0)
        with pytest.raises(RuntimeError, match="setup_context"):
            torch.func.grad(lambda x: attached(x, torch.mul, 1.0).sum())(x)

    def test_compiled_autograd_is_refused(self):
        y = attached(randn(3).requires_grad_(), torch.mul, 2.0).sum()
        tracing = torch._dynamo.compiled_autograd._enable(torch.compile(backend="eager"))
        with tracing, pytest.raises(NotImplementedError, match="Compiled autograd cannot"):
            y.backward()
        torch._dynamo.reset()

    def test_a_list_that_holds_itself_is_no_crash(self):
        endless = []
        endless.append(endless)
        with pytest.raises(RecursionError):
            op_cache.run_cached(torch.add, (endless,), None)
