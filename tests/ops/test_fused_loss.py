"""Linear layers fused with their cross-entropy, against the two steps in one process."""

import pytest
import torch
import torch.nn.functional as F

from dtensor_cp import ZigZagShard, distribute_tensor
from tests.helpers.harness import assert_matches, randint, randn, ranks

torch_has_it = pytest.mark.skipif(not hasattr(F, "linear_cross_entropy"), reason="older torch")


def check(mesh, fused, length=11, soft=False, **options):
    labels = randint(7, 2 * length)
    labels[1::3] = options.get("ignore_index", -100)
    labels = randn(2 * length, 7).softmax(-1) if soft else labels
    x, weight = randn(2, length, 8).requires_grad_(), randn(7, 8, seed=1).requires_grad_()
    sharded = distribute_tensor(x, mesh, [ZigZagShard(1)])
    loss = fused(sharded.flatten(0, 1), weight, labels, **options)
    expected = F.cross_entropy(F.linear(x, weight).flatten(0, 1), labels, **options)
    assert_matches(loss, expected)
    grads = torch.autograd.grad(loss.square().sum(), (sharded, weight))
    wanted = torch.autograd.grad(expected.square().sum(), (x, weight))
    for pair in zip(grads, wanted, strict=True):
        assert_matches(*pair)


@torch_has_it
@ranks(3)
@pytest.mark.parametrize("reduction", ["mean", "sum", "none"])
@pytest.mark.parametrize("length", [1, 11])
def test_torchs_own_runs_on_the_shards(mesh, reduction, length):
    def chunked(*args, **options):
        chunks = torch.nn.LinearCrossEntropyOptions(batch_chunk_size=3)
        return F.linear_cross_entropy(*args, **options, options=chunks)

    for options in ({}, {"weight": randn(7).exp(), "ignore_index": 2}):
        for fused in (F.linear_cross_entropy, chunked):
            check(mesh, fused, length, reduction=reduction, **options)
    check(mesh, F.linear_cross_entropy, length, reduction=reduction, label_smoothing=0.1)
    check(mesh, F.linear_cross_entropy, length, soft=True, reduction=reduction)


@torch_has_it
@ranks(2)
def test_a_mean_in_fp16_whose_sum_would_overflow(mesh):
    x, weight, labels = 30 * randn(4000, 8), randn(7, 8, seed=1), randint(7, 4000)
    sharded = distribute_tensor(x.half(), mesh, [ZigZagShard(0)])
    loss = F.linear_cross_entropy(sharded, weight.half(), labels)
    expected = F.cross_entropy(F.linear(x, weight), labels)
    assert expected * 2000 > torch.finfo(torch.float16).max
    assert_matches(loss, expected.half(), 0.125)


class Chunked(torch.autograd.Function):
    """Works out the gradients in forward, a chunk of rows at a time, in the logits' own memory."""

    @staticmethod
    def forward(ctx, x, weight, labels, kernel):
        ctx.grads = grad_x, grad_weight = torch.zeros_like(x), torch.zeros_like(weight)
        losses = torch.zeros(len(x), dtype=x.dtype)
        for start in range(0, len(x), 5):
            rows = slice(start, start + 5)
            logits = x[rows] @ weight.t()
            losses[rows] = kernel(logits, labels[rows])
            grad_x[rows] = logits @ weight
            grad_weight += logits.t() @ x[rows]
        return losses.sum()

    @staticmethod
    def backward(ctx, grad):
        return *(grad * saved for saved in ctx.grads), None, None


def torch_kernel(logits, labels):
    losses = F.cross_entropy(logits, labels, reduction="none")
    hit = labels[:, None] == torch.arange(logits.size(1))
    logits.copy_((logits.softmax(-1) - hit.double()) * (labels != -100)[:, None])
    return losses


def pointer_kernel(logits, labels):
    logits.data_ptr()  # as Triton's launcher does
    return torch_kernel(logits, labels)


@ranks(2, 3)
@pytest.mark.filterwarnings("ignore:__setitem__:dtensor_cp.GatherWarning")  # a number a token
def test_a_custom_function_of_torch_ops_is_exact(mesh):
    check(mesh, lambda *args, **_: Chunked.apply(*args, torch_kernel), reduction="sum")


@ranks(2)
def test_a_custom_function_with_its_own_kernel_is_refused_by_name(mesh):
    with pytest.raises(NotImplementedError, match=r"Chunked passes .* dtensor_cp\.token_wise"):
        check(mesh, lambda *args: Chunked.apply(*args, pointer_kernel))


def on_own_tokens(x, weight, labels, reduction):
    """A fused loss on local tokens, written with DTensor calls alone."""
    from torch.distributed.tensor import DTensor, Partial, Replicate

    mesh = x.device_mesh
    own_labels = (torch.zeros_like(x[:, 0], dtype=labels.dtype) + labels).to_local()
    shared = DTensor.from_local(weight, mesh, [Replicate()]).to_local(grad_placements=[Partial()])
    own = Chunked.apply(x.to_local(), shared, own_labels, pointer_kernel)
    return DTensor.from_local(own, mesh, [Partial()]).full_tensor()


@ranks(2)
def test_its_own_kernel_runs_on_the_local_tokens(mesh):
    check(mesh, on_own_tokens, reduction="sum")
