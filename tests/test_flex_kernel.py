"""The compiled flex kernel. Without a GPU, Dynamo and autograd run it, but Inductor does not."""

import pytest
import torch
from harness import assert_matches, randint, randn
from models import causal_mask, dense_attention
from torch._dynamo.testing import CompileCounterWithBackend
from torch.nn.attention import flex_attention as flex_module

from dtensor_cp._kernels.flex import Flex
from dtensor_cp._kernels.interface import Modifier, Scoring, Upstream
from dtensor_cp.masks._recorded import record

DEVICES = [
    "cpu",
    pytest.param(
        "cuda", marks=pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU")
    ),
]


def check_tile(kernel, device, rows, keys, kind, seed):
    """The tile is the first of the keys, so that the merged state differs from its own."""
    q, k, v = (
        randn(2, h, n, 16, seed=seed + h + n).requires_grad_()
        for h, n in [(4, rows), (2, keys + 9), (2, keys + 9)]
    )
    slopes, positions = (
        randn(4, seed=seed).float() / 64,
        (randint(999, rows), randint(999, keys + 9, seed=1)),
    )
    seen = torch.ones(2, 1, rows, keys + 9, dtype=torch.bool)
    if kind != "full":
        seen[..., :keys] = (
            causal_mask(rows) if kind == "causal" else randint(2, 2, 1, rows, keys).bool()
        )
        seen[0, :, 1, :keys] &= kind == "causal"
    distance = slopes[:, None, None] * (positions[0][:, None] - positions[1])
    out, lse = dense_attention(q, k, v, seen, 0.25, lambda s: 5 * (s / 5).tanh() + distance)
    grad_out = randn(*out.shape, seed=9)
    _, dk, dv = torch.autograd.grad(out, (q, k, v), grad_out)

    def local(tensor):
        return tensor.detach().to(device, torch.float32 if tensor.is_floating_point() else None)

    on_device = local(slopes)
    mod = record(
        lambda s, b, h, i, j: 5 * torch.tanh(s / 5) + on_device[h] * (i - j),
        torch.device(device),
        torch.detach,
        torch.float32,
    )
    indices = [
        local(t) for t in (torch.arange(2), torch.arange(4), positions[0], positions[1][:keys])
    ]
    bias = local(seen[..., :keys]) if kind == "partial" else None
    scoring = Scoring(0.25, kind == "causal", bias, modifier=Modifier(*mod, indices))
    tile = [local(t) for t in (q, k[:, :, :keys], v[:, :, :keys])]
    with torch.no_grad():
        state = kernel.forward(*tile, scoring)
        grads = kernel.backward(*tile, scoring, Upstream(*map(local, (out, lse, grad_out))), None)
    own = dense_attention(
        q,
        k[:, :, :keys],
        v[:, :, :keys],
        seen[..., :keys],
        0.25,
        lambda s: 5 * (s / 5).tanh() + distance[..., :keys],
    )
    expected = [*own, dk[:, :, :keys], dv[:, :, :keys]]
    for actual, wanted in zip([state.out, state.lse, grads.k, grads.v], expected, strict=True):
        assert_matches(actual.cpu(), wanted.float())


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize("kind", ["full", "causal", "partial"])
def test_a_new_tile_and_new_captured_values_compile_nothing(monkeypatch, device, kind):
    # torch refuses gradients on a CPU for want of a fused kernel; its plain one has them.
    monkeypatch.setattr(flex_module, "_validate_device", lambda *tensors: None)
    torch.compiler.reset()
    counter = CompileCounterWithBackend("aot_eager" if device == "cpu" else "inductor")
    kernel = Flex(counter)
    for seed, (rows, keys) in enumerate([(270, 150), (300, 170), (400, 333)]):
        check_tile(kernel, device, rows, rows if kind == "causal" else keys, kind, seed)
        assert counter.frame_count == 2  # forward, and forward with backward
