"""Interrupts, unfinished DDP steps, arguments that differ unnoticed, and debugging modes."""

import copy
import gc
import weakref

import numpy
import pytest
import torch
from torch import nn
from torch._subclasses.fake_tensor import FakeTensorMode
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.tensor.parallel import ColwiseParallel, parallelize_module
from torch.nn.parallel import DistributedDataParallel

from dtensor_cp import ContextParallel, attention, masks, tree_decode
from dtensor_cp._checks import checksums
from dtensor_cp._style.boundary import Boundary
from tests.helpers.harness import ProcessTest, assert_matches, assert_same_gradients, randn
from tests.helpers.models import Block, initialized

X = randn(2, 12, 16)


class Interruptible(nn.Linear):
    interrupts = False

    def forward(self, x):
        if self.interrupts:
            self.interrupts = False
            raise KeyboardInterrupt
        return super().forward(x)


def interrupt(model, layer):
    layer.interrupts = True
    with pytest.raises(KeyboardInterrupt):
        model(X)


class Packed(nn.Module):
    def forward(self, x, lengths=(12,), mask_mod=None, step=0):
        heads = x.unflatten(-1, (2, -1)).transpose(1, 2)
        return attention(heads, heads, heads, mask_mod or masks.documents(lengths)).sum()


class TwoHeads(nn.Module):
    def __init__(self):
        super().__init__()
        self.body, self.heads = Block(), nn.ModuleList(nn.Linear(16, 2) for _ in range(2))

    def forward(self, x, *heads):
        x = self.body(x)
        return sum(self.heads[head](x).square().sum() for head in heads)


class TestOnProcesses(ProcessTest):
    world_size = 2

    def test_an_interrupted_call_never_resets_the_generator_later(self):
        def refuse(*_):
            raise ValueError

        def fails_in_an_earlier_hook(model):
            with model.register_forward_pre_hook(refuse, prepend=True), pytest.raises(ValueError):
                model(X)

        for sequel in (lambda model: model(X), fails_in_an_earlier_hook, copy.deepcopy, id):
            model = initialized(Interruptible(16, 16))
            parallelize_module(model, self.mesh, ContextParallel())
            torch.manual_seed(self.rank)
            interrupt(model, model)
            assert Boundary.within(model)[0].is_idle
            state = torch.manual_seed(10 + self.rank).get_state()
            sequel(model)
            del model
            gc.collect()
            assert torch.equal(torch.get_rng_state(), state)

    def test_a_finished_call_holds_nothing(self):
        model = parallelize_module(nn.Linear(16, 3).double(), self.mesh, ContextParallel())
        model(X)
        gc.disable()
        try:
            assert weakref.ref(model(X))() is None
        finally:
            gc.enable()

    def test_an_interrupted_tensor_parallel_layer_gets_its_parameters_back(self):
        mesh = init_device_mesh("cpu", (2, 1), mesh_dim_names=("cp", "tp"))
        reference, model = (initialized(nn.Sequential(Interruptible(16, 16))) for _ in range(2))
        parallelize_module(model, mesh["tp"], {"0": ColwiseParallel()})
        parallelize_module(model, mesh["cp"], ContextParallel())
        before = list(map(id, model.parameters()))
        interrupt(model, model[0])
        sum(one(X).square().sum() for one in (model, reference)).backward()
        assert list(map(id, model.parameters())) == before
        assert_same_gradients(model, reference)

    def test_masks_that_come_as_python_values_are_compared(self):
        model, rank = parallelize_module(Packed(), self.mesh, ContextParallel()), self.rank
        with pytest.raises(ValueError, match="rank in mask_mod differs"):
            model(X, mask_mod=lambda b, h, q, k: k <= q + rank)
        with pytest.raises(ValueError, match=r"lengths differs .*\[5, 7\] against \[6, 6\]"):
            model(X, [5 + rank, 7 - rank])
        assert_matches(model(X, [5, 7], step=rank), Packed()(X, [5, 7]))

    def test_a_backward_that_ddp_does_not_reduce_gives_true_gradients(self):
        def unused_head(model):
            model(X, 0).backward()

        def some_inputs(model):
            model(X, 0, 1).backward(inputs=list(model.parameters())[:3])

        def two_forwards(model):
            first, second = model(X, 0), model(X, 1)
            second.backward()
            first.backward()

        for step in (unused_head, some_inputs, two_forwards):
            reference, model = initialized(TwoHeads()), initialized(TwoHeads())
            parallelize_module(model, self.mesh, ContextParallel())
            step(DistributedDataParallel(model, find_unused_parameters=step is two_forwards))
            step(reference)
            assert_same_gradients(model, reference)

    def test_the_check_takes_fake_tensors_and_any_bit_generator_of_numpy(self):
        model = parallelize_module(nn.Linear(16, 3), self.mesh, ContextParallel())
        before = numpy.random.get_bit_generator()
        numpy.random.set_bit_generator(numpy.random.PCG64(self.rank))
        torch.manual_seed(self.rank)
        try:
            with FakeTensorMode(allow_non_fake_inputs=True):
                assert model(torch.ones(2, 9, 16)).shape == (2, 9, 3)
            assert numpy.random.random() == numpy.random.default_rng(self.rank).random()
        finally:
            numpy.random.set_bit_generator(before)

    def test_anomaly_detection_finds_no_nan_of_ours(self):
        reference, model = initialized(Block()), initialized(Block())
        parallelize_module(model, self.mesh, ContextParallel())
        torch.use_deterministic_algorithms(True)  # it fills new memory with NaN
        try:
            with torch.autograd.set_detect_anomaly(True):
                sum(one(X).square().sum() for one in (model, reference)).backward()
        finally:
            torch.use_deterministic_algorithms(False)
        assert_same_gradients(model, reference)


def test_an_expanded_mask_is_checked_without_building_it(monkeypatch):
    monkeypatch.setattr(checksums, "_PIECE", 256)
    mask = randn(1, 1, 24, 24) > 0
    expanded, changed = mask.expand(3, 5, -1, -1), mask.repeat(3, 5, 1, 1)
    assert checksums.checksum(expanded) == checksums.checksum(changed)
    changed[2, 3, -1, -1] ^= True
    assert checksums.checksum(expanded) != checksums.checksum(changed)
    monkeypatch.undo()
    terabyte = torch.ones(8, 8, dtype=torch.bool).expand(2**14, 2**20, 8, 8)
    assert checksums.checksum(terabyte)


@pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU")
def test_decoding_with_lengths_from_the_host_never_waits_for_the_device():
    q, k = randn(2, 4, 2, 16).float(), randn(2, 2, 40, 16, seed=1).float()
    options = {"lengths": [40, 30], "query_start": 28}
    on_device = q.cuda(), k.cuda(), k.cuda()
    tree_decode(*on_device, **options)
    torch.cuda.set_sync_debug_mode("error")
    try:
        out = tree_decode(*on_device, **options)
    finally:
        torch.cuda.set_sync_debug_mode("default")
    assert_matches(out.cpu(), tree_decode(q, k, k, **options))
