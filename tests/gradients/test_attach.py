"""The compiled twins act as their Python functions do, and are built only when they will pay."""

import copy
import gc
import itertools
import sys
import threading
import weakref
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
from torch.autograd import forward_ad
from torch.distributed.tensor.parallel import parallelize_module

from dtensor_cp import ContextParallel, ZigZagShard, distribute_tensor
from dtensor_cp._compat import extension
from dtensor_cp._gradients.attach import ATTACH
from dtensor_cp._kernels.native import compiling
from dtensor_cp._tensor import op_cache, twins
from tests.helpers.harness import (
    assert_matches,
    assert_same_gradients,
    on_threads,
    randint,
    randn,
    ranks,
)
from tests.helpers.models import LanguageModel, initialized
from tests.tensor.test_op_cache import STEPS


@pytest.fixture
def library():
    if (found := twins.built()) is None:
        pytest.skip("needs a compiler, and the headers of Python")
    yield found
    twins.use(found)


def relayed(source, backward, state=None, wants_zeros=False):
    result = source.detach()
    assert ATTACH.call(result, source, backward, state, wants_zeros) is result.grad_fn
    assert isinstance(result.grad_fn, torch.autograd.graph.Node)
    return result


class Forgets(torch.autograd.Function):
    forward = staticmethod(lambda ctx, x: x.clone())
    backward = staticmethod(lambda ctx, grad: None)


@pytest.mark.usefixtures("either_twin")
class TestRelay:
    def test_it_passes_on_what_its_function_gives_and_is_differentiable(self):
        x = randn(3).requires_grad_()
        y = relayed(x, torch.mul, 5.0).pow(3).sum()
        (first,) = torch.autograd.grad(y, x, create_graph=True)
        assert_matches(first, 15 * x**2)
        assert_matches(torch.autograd.grad(first.sum(), x)[0], 150 * x)

    @pytest.mark.parametrize("wants_zeros", [False, True])
    def test_a_missing_gradient(self, wants_zeros):
        x, seen = randn(3).requires_grad_(), []
        Forgets.apply(relayed(x, list.append, seen, wants_zeros)).sum().backward()
        assert x.grad is None and len(seen) == 1
        assert torch.equal(seen[0], torch.zeros_like(x)) if wants_zeros else seen[0] is None

    def test_an_exception_keeps_its_class(self):
        with pytest.raises(KeyError, match="absent"):
            relayed(randn(1).requires_grad_(), lambda key, _: {}[key], "absent").backward()

    def test_its_state_lives_as_long_as_the_graph(self):
        state = torch.ones(())
        y, alive = relayed(randn(3).requires_grad_(), torch.mul, state).sum(), weakref.ref(state)
        del state
        assert alive() is not None
        del y
        assert alive() is None

    def test_a_frozen_source_gets_no_node(self):
        source, result = randn(3), randn(3)
        ATTACH.call(result, source, torch.mul, 1.0, False)
        assert not result.requires_grad

    def test_other_kinds_of_differentiation_are_refused(self):
        x = randn(3).requires_grad_()
        with forward_ad.dual_level(), pytest.raises(NotImplementedError, match="jvp"):
            relayed(forward_ad.make_dual(x, torch.ones_like(x)), torch.mul, 1.0)
        with pytest.raises(RuntimeError, match="setup_context"):
            torch.func.grad(lambda x: relayed(x, torch.mul, 1.0).sum())(x)

    def test_compiled_autograd_is_refused(self):
        y = relayed(randn(3).requires_grad_(), torch.mul, 2.0).sum()
        tracing = torch._dynamo.compiled_autograd._enable(torch.compile(backend="eager"))
        with tracing, pytest.raises(NotImplementedError, match="Compiled autograd cannot"):
            y.backward()
        torch._dynamo.reset()

    def test_a_list_that_holds_itself_is_no_crash(self):
        endless = []
        endless.append(endless)
        with pytest.raises(RecursionError):
            op_cache.TAKE.call(torch.add, (endless,), None)


def described(x):
    return type(x), x.shape, x.stride(), x.dtype, x.placements, x.requires_grad, x._viewed is None


@pytest.mark.parametrize("mode", [torch.enable_grad, torch.no_grad, torch.inference_mode])
def test_the_twin_finds_each_shortcut_by_itself(library, monkeypatch, mode):
    calls, missed = [], []
    monkeypatch.setitem(op_cache.TAKE.given, "original", lambda *call: missed.append(call))
    twins.use(library)
    twin = op_cache.TAKE.call

    def run(mesh):
        x = distribute_tensor(randn(2, 7, 6).requires_grad_(), mesh, [ZigZagShard(1)]).sin()
        op_cache.TAKE.call = lambda *call: calls.append(call)
        with mode():
            for step in STEPS:
                step(x)
            op_cache.TAKE.call = op_cache.take
            known = [call for call in calls if op_cache.take(*call) is not None]
            assert len(known) > len(STEPS)
            for call in known:
                actual, expected = twin(*call), op_cache.take(*call)
                assert described(actual) == described(expected)
                assert torch.equal(actual.to_local(), expected.to_local())

    on_threads(1, run)
    monkeypatch.undo()
    assert not missed


@pytest.mark.usefixtures("library")
@ranks(1)
def test_the_twin_keeps_no_reference(mesh):
    x = distribute_tensor(randn(2, 7, 6).requires_grad_(), mesh, [ZigZagShard(1)]).sin()

    def counts():
        for step in STEPS:
            step(x)
        gc.collect()
        held = x, x._shard, x._meta, x._meta.split, x._context, x._node
        return [sys.getrefcount(one) for one in (*held, *x._context.cache.shortcuts.values())]

    counts()
    assert counts() == counts()


def test_the_twins_may_change_at_any_moment(library):
    turns = itertools.cycle([library, None, library])

    def run(mesh):
        reference, ids = initialized(LanguageModel()), randint(23, 2, 13)
        model = parallelize_module(copy.deepcopy(reference), mesh, ContextParallel())
        for part in model.modules():
            part.register_forward_hook(lambda *_: twins.use(next(turns)))
        for one in (model, reference) * 2:
            one(ids, ids)[0].backward()
        assert_same_gradients(model, reference)

    on_threads(3, run)


@pytest.fixture
def compiler(library, tmp_path, monkeypatch):
    """In a new process with an empty cache. It takes a moment, and adds a line to its `.log`."""
    path = tmp_path / "copy"
    steps = f'echo >> "{path}.log"; sleep 0.2; for last; do :; done; cp "{library._name}" "$last"'
    path.write_text(f"#!/bin/sh\n{steps}\n")
    path.chmod(0o700)
    monkeypatch.setenv("CXX", str(path))
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path))
    monkeypatch.setattr(twins, "_WORTH_BUILDING", 5)
    start_afresh(monkeypatch)
    return path.with_suffix(".log")


def start_afresh(monkeypatch):
    monkeypatch.setattr(twins, "_calls", itertools.count())
    for pair in twins._ALL:
        pair.call = pair._counting


def is_compiled_after(calls):
    for _ in range(calls):
        relayed(randn(1).requires_grad_(), torch.mul, 1.0)
    for thread in threading.enumerate():
        if thread.name == "dtensor_cp build":
            thread.join()
    return all(type(pair.call) is type(len) for pair in twins._ALL)


def test_a_short_program_builds_nothing_and_a_long_one_serves_the_next(compiler, monkeypatch):
    assert not is_compiled_after(5) and not compiler.exists()
    assert is_compiled_after(1)
    start_afresh(monkeypatch)
    assert is_compiled_after(1) and compiler.read_text() == "\n"


def test_ranks_that_share_a_cache_compile_once(compiler):
    with ThreadPoolExecutor(4) as pool:
        assert all(pool.map(lambda _: twins.built(), range(4)))
    assert compiler.read_text() == "\n"
    assert [path.suffix for path in (compiler.parent / "dtensor_cp").iterdir()] == [".so"]


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize("lacking", [(_building, "compiler"), (extension, "flags")])
def test_no_compiler_or_no_headers_is_no_fault(compiler, monkeypatch, lacking):
    monkeypatch.setattr(*lacking, lambda: None)
    assert not is_compiled_after(7) and ATTACH.call is ATTACH.original


def test_a_failed_build_warns_and_python_goes_on(compiler, monkeypatch):
    monkeypatch.setenv("CXX", "false")
    with pytest.warns(UserWarning, match="could not build its op dispatch.*Set CXX"):
        assert not is_compiled_after(7)


def test_another_torch_gets_another_library(compiler, monkeypatch):
    first = twins.built()
    monkeypatch.setattr(extension, "BASIS", "a later release")
    assert twins.built()._name != first._name
