"""Each kernel on one tile. Without a GPU, the CUDA ones are checked on meta tensors."""

import math

import pytest
import torch

from dtensor_cp import _compat, attention, masks
from dtensor_cp._attention import work
from dtensor_cp._kernels import registry
from dtensor_cp._kernels.interface import Backend, Upstream
from dtensor_cp._kernels.tiled import backend as tiles
from dtensor_cp._kernels.tiled import chunked, efficient
from dtensor_cp._kernels.tiled.backend import choose_kernel
from dtensor_cp._kernels.tiled.chunked import CHUNKED
from dtensor_cp._kernels.tiled.cpu import CPU_FLASH
from dtensor_cp._kernels.tiled.efficient import EFFICIENT
from dtensor_cp._kernels.tiled.kernel import Scoring
from tests.helpers.harness import assert_matches, randint, randn
from tests.helpers.models import causal_mask, dense_attention

needs_gpu = pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU")
CUDA_KERNELS = {"efficient": EFFICIENT, "chunked": CHUNKED}
# rows, keys, kv heads, head size, value size, mask
CASES = {
    "full": (70, 45, 4, 16, 16, None),
    "causal": (70, 70, 4, 16, 16, "causal"),
    "large causal": (530, 530, 2, 64, 64, "causal"),
    "grouped": (33, 70, 2, 16, 16, None),
    "one row": (1, 9, 1, 16, 16, None),
    "odd sizes": (20, 20, 2, 6, 13, "causal"),
    "bool bias": (70, 45, 2, 16, 16, "bool"),
    "additive bias": (70, 45, 4, 16, 8, "additive"),
}


def tile(case, dtype, device):
    """q, k and v as strided views, as the executor has them; the scoring; the dense mask."""
    rows, keys, kv_heads, head_size, value_size, kind = CASES[case]
    q = randn(2, rows + 1, 4, head_size, dtype=dtype).to(device)[:, 1:].transpose(1, 2)
    message = randn(keys, 2, kv_heads, head_size + value_size, seed=1, dtype=dtype).to(device)
    k, v = message.permute(1, 2, 0, 3).split([head_size, value_size], -1)
    mask = causal_mask(rows) if kind == "causal" else None
    if kind in ("bool", "additive"):
        mask = randint(2, 2, 1, rows, keys).bool()
        mask[:, :, 3] = False
    if kind == "additive":
        mask = randn(*mask.shape, dtype=dtype).masked_fill(~mask, -math.inf)
    bias = None if kind in (None, "causal") else mask.to(device)
    return q, k, v, Scoring(0.25, kind == "causal", bias), mask


def run(kernel, q, k, v, scoring):
    out, lse, saved = kernel.forward(q, k, v, scoring)
    grad_out = randn(*out.shape, seed=2, dtype=q.dtype).to(q.device)
    upstream = Upstream(out.to(q.dtype), lse.nan_to_num(neginf=0), grad_out)
    return [out, lse, *kernel.backward(q, k, v, scoring, upstream, saved)[:3]]


def reference(q, k, v, mask, dtype=torch.float64):
    inputs = [t.cpu().to(dtype).requires_grad_() for t in (q, k, v)]
    out, lse = dense_attention(*inputs, mask, 0.25)
    grad_out = randn(*out.shape, seed=2, dtype=q.dtype).to(dtype)
    return [out, lse, *torch.autograd.grad(out, inputs, grad_out)]


@pytest.mark.parametrize("case", CASES)
@pytest.mark.parametrize("kernel", [CPU_FLASH, CHUNKED], ids=["flash", "chunked"])
def test_cpu_kernels(monkeypatch, kernel, case):
    monkeypatch.setattr(chunked, "_CPU_SCORES", 1)  # several chunks in each direction
    q, k, v, scoring, mask = tile(case, torch.float64, "cpu")
    assert choose_kernel(q, k, v, scoring) is CPU_FLASH
    for actual, expected in zip(
        run(kernel, q, k, v, scoring), reference(q, k, v, mask), strict=True
    ):
        assert_matches(actual, expected)


@pytest.mark.parametrize("batch", [1, 3, 5])
@pytest.mark.parametrize("side", [193, 256, 257, 384, 641, 1100])
def test_a_causal_tile_in_batches_of_blocks(batch, side):
    sizes = (2, 8), (1, 8), (1, 5)
    inputs = [randn(batch, side, *size, seed=i).transpose(1, 2) for i, size in enumerate(sizes)]
    expected = reference(*inputs, causal_mask(side))
    inputs = [t.requires_grad_() for t in inputs]
    out, lse = attention(*inputs, masks.causal(), scale=0.25, return_lse=True)
    actual = [out, lse, *torch.autograd.grad(out, inputs, randn(*out.shape, seed=2))]
    for got, wanted in zip(actual, expected, strict=True):
        assert_matches(got, wanted)


@pytest.mark.parametrize("causal", [True, False])
def test_short_documents_share_a_call(monkeypatch, causal):
    lengths, calls = [1, 1, 30, 1, 60, 7, 300, 150, 42, 9], []
    spy = lambda *inputs: calls.append(inputs[0].size(2)) or choose_kernel(*inputs)  # noqa: E731
    monkeypatch.setattr(tiles, "choose_kernel", spy)
    inputs = [randn(2, heads, sum(lengths), 8, seed=i) for i, heads in enumerate((4, 2, 2))]
    out, _, *grads = reference(*inputs, by_document(lengths, causal))
    inputs = [t.requires_grad_() for t in inputs]
    actual = attention(*inputs, masks.documents(lengths, causal), scale=0.25)
    assert calls == [1 + 1 + 30 + 1 + 60 + 7, 300, 150 + 42, 9]
    actual = actual, *torch.autograd.grad(actual, inputs, randn(*out.shape, seed=2))
    for got, wanted in zip(actual, (out, *grads), strict=True):
        assert_matches(got, wanted)


def by_document(lengths, causal):
    visible = torch.block_diag(*(torch.ones(n, n) for n in lengths)).bool()
    return visible.tril() if causal else visible


def test_the_chunked_kernel_bounds_its_scores():
    q, k = torch.empty(2, 8, 5000, 16), torch.empty(2, 8, 70000, 16)
    areas = [(r.stop - r.start) * (c.stop - c.start) for r, c in chunked._chunks(q, k, False)]
    assert sum(areas) == 5000 * 70000 and 16 * max(areas) <= chunked._CPU_SCORES


@pytest.mark.parametrize("case", CASES)
def test_the_efficient_kernel_calls_torch_as_its_schemas_ask(case):
    q, k, v, scoring, _ = tile(case, torch.bfloat16, "meta")
    results = run(EFFICIENT, q, k, v, scoring)
    rows = q.shape[:-1]
    assert [t.shape for t in results] == [(*rows, v.size(-1)), rows, q.shape, k.shape, v.shape]
    assert results[1].dtype == torch.float32


def test_the_efficient_kernel_gets_aligned_inputs_and_a_padded_lse(monkeypatch):
    calls, backward = [], _compat.efficient_attention_backward
    monkeypatch.setattr(
        _compat,
        "efficient_attention_backward",
        lambda *a, **k: calls.append(a) or backward(*a, **k),
    )
    run(EFFICIENT, *tile("bool bias", torch.float16, "meta")[:4])
    _, q, k, v, bias, out, lse, *_ = calls[0]
    assert all(step % 8 == 0 for t in (q, k, v, bias) for step in t.stride()[:-1])
    assert (k.size(1), bias.shape, bias.dtype) == (4, (2, 4, 70, 45), torch.float16)
    assert lse.shape == (2, 4, 96) and out.transpose(1, 2).is_contiguous()


@pytest.mark.parametrize(("allowed", "expected"), [(True, EFFICIENT), (False, CHUNKED)])
def test_choice_among_cuda_kernels(monkeypatch, allowed, expected):
    monkeypatch.setattr(torch.backends.cuda, "can_use_efficient_attention", lambda _: allowed)
    q, k, v, scoring, _ = tile("bool bias", torch.bfloat16, "meta")
    with _compat.fake_mode():
        fakes = [torch.empty(t.shape, dtype=t.dtype, device="cuda") for t in (q, k, v)]
    monkeypatch.setattr(efficient, "_probe", lambda _, shape: torch.empty(shape, device="meta"))
    assert choose_kernel(*fakes, scoring) is expected


@needs_gpu
@pytest.mark.parametrize("case", CASES)
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16, torch.float32])
@pytest.mark.parametrize("name", CUDA_KERNELS)
def test_cuda_kernels(name, dtype, case):
    kernel, (q, k, v, scoring, mask) = CUDA_KERNELS[name], tile(case, dtype, "cuda")
    if not kernel.accepts(q, k, v, scoring):
        pytest.skip("this kernel does not take these inputs")
    exact, rounded = reference(q, k, v, mask), reference(q, k, v, mask, dtype)
    for actual, truth, plain in zip(run(kernel, q, k, v, scoring), exact, rounded, strict=True):
        # No worse than twice the error of plain torch ops in the same precision.
        allowed = 2 * float((plain - truth).nan_to_num().abs().max()) + 1e-5
        assert_matches(actual.cpu().double(), truth, allowed)


@needs_gpu
@pytest.mark.parametrize("name", CUDA_KERNELS)
def test_cuda_dropout_follows_the_seed_and_is_the_same_in_backward(name):
    kernel = CUDA_KERNELS[name]
    q, k, v, _, _ = tile("large causal", torch.float16, "cuda")
    scorings = [Scoring(0.25, dropout_p=0.5, seed=seed) for seed in (1, 1, 2)]
    if not kernel.accepts(q, k, v, scorings[0]):
        pytest.skip("this kernel does not take these inputs")
    state = torch.cuda.get_rng_state()
    first, again, other = (run(kernel, q, k, v, scoring) for scoring in scorings)
    assert torch.equal(first[0], again[0]) and not torch.equal(first[0], other[0])
    assert torch.equal(state, torch.cuda.get_rng_state())
    # The output is linear in v, so with one mask in both passes <out, grad_out> = <v, dv>.
    grad_out = randn(*first[0].shape, seed=2, dtype=torch.float16).cuda()
    terms = first[0].double() * grad_out
    assert abs(terms.sum() - (v.double() * first[4]).sum()) < 1e-2 * terms.norm()


class Halving(Backend):
    """A backend from outside: it takes only heads of size 6, and halves what the last one gives."""

    name = "halving"

    def declines(self, request, pairs):
        return None if request.head_dim == 6 else "it takes only heads of 6"

    def prepare(self, request, pairs, upload):
        return [HalvingLaunch(request, pairs, own) for own in pairs.groups]


class HalvingLaunch(tiles.TileLoop):
    def forward(self, given, state):
        super().forward(given, state)
        state.out.value.div_(2)


@pytest.mark.parametrize(("head_dim", "factor"), [(6, 0.5), (8, 1)])
def test_a_new_backend_runs_what_it_does_not_decline(monkeypatch, request, head_dim, factor):
    monkeypatch.setattr(registry, "BACKENDS", (Halving(), *registry.BACKENDS))
    request.addfinalizer(work._work.cache_clear)
    work._work.cache_clear()
    q = randn(1, 2, 9, head_dim)
    assert_matches(attention(q, q, q), factor * dense_attention(q, q, q, None)[0])
