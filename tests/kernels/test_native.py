"""The compiled CPU kernels, against the definition in fp64. They do not take fp64 themselves."""

import ctypes
import math
import os
import shutil
import zlib
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from functools import cache
from pathlib import Path
from unittest import mock

import pytest
import torch
from torch.utils._python_dispatch import TorchDispatchMode

from dtensor_cp import attention, distribute_tensor, masks
from dtensor_cp._kernels.interface import Scores
from dtensor_cp._kernels.native import build, operators
from dtensor_cp._kernels.registry import decoded_state
from tests.helpers import decode_cases
from tests.helpers import mask_cases as cases
from tests.helpers.harness import on_threads, randn, shuffled, whole
from tests.helpers.models import dense_attention

COMPILER = shutil.which(os.environ.get("CXX", "g++"))
HAS_TARGET = torch.backends.cpu.get_cpu_capability() in build._TARGETS
pytestmark = pytest.mark.skipif(not (COMPILER and HAS_TARGET), reason="needs g++ and AVX2")
find_kernels = build.kernels.__wrapped__

N = 600  # more than a block of rows, and no multiple of a panel
MASKS = {
    "causal": lambda: cases.causal(N),
    "window": lambda: cases.window(N, 150),
    "two-sided": lambda: cases.two_sided(N, 5, 140),
    "window and sinks": lambda: cases.window(N, 40) | (cases.prefix(N, 3) & cases.causal(N)),
    "documents": lambda: cases.documents([[1, 7, 0, 300, 17, 275], [530, 70]], True),
    "holes": lambda: cases.padding(cases.holes(N, 0.5, 0)) & cases.causal(N),
}


@cache
def wide_kernels():
    """For any machine: AVX-512's vectors, split in two by the compiler, and AMX in software."""
    amx = Path(__file__).parent / "emulated_amx.h"
    flags = "-mavx2", "-DLANES=16", "-I", str(build._SOURCE.parent), "-include", str(amx)
    # The macro only makes the library's name change with the emulation.
    return build.load(COMPILER, *flags, f"-DEMULATION={zlib.crc32(amx.read_bytes())}")


@pytest.fixture(params=["native", "16 lanes", "torch's"])
def kernels(request, monkeypatch):
    if request.param != "native":
        found = wide_kernels() if request.param == "16 lanes" else None
        monkeypatch.setattr(build, "kernels", lambda: found)
    return request.param


class Operators(TorchDispatchMode):
    def __init__(self):
        super().__init__()
        self.names = []

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        self.names.append(func.name())
        return func(*args, **(kwargs or {}))

    def count(self, part):
        return sum(part in name for name in self.names)


@contextmanager
def threads(count):
    torch.set_num_threads(count)
    try:
        yield
    finally:
        torch.set_num_threads(1)


def inputs(length=N, size=24, value_size=40, dtype=torch.float32):
    shapes = (4, size), (2, size), (2, value_size)
    made = (randn(2, length, *shape, seed=i, dtype=dtype) for i, shape in enumerate(shapes))
    return [tensor.transpose(1, 2) for tensor in made]


def results(attend, tensors):
    """``out``, ``lse``, and gradients that come through both."""
    leaves = [tensor.detach().requires_grad_() for tensor in tensors]
    state = attend(*leaves)
    weights = (randn(*part.shape, seed=9).bfloat16() for part in state)
    loss = sum((p.where(p.isfinite(), 0) * w).sum() for p, w in zip(state, weights, strict=True))
    return [whole(tensor).detach() for tensor in (*state, *torch.autograd.grad(loss, leaves))]


def ours(tensors, mask, **options):
    return results(lambda *t: attention(*t, mask, return_lse=True, **options), tensors)


def reference(tensors, dense):
    return results(lambda *t: dense_attention(*t, dense), [t.double() for t in tensors])


def assert_near(actual, expected, share=1e-5):
    for got, wanted in zip(actual, expected, strict=True):
        largest = float(wanted.nan_to_num(0, 0, 0).abs().max())
        torch.testing.assert_close(got.double(), wanted, rtol=0, atol=share * largest)


@pytest.mark.parametrize("name", MASKS)
def test_masks(kernels, name):
    case, tensors = MASKS[name](), inputs()
    assert_near(ours(tensors, case.mask), reference(tensors, case.dense[:, None]))


@pytest.mark.parametrize(("size", "value_size"), [(1, 1), (7, 33), (64, 64), (130, 8)])
def test_head_sizes(kernels, size, value_size):
    case, tensors = cases.causal(270), inputs(270, size, value_size)
    assert_near(ours(tensors, case.mask), reference(tensors, case.dense[:, None]))


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
def test_half_precision_is_rounded_once(kernels, dtype):
    case, tensors = cases.window(200, 90), inputs(200, 20, 20, dtype)
    actual, expected = ours(tensors, case.mask), reference(tensors, case.dense[:, None])
    eps = torch.finfo(dtype).eps
    torch.testing.assert_close(actual[0].double(), expected[0], rtol=eps / 2, atol=1e-6)
    assert_near(actual, expected, eps)


def assert_right_in_bf16(case, tensors):
    actual, expected = ours(tensors, case.mask), reference(tensors, case.dense[:, None])
    eps = torch.finfo(torch.bfloat16).eps
    assert_near(actual, expected, eps)
    assert_near(actual[1:2], expected[1:2])
    # These two do not depend on the rounded output, and show whether the weights kept their bits.
    for i, share in ((0, 1e-6), (4, 1e-4)):
        atol = share * float(expected[i].abs().max())
        torch.testing.assert_close(actual[i].double(), expected[i], rtol=eps / 2, atol=atol)


@pytest.mark.parametrize(
    ("kernels", "count"), [("native", 1), ("native", 13), ("16 lanes", 13)], indirect=["kernels"]
)
@pytest.mark.parametrize("name", MASKS)
def test_masks_in_bf16(kernels, name, count):
    with threads(count):
        assert_right_in_bf16(MASKS[name](), inputs(dtype=torch.bfloat16))


@pytest.mark.parametrize(("size", "value_size"), [(1, 1), (7, 33), (64, 64), (130, 8), (160, 130)])
@pytest.mark.parametrize("length", [3, 270])
def test_head_sizes_in_bf16(kernels, length, size, value_size):
    assert_right_in_bf16(cases.causal(length), inputs(length, size, value_size, torch.bfloat16))


@pytest.mark.parametrize(("dtype", "passes"), [(torch.bfloat16, 2), (torch.float16, 0)])
def test_only_bf16_runs_on_amx(monkeypatch, dtype, passes):
    monkeypatch.setattr(build, "kernels", wide_kernels)
    uses = ctypes.c_long.in_dll(wide_kernels(), "emulated_uses")
    before = uses.value
    ours(inputs(40, dtype=dtype), masks.causal())
    assert uses.value - before == passes


@pytest.mark.parametrize("kernels", ["native", "16 lanes"], indirect=True)
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
class TestRowsAtEdges:
    def test_a_row_with_one_key_copies_it_and_gets_no_gradient(self, kernels, dtype):
        q, k, v = leaves = [t.requires_grad_() for t in inputs(70, 24, 72, dtype)]
        out = attention(q, k, v, cases.documents([[1] * 70] * 2, True).mask)
        dq, dk, _ = torch.autograd.grad(out, leaves, randn(*out.shape, seed=9, dtype=dtype))
        assert torch.equal(out, v.repeat_interleave(2, 1)) and not dq.any() and not dk.any()

    def test_a_query_that_is_no_number_spares_other_documents(self, kernels, dtype):
        mask, tensors = cases.documents([[200, 210, 190]] * 2, True).mask, inputs(dtype=dtype)
        clean = ours(tensors, mask)
        tensors[0][:, :, 200:410] = math.nan
        for got, wanted in zip(ours(tensors, mask), clean, strict=True):
            assert got[:, :, 200:410].isnan().all()
            assert torch.equal(got[:, :, :200], wanted[:, :, :200])
            assert torch.equal(got[:, :, 410:], wanted[:, :, 410:])


@pytest.mark.parametrize("count", [1, 12])
@pytest.mark.parametrize("name", ["causal", "window", "holes"])
def test_keys_that_arrive_out_of_order(name, count):
    case, tensors = MASKS[name](), inputs()
    expected = reference(tensors, case.dense[:, None])

    def run(mesh):
        spread = [distribute_tensor(t, mesh, [shuffled(2, N, 3, 37, 1)]) for t in tensors]
        assert_near(ours(spread, case.mask, strategy="all_gather"), expected)

    with threads(count):
        on_threads(3, run)


@pytest.mark.parametrize("name", ["causal", "window", "documents"])
def test_a_pass_is_one_call_that_dispatch_modes_see(name):
    with Operators() as seen_ops:
        ours(inputs(), MASKS[name]().mask)
    assert seen_ops.count("dtensor_cp::attend_tiles") == 2
    assert not seen_ops.count("flash") + seen_ops.count("mm")


def test_a_thread_for_each_kv_head_changes_no_bit():
    mask, tensors = MASKS["documents"]().mask, inputs()
    alone = ours(tensors, mask)
    with threads(4):
        assert all(map(torch.equal, ours(tensors, mask), alone))


@pytest.mark.parametrize("count", [8, 13, 64])
@pytest.mark.parametrize("name", MASKS)
def test_threads_that_share_a_kv_head_are_right_and_repeatable(name, count):
    case, tensors = MASKS[name](), inputs()
    with threads(count):
        first, second = (ours(tensors, case.mask) for _ in range(2))
    assert_near(first, reference(tensors, case.dense[:, None]))
    assert all(map(torch.equal, first, second))


@pytest.mark.parametrize(("dtype", "share"), [(torch.float32, 1e-5), (torch.bfloat16, 2**-8)])
def test_huge_scores_pick_one_key(dtype, share):
    case, (q, k, v) = cases.causal(150), inputs(150, dtype=dtype)
    tensors = [1e4 * q, 1e4 * k, v]
    out, _, _, _, dv = ours(tensors, case.mask)
    expected = reference(tensors, case.dense[:, None])
    assert_near([out, dv], [expected[0], expected[4]], share)


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
@pytest.mark.parametrize("poison", [math.nan, math.inf])
def test_a_key_that_is_no_number_shows_in_the_rows_that_see_it(poison, dtype):
    q, k, v = inputs(200, dtype=dtype)
    k[:, :, 150] = poison
    out = attention(q, k, v, masks.causal())
    assert out[:, :, 150:].isnan().all() and out[:, :, :150].isfinite().all()


def decoded(q, k, v, mask):
    return decoded_state(q, k, v, mask, Scores())[0]


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16, torch.float16])
@pytest.mark.parametrize(("keys", "queries"), [(1, 1), (13, 3), (2100, 1), (8300, 2)])
@pytest.mark.parametrize("sizes", [(24, 40), (48, 32)])  # AVX-512 reads the second by sixteen
def test_decoding(kernels, dtype, keys, queries, sizes):
    q, k, v = inputs(keys, *sizes, dtype=dtype)
    q = 3 * q[:, :, :queries]
    with Operators() as seen_ops:
        out = decoded(q, k, v, None)
    assert seen_ops.count("dtensor_cp::split_states") == (kernels != "torch's")
    assert_near([out], [decode_cases.attended(q, k, v)])


@pytest.mark.parametrize("heads", [1, 4])
def test_decoding_ignores_whatever_hidden_keys_hold(kernels, heads):
    q, k, v = inputs(2300)
    q, seen = q[:, :, :3], randn(2, heads, 3, 2300, seed=5) > 0
    unused = (randn(2300, seed=6) > 1) | (torch.arange(2300) < 2100)
    seen[..., unused], seen[0, :, 1] = False, False
    expected = decode_cases.attended(q, k, v, seen)
    k[:, :, unused], v[:, :, unused] = math.nan, math.nan
    out, lse = decoded_state(q, k, v, seen, Scores())
    assert_near([out], [expected])
    assert torch.equal(lse.isneginf(), ~seen.any(3).expand_as(lse))


def test_decoding_rescales_for_a_far_higher_score_in_a_later_stretch(kernels):
    q, k, v = inputs(7000, 32, 32)
    q, bias = q[:, :, :2], (torch.arange(7000) // 1000 * 30.0).expand(1, 1, 2, -1)
    state = decoded_state(q, k, v, bias - 180, Scores())
    assert_near(state, dense_attention(q.double(), k.double(), v.double(), bias - 180))


def test_decoding_adds_a_bias_and_splits_keys_among_threads():
    (q, k, v), bias = inputs(3100), randn(1, 4, 2, 3100, seed=5, dtype=torch.float32)
    q = q[:, :, :2]
    with threads(9):
        state = decoded_state(q, k, v, bias, Scores(0.4))
    assert_near(state, dense_attention(q.double(), k.double(), v.double(), bias, 0.4))


@pytest.mark.parametrize("wrong", range(10))
def test_a_kernel_refuses_tensors_that_do_not_fit(wrong):
    tiles, spans = torch.tensor([[0, 5, 0, 5, -1, 0, 0]]), torch.zeros(0, 2, dtype=torch.int64)
    shapes = [(1, 2, 5) if i in (4, 6) else (1, 2, 5, 8) for i in range(10)]
    operators.attend_tiles_backward(tiles, spans, None, 1.0, *map(torch.zeros, shapes))
    shapes[wrong] = (1, 2, 4, *shapes[wrong][3:])
    with pytest.raises(AssertionError, match="do not fit"):
        operators.attend_tiles_backward(tiles, spans, None, 1.0, *map(torch.zeros, shapes))


def test_each_target_compiles_and_is_kept(tmp_path, monkeypatch):
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path))
    monkeypatch.setattr(build.ctypes, "CDLL", lambda path: (path, os.stat(path).st_ino))
    first, second = (build.load(COMPILER, *build._TARGETS["AVX512"].split()) for _ in range(2))
    assert first == second and [str(path) for path in tmp_path.glob("*/*")] == [first[0]]


@pytest.mark.skipif(not shutil.which("clang++"), reason="needs clang++")
@pytest.mark.filterwarnings("ignore:dtensor_cp could not build")
def test_clang_builds_kernels_that_take_unaligned_tensors(monkeypatch):
    monkeypatch.setenv("CXX", "clang++")
    if (found := find_kernels()) is None:
        pytest.skip("clang++ needs its OpenMP library")
    monkeypatch.setattr(build, "kernels", lambda: found)
    case, tensors = cases.causal(90), inputs(90, 21, 35)
    assert_near(ours(tensors, case.mask), reference(tensors, case.dense[:, None]))
    assert_right_in_bf16(case, inputs(90, 21, 35, torch.bfloat16))


@pytest.mark.parametrize("fault", ["open to others", "a file", "damaged"])
def test_a_cache_that_cannot_be_used_is_passed_over(tmp_path, monkeypatch, fault):
    compiler = tmp_path / "copy"  # in place of a real one, which takes seconds
    compiler.write_text(f'#!/bin/sh\nfor last; do :; done\ncp "{wide_kernels()._name}" "$last"\n')
    compiler.chmod(0o700)
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path))
    folder = tmp_path / "dtensor_cp"
    if fault == "a file":
        folder.touch()
    else:
        folder.mkdir()
        folder.chmod(0o777 if fault == "open to others" else 0o700)
        (folder / build.file_name(str(compiler))).write_text("no library")
    found = build.load(str(compiler))
    assert found.attend and not found._name.startswith(str(folder))


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize("compiler", ["", "no-such-compiler"])
def test_no_compiler_is_no_fault(monkeypatch, compiler):
    monkeypatch.setenv("CXX", compiler)
    assert find_kernels() is None


def test_a_failed_build_warns_and_leaves_nothing(tmp_path, monkeypatch):
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path))
    monkeypatch.setenv("CXX", "false")
    with pytest.warns(UserWarning, match="could not build its CPU kernels.*Set CXX"):
        assert find_kernels() is None
    assert not list(tmp_path.glob("*/*"))


@pytest.mark.parametrize("has_locks", [True, False])
def test_ranks_that_start_together_build_once(tmp_path, monkeypatch, has_locks):
    compiler, runs = tmp_path / "copy", tmp_path / "runs"
    copy = f'for last; do :; done\ncp "{wide_kernels()._name}" "$last"'
    compiler.write_text(f'#!/bin/sh\necho >> "{runs}"\nsleep 0.2\n{copy}\n')
    compiler.chmod(0o700)
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path))
    if not has_locks:
        monkeypatch.setattr(build.FileLock, "acquire", mock.Mock(side_effect=NotImplementedError))
    with ThreadPoolExecutor(3) as pool:
        names = {found._name for found in pool.map(build.load, [str(compiler)] * 3)}
    assert names == {str(path) for path in tmp_path.glob("dtensor_cp/*")}
    assert runs.read_text() == "\n" or not has_locks
