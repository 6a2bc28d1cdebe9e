"""Stand-ins for the fused kernels of recurrent layers, which take memory and compute nothing.

Triton and CUDA kernels cannot run on fake tensors, and Transformers' torch code for the same scans
holds many times as much. So each function here returns tensors of the kernel's shapes, saves what
it saves, and briefly holds its largest temporaries. The sizes are read from the kernels' sources.
"""

import math
import sys
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

_DELTA_CHUNK, _SELECTIVE_CHUNK = 64, 2048  # tokens


class _Held(NamedTuple):
    """Bytes beyond a kernel's arguments, its results and their gradients."""

    saved: int = 0
    forward: int = 0
    backward: int = 0
    saves_output: bool = False


def _bytes(count: int) -> Tensor:
    return torch.empty(count, dtype=torch.int8)


class _BlankKernel(torch.autograd.Function):
    """Gives an output like its first tensor, and a state in fp32."""

    @staticmethod
    def forward(ctx: Any, held: _Held, state_shape: tuple[int, ...], *tensors: Any) -> Any:
        out, saved = torch.empty_like(tensors[0]), _bytes(held.saved)
        state = out.new_empty(state_shape, dtype=torch.float32)
        _bytes(held.forward)
        ctx.save_for_backward(saved, out if held.saves_output else None, *tensors)
        ctx.held = held
        return out, state

    @staticmethod
    def backward(ctx: Any, *_: Tensor) -> tuple[Any, ...]:
        pairs = zip(ctx.saved_tensors[2:], ctx.needs_input_grad[2:], strict=True)
        grads = [torch.empty_like(tensor) if needs else None for tensor, needs in pairs]
        _bytes(ctx.held.backward)
        return None, None, *grads


def _causal_conv1d(x: Tensor, weight: Tensor, bias: Any = None, *_: Any, **options: Any) -> Tensor:
    return _BlankKernel.apply(_Held(), (0,), x, weight, bias)[0]


def _delta_rule(q: Tensor, k: Tensor, v: Tensor, g: Tensor, beta: Tensor, **options: Any) -> Any:
    (batch, length, heads, width), keys, size = v.shape, k.size(-1), v.element_size()
    rows = batch * length * heads
    of_keys, pairs = rows * keys * size, rows * _DELTA_CHUNK * size
    states = batch * math.ceil(length / _DELTA_CHUNK) * heads * keys * width * size
    forward = of_keys + 2 * v.nbytes + states
    held = _Held(pairs, forward, 2 * forward + of_keys)
    if g.ndim == 4:  # Kimi's has gated copies of q and k, and works on its gradients in fp32
        in_fp32 = 4 * rows * (4 * keys + 2 * _DELTA_CHUNK)
        held = _Held(2 * pairs, forward + of_keys, held.backward + in_fp32)
    # It saves normalized copies of q and k, the sums of g, and the others made contiguous.
    tensors = v.contiguous(), q.clone(), k.clone(), g.float().clone(), beta.contiguous()
    shape = batch, heads, keys, width
    out, state = _BlankKernel.apply(held, shape, *tensors, options.get("initial_state"))
    return out, state if options.get("output_final_state") else None


def _mamba2_scan(
    x: Tensor, dt: Tensor, A: Tensor, B: Tensor, C: Tensor, chunk_size: int, **options: Any
) -> Any:
    (batch, length, heads, width), (groups, entries) = x.shape, B.shape[2:]
    chunks = batch * math.ceil(length / chunk_size)
    # Each chunk's state, in fp32 and in the inputs' dtype; C times B; the steps and their sums.
    states = chunks * heads * width * entries * (4 + x.element_size())
    forward = states + 4 * chunks * groups * chunk_size**2 + 8 * dt.numel()
    others = map(options.get, ("D", "z", "dt_bias", "initial_states"))
    held, shape = _Held(0, forward, 2 * forward, saves_output=True), (batch, heads, width, entries)
    out, state = _BlankKernel.apply(held, shape, x, dt, A, B, C, *others)
    return (out, state) if options.get("return_final_states") else out


def _selective_scan(
    u: Tensor, delta: Tensor, A: Tensor, B: Tensor, C: Tensor, **options: Any
) -> Any:
    (batch, channels, length), z = u.shape, options.get("z")
    states = 8 * batch * math.ceil(length / _SELECTIVE_CHUNK) * A.numel()
    held = _Held(states + (0 if z is None else u.nbytes), 0, 4 * (B.numel() + C.numel()))
    # It needs the tokens to be last in memory.
    by_token = [
        t if t is None or t.stride(-1) == 1 else t.contiguous() for t in (u, delta, B, C, z)
    ]
    others = A, options.get("D"), options.get("delta_bias")
    out, state = _BlankKernel.apply(held, (batch, channels, A.size(1)), *by_token, *others)
    return (out, state) if options.get("return_last_state") else out


def _declined(*args: Any, **kwargs: Any) -> None:
    """For a kernel that fuses a whole layer, as under the style."""


# By the name of the function in a model's file: its stand-in, and the package with the kernel.
_STAND_INS: dict[str, tuple[Callable[..., Any], str]] = {
    "causal_conv1d_fn": (_causal_conv1d, "causal-conv1d"),
    "torch_chunk_gated_delta_rule": (_delta_rule, "flash-linear-attention"),
    "chunk_kimi_delta_attention": (_delta_rule, "flash-linear-attention"),
    "mamba2_chunk_scan": (_mamba2_scan, "mamba-ssm"),
    "mamba_selective_scan": (_selective_scan, "mamba-ssm"),
    "mamba2_split_conv1d_scan_combined": (_declined, "mamba-ssm"),
    "mamba_inner_fn": (_declined, "mamba-ssm"),
}


@contextmanager
def fused_scans(model: nn.Module) -> Iterator[set[str]]:
    """Puts the stand-ins into the model's files. Gives the packages of those that get called."""
    used: set[str] = set()

    def noting(stand_in: Callable[..., Any], package: str) -> Callable[..., Any]:
        def kernel(*args: Any, **kwargs: Any) -> Any:
            used.add(package)
            return stand_in(*args, **kwargs)

        return kernel

    with ExitStack() as restore:
        for file in {sys.modules[type(part).__module__] for part in model.modules()}:
            for name in _STAND_INS.keys() & vars(file).keys():
                restore.callback(setattr, file, name, getattr(file, name))
                setattr(file, name, noting(*_STAND_INS[name]))
        yield used
