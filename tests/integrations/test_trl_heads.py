"""TRL's heads on sharded rows, with the Triton kernels that they use on a GPU."""

import importlib.util
from unittest import mock

import pytest
import torch
from torch import nn
from torch.distributed.tensor.parallel import parallelize_module

from dtensor_cp import ContextParallel
from dtensor_cp._core.layout import Layout
from dtensor_cp._integrations.trl.heads import evened
from tests.helpers.harness import assert_matches, on_threads, randint, randn, shuffled
from tests.helpers.interpreter import interpreted
from tests.helpers.small_heads import small_heads
from tests.helpers.stand_ins import DEVICE, run_in_the_interpreter, runs_kernels

if not importlib.util.find_spec("trl"):
    pytest.skip("needs TRL", allow_module_level=True)


def test_only_the_surplus_moves_to_even_the_shares():
    layout = evened(Layout([[(0, 3), (6, 10)], [], [(3, 6)]]))
    assert layout == Layout([[(0, 3), (6, 7)], [(7, 10)], [(3, 6)]])
    nearly_even = Layout([[(0, 102)], [(102, 200)]])
    assert evened(nearly_even) is nearly_even


@pytest.mark.slow
def test_in_the_interpreter():
    run_in_the_interpreter(__file__, "-m", "slow")


def check(head, definition, length):
    """Both take hidden states and a weight. Sharded ``head`` must equal ``definition`` in fp64."""

    def run(function, dtype, place=lambda x: x):
        shapes = (length, 8), (11, 8)
        leaves = [randn(*shape, seed=len(shape) + shape[0], dtype=dtype) for shape in shapes]
        x, weight = (leaf.to(DEVICE).requires_grad_() for leaf in leaves)
        results = function(place(x), weight)
        (results[0] * torch.arange(1, length + 1, device=DEVICE)).sum().backward()
        return *results, x.grad, weight.grad

    expected = run(definition, torch.float64)

    def on_rank(mesh):
        style = ContextParallel(placement=shuffled(0, length, 3), seq_dim=0, strict=True)
        actual = run(head, torch.float32, parallelize_module(nn.Identity(), mesh, style))
        for found, wanted in zip(actual, expected, strict=True):
            assert_matches(found, wanted.float())

    with (
        mock.patch("trl.kernels.chunked_logprob._use_triton", lambda device: True),
        mock.patch("trl.kernels.chunked_divergence._use_triton", lambda device: True),
        interpreted("trl.kernels"),
        small_heads(),  # so that a kernel is handed logits that have yet to be computed
    ):
        on_threads(3, on_rank, DEVICE)


def entropy(logits):
    return -(logits.softmax(-1) * logits.log_softmax(-1)).sum(-1)


@pytest.mark.slow
@runs_kernels
@pytest.mark.parametrize("length", [1, 2, 9])
def test_the_kernels(length):
    from trl.kernels import ChunkedLogProbFunction, selective_log_softmax_and_entropy
    from trl.kernels.chunked_divergence import ChunkedDivergenceFunction

    labels = randint(11, length).to(DEVICE)
    teacher = [randn(rows, 4, seed=rows).to(DEVICE) for rows in (length, 11)]

    def log_probs(x, weight):
        logits = x @ weight.T / 2
        return logits.log_softmax(-1).gather(1, labels[:, None])[:, 0], entropy(logits)

    def fused(x, weight):
        return ChunkedLogProbFunction.apply(x, weight, None, labels, 2.0, 8)[:2]

    def from_logits(x, weight):
        return selective_log_softmax_and_entropy(nn.functional.linear(x, weight), labels, 2.0)

    def divergence(x, weight):
        logits, wanted = x @ weight.T, (teacher[0] @ teacher[1].T).log_softmax(-1)
        return (wanted.exp() * (wanted - logits.log_softmax(-1))).sum(-1), entropy(logits)

    def fused_divergence(x, weight):
        others = (tensor.float() for tensor in teacher)
        return ChunkedDivergenceFunction.apply(x, weight, None, *others, None, 0.0)

    check(fused, log_probs, length)
    check(from_logits, log_probs, length)
    check(fused_divergence, divergence, length)
