"""A GPU for machines without one.

Our Triton kernels run in Triton's interpreter. Each vendor's kernel is replaced by its definition,
which refuses what the real one would refuse or get wrong, and reports empty rows as that does.
"""

import math
import os
import subprocess
import sys
import threading
from contextlib import ExitStack, contextmanager, nullcontext
from itertools import pairwise
from unittest import mock

import pytest
import torch

from dtensor_cp import _compat
from dtensor_cp._attention import work
from dtensor_cp._compat import flash, flex
from dtensor_cp._kernels import flex as flex_backend
from dtensor_cp._kernels import registry, request
from dtensor_cp._kernels.triton import launching

INTERPRETED = os.environ.get("TRITON_INTERPRET") == "1"
DEVICE = "cuda" if torch.cuda.is_available() and not INTERPRETED else "cpu"
HOPPER = request.HOPPER
AMPERE = HOPPER._replace(capability=(8, 0))

runs_kernels = pytest.mark.skipif(
    DEVICE == "cpu" and not INTERPRETED, reason="runs in a process of its own, in the interpreter"
)


def run_in_the_interpreter(file, *options):
    """Triton reads the variable when it is imported."""
    if INTERPRETED or DEVICE == "cuda":
        pytest.skip("the kernels run in this process")
    pytest.importorskip("triton", "3.8", "its interpreter cannot loop up to a tensor")
    command = [sys.executable, "-m", "pytest", "-qx", "--tb=short", "-pno:cacheprovider", file]
    env = {**os.environ, "TRITON_INTERPRET": "1"}
    result = subprocess.run([*command, *options], env=env, capture_output=True, text=True)
    assert result.returncode == 0 and " passed" in result.stdout, result.stdout


@contextmanager
def gpu(hardware=HOPPER):
    """Tensors on ``DEVICE`` go to the backends of such a GPU. It gives the names of the launches."""
    launches, launch, lock = [], launching.launch, threading.Lock()

    def noted(name, grid, *args, **constants):
        launches.append((name, grid))
        with lock, _quick_interpreter() if INTERPRETED else nullcontext():  # it is not thread-safe
            launch(name, grid, *args, **constants)

    patches = [(launching, "launch", noted), (registry, "_gpu", lambda *_: hardware)]
    if DEVICE == "cpu":
        patches += [
            (launching, "runs_on", lambda tensor: type(tensor) is torch.Tensor),
            (launching, "processors", lambda _: 32),
            (flash, "varlen_flash", varlen_flash),
            (flash, "varlen_flash_backward", varlen_flash_backward),
            (_compat, "cudnn_attention", cudnn),
            (_compat, "cudnn_attention_backward", cudnn_backward),
            (flex_backend, "_compiled", lambda variant: variant.attend),
            (flex, "forward", flex_forward),
            (flex, "backward", flex_backward),
            (torch, "empty_like", _poisoned(torch.empty_like)),
            (torch, "empty_permuted", _poisoned(torch.empty_permuted)),
            (torch.Tensor, "new_empty", _poisoned(torch.Tensor.new_empty)),
        ]
    with ExitStack() as stack:
        for patch in patches:
            stack.enter_context(mock.patch.object(*patch))
        stack.callback(work._work.cache_clear)
        work._work.cache_clear()
        yield launches


@contextmanager
def _quick_interpreter():
    """It would set itself up in each call of a function, and compute checks that it drops."""
    from triton.runtime import interpreter

    patch, modules = interpreter._patch_lang, {}
    once = lambda fn: modules.get(fn.__module__) or modules.setdefault(fn.__module__, patch(fn))  # noqa: E731
    options = interpreter.InterpreterOptions(sanitize_overflow=False)
    with (
        mock.patch.object(interpreter, "_patch_lang", once),
        mock.patch.object(interpreter.interpreter_builder, "options", options),
    ):
        yield


def _poisoned(make):
    def made(*args, **kwargs):
        tensor = make(*args, **kwargs)
        return tensor.fill_(math.nan) if tensor.is_floating_point() else tensor

    return made


def _scores(q, k, scale):
    return q.double() @ k.double().repeat_interleave(q.size(-3) // k.size(-3), -3).mT * scale


def _state(scores, v, kept=1):
    """Tensors are ``[..., heads, tokens, size]``, and hidden scores are -inf."""
    lse = scores.logsumexp(-1)
    weights = (scores - lse.nan_to_num(neginf=0)[..., None]).exp() * kept
    values = v.double().repeat_interleave(scores.size(-3) // v.size(-3), -3)
    return (weights @ values).to(v.dtype), lse.float()


def _gradients(scores_of, q, k, v, out, lse, grad_out, grad_lse=0, kept=1):
    """As a fused kernel finds them: from the ``out`` and ``lse`` that it is given."""
    assert lse.dtype == torch.float32 and lse.shape == q.shape[:-1] and lse.isfinite().all()
    assert out.dtype == grad_out.dtype == q.dtype and out.shape == grad_out.shape
    with torch.enable_grad():
        leaves = [t.double().requires_grad_() for t in (q, k, v)]
        weights = (scores_of(*leaves[:2]) - lse[..., None]).exp()
        values = leaves[2].repeat_interleave(q.size(-3) // v.size(-3), -3)
        delta = (out.double() * grad_out).sum(-1) - grad_lse
        loss = ((weights * kept) @ values * grad_out).sum() - (weights.sum(-1) * delta).sum()
        return [grad.to(q.dtype) for grad in torch.autograd.grad(loss, leaves)]


def _check_vendor_inputs(*tensors):
    for tensor in tensors:
        assert tensor.dtype == tensors[0].dtype and tensor.dtype in (torch.float16, torch.bfloat16)
        assert tensor.size(-1) == tensors[0].size(-1) <= 256 and not tensor.size(-1) % 8
        assert tensor.stride(-1) == 1 and not tensor.data_ptr() % 16
        assert not any(stride % 8 for stride in tensor.stride()[:-1])


def _varlen_mask(q, k, cu_q, cu_k, max_q, max_k, causal, left, right):
    for bounds, tensor, most in ((cu_q, q, max_q), (cu_k, k, max_k)):
        assert bounds.dtype == torch.int32 and bounds.is_contiguous() and tensor.ndim == 3
        assert bounds[0] == 0 and bounds[-1] == len(tensor)
        assert bounds.diff().min() >= 0 and bounds.diff().max() <= most
    assert max_q > 1, "single rows take another path, whose lse is laid out otherwise"
    assert right in (None, 0) and (causal or left is None)
    blocks = []
    for (top, bottom), (first, end) in zip(pairwise(cu_q), pairwise(cu_k), strict=True):
        seen, diagonal = torch.ones(bottom - top, end - first), int(end - first - (bottom - top))
        seen = seen.tril(diagonal) if causal else seen
        blocks.append(seen if left is None else seen.triu(diagonal - left))
    return torch.block_diag(*blocks).bool()


def _kept(q, k, p, seed):
    drawn = torch.rand(q.size(1), len(q), len(k), generator=torch.Generator().manual_seed(seed))
    return (drawn >= p) / (1 - p) if p else 1


def varlen_flash(
    q, k, v, cu_q, cu_k, max_q, max_k, p, causal, debug, *,
    scale, window_size_left=None, window_size_right=None,
):  # fmt: skip
    _check_vendor_inputs(q, k, v)
    seen = _varlen_mask(q, k, cu_q, cu_k, max_q, max_k, causal, window_size_left, window_size_right)
    rng_state = torch.randint(2**31, (2,)) if p else torch.zeros(2, dtype=torch.int64)
    scores = _scores(q.transpose(0, 1), k.transpose(0, 1), scale).masked_fill(~seen, -math.inf)
    out, lse = _state(scores, v.transpose(0, 1), _kept(q, k, p, int(rng_state[0])))
    out = torch.empty_like(q).copy_(out.transpose(0, 1))
    return out, lse.masked_fill(lse.isneginf(), math.inf), rng_state, torch.zeros(()), None


def varlen_flash_backward(
    grad_out, q, k, v, out, lse, cu_q, cu_k, max_q, max_k, p, causal, rng_state, unused, *,
    scale, window_size_left=None, window_size_right=None,
):  # fmt: skip
    _check_vendor_inputs(grad_out, q, k, v, out)
    assert lse.is_contiguous()
    assert 128 * (len(cu_q) - 1) <= 2**14, (
        "it pads each sequence by 128 rows, and our cases are short"
    )
    seen = _varlen_mask(q, k, cu_q, cu_k, max_q, max_k, causal, window_size_left, window_size_right)
    grads = _gradients(
        lambda q, k: _scores(q, k, scale).masked_fill(~seen, -math.inf),
        *(t.transpose(0, 1) for t in (q, k, v, out)),
        lse,
        grad_out.transpose(0, 1),
        kept=_kept(q, k, p, int(rng_state[0])),
    )
    return [grad.transpose(0, 1) for grad in grads]


def _cudnn_scores(q, k, causal, scale):
    seen = torch.ones(q.size(2), k.size(2), dtype=torch.bool)
    return _scores(q, k, scale).masked_fill(~seen.tril() & causal, -math.inf)  # top left


def cudnn(q, k, v, bias, with_lse, p, causal, *, scale):
    _check_vendor_inputs(q, k, v)
    assert bias is None and with_lse and not p
    out, lse = _state(_cudnn_scores(q, k, causal, scale), v)
    lengths = None, None, q.size(2), k.size(2)
    return torch.empty_like(q).copy_(out), lse[..., None], *lengths, "seed", "offset", None


def cudnn_backward(grad_out, q, k, v, out, lse, *rest, scale):
    _check_vendor_inputs(grad_out, q, k, v, out)
    *handed_back, causal = rest
    assert handed_back == ["seed", "offset", None, None, None, q.size(2), k.size(2), 0]
    assert all(t.transpose(1, 2).is_contiguous() for t in (grad_out, q, k, v, out))
    assert lse.is_contiguous() and not lse.data_ptr() % 16
    tensors = q, k, v, out, lse.squeeze(-1), grad_out
    return _gradients(lambda q, k: _cudnn_scores(q, k, causal, scale), *tensors)


def _listed(counts, indices, columns):
    assert counts.dtype == indices.dtype == torch.int32 and indices.is_contiguous()
    grid = torch.zeros(*counts.shape, columns + 1, dtype=torch.bool)
    in_use = torch.arange(indices.size(-1)) < counts[..., None]
    return grid.scatter_(-1, indices.long().where(in_use, columns), True)[..., :columns]


def _flex_scores(q, k, scores):
    """As the compiled kernel: only listed blocks count, and ``mask_mod`` only in partial ones."""
    mask, (rows, keys) = scores.block_mask, (t.size(2) // 128 for t in (q, k))
    assert min(rows, keys) > 1 and (q.size(2), k.size(2)) == (128 * rows, 128 * keys)
    assert q.size(3) >= 16 and mask.kv_indices.stride() == mask.full_kv_indices.stride()
    partial = _listed(mask.kv_num_blocks, mask.kv_indices, keys)
    full = _listed(mask.full_kv_num_blocks, mask.full_kv_indices, keys)
    assert torch.equal(partial.mT, _listed(mask.q_num_blocks, mask.q_indices, rows))
    assert torch.equal(full.mT, _listed(mask.full_q_num_blocks, mask.full_q_indices, rows))
    assert not (partial & full).any()
    partial, full = (t.repeat_interleave(128, 2).repeat_interleave(128, 3) for t in (partial, full))
    raw = _scores(q, k, scores.scale)
    at = torch.meshgrid(*(torch.arange(n, dtype=torch.int32) for n in raw.shape), indexing="ij")
    seen = full | partial & mask.mask_mod(*at, *scores.mask_tensors)
    modified = scores.score_mod(raw.where(seen, 0), *at, *scores.score_tensors)
    return modified.double().masked_fill(~seen, -math.inf)


def flex_forward(q, k, v, scores):
    out, lse = _state(_flex_scores(q, k, scores), v)
    return out, lse / math.log(2)


def flex_backward(q, k, v, out, lse, grad_out, grad_lse, scores):
    grad_lse = 0 if grad_lse is None else grad_lse / math.log(2)
    tensors = q, k, v, out, lse * math.log(2), grad_out, grad_lse
    return _gradients(lambda q, k: _flex_scores(q, k, scores), *tensors)
