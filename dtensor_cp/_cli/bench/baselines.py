"""Ways to compute a case on all ranks: ours, the stated baseline, and the peers."""

from collections.abc import Callable, Iterator
from functools import partial
from importlib.util import find_spec
from itertools import accumulate
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor
from torch.distributed.tensor import DTensor, Partial, Shard
from torch.nn.attention.flex_attention import create_block_mask, flex_attention
from torch.nn.functional import scaled_dot_product_attention as sdpa

from dtensor_cp import Plan, ZigZagShard, attention, from_local
from dtensor_cp._cli.bench.case import AttentionCase
from dtensor_cp._cli.bench.timing import Method
from dtensor_cp._cli.plan_report import layout_of
from dtensor_cp._compat.experimental import BALANCERS, torch_context_parallel
from dtensor_cp._core.runs import as_index
from dtensor_cp._kernels.interface import additive
from dtensor_cp.testing._launch.job import Job

_LARGEST_MASK = 2**29  # pairs, on one rank


# A name, the name of its settings, and how to set it up. That may raise, on every rank.
Entry = tuple[str, str, Callable[[], Method]]


def ours(plan: Plan, job: Job) -> Method:
    def wrap(local: Tensor) -> Tensor:
        by_token = local.transpose(1, 2)
        shape = len(by_token), plan.seq_len, *by_token.shape[2:]
        return from_local(by_token, job.mesh, [plan.placement], shape=shape).transpose(1, 2)

    def attend(q: Tensor, k: Tensor, v: Tensor) -> Tensor:
        out: Any = attention(q, k, v, plan)
        return out.to_local()

    # Shards carry the graph, as in a model. Each sharded leaf would get a copy of its gradient.
    return Method(attend, as_index(layout_of(plan).runs[job.rank]), wrap=wrap)


def baseline(case: AttentionCase, job: Job) -> Entry:
    return "all-gather + masked SDPA", "", partial(_baseline, case, job)


def peers(case: AttentionCase, job: Job) -> Iterator[Entry]:
    """The other libraries that are installed and take the mask, in each promising setting."""
    documents, on_gpu = case.documents, job.device.type == "cuda"
    is_causal = documents is not None and len(documents) == 1
    if is_causal and on_gpu:
        yield "torch context_parallel, SDPA", "head-tail", partial(_torch_sdpa, case, job)
    for balancer in BALANCERS:
        yield "torch context_parallel, flex", balancer, partial(_torch_flex, case, job, balancer)
    if find_spec("ring_attention_pytorch"):
        yield "ring-attention-pytorch, zigzag", "", partial(_zig_zag_attn, case, job)
        for bucket in (256, 512, 1024) if is_causal else ():
            setup = partial(_striped_ring, case, job, bucket)
            yield "ring-attention-pytorch, ring", f"striped, buckets of {bucket}", setup
    if documents is not None and on_gpu and find_spec("ring_flash_attn"):
        yield "ring-flash-attention, zigzag", "", partial(_ring_flash_attention, case, job)


def _zigzag(length: int, job: Job) -> list[Tensor]:
    if length % (2 * job.size):
        raise ValueError(f"it needs lengths that {2 * job.size} divides, and {length} is none")
    return [ZigZagShard(0).indices(length, job.size, rank) for rank in range(job.size)]


def _gathered_mask(case: AttentionCase, job: Job) -> tuple[Tensor, Tensor]:
    """The rank's zigzag positions, and its mask over all keys in the order of a gather."""
    positions = _zigzag(case.text.seq_len, job)
    if case.text.seq_len**2 // job.size > _LARGEST_MASK:
        raise ValueError("its dense mask would be too large")
    visible = case.visible(positions[job.rank], torch.cat(positions))
    return positions[job.rank], additive(visible, case.dtype)


def _baseline(case: AttentionCase, job: Job) -> Method:
    positions, mask = _gathered_mask(case, job)

    def gathered(local: Tensor) -> Tensor:
        sharded = DTensor.from_local(local, job.mesh, [Shard(2)])
        return sharded.full_tensor(grad_placements=[Partial()])

    return Method(
        lambda q, k, v: sdpa(q, gathered(k), gathered(v), mask, enable_gqa=True), positions
    )


class _FunctionModule(torch.nn.Module):
    def __init__(self, function: Callable[..., Tensor]) -> None:
        super().__init__()
        self.function = function

    def forward(self, *args: Any, **kwargs: Any) -> Tensor:
        return self.function(*args, **kwargs)


def _torch_sdpa(case: AttentionCase, job: Job) -> Method:
    module = _FunctionModule(partial(sdpa, is_causal=True, enable_gqa=True))
    positions, _ = torch_context_parallel(module, job.mesh, case.text.seq_len, "head-tail", None)
    return Method(module, positions)


def _torch_flex(case: AttentionCase, job: Job, balancer: str) -> Method:
    """Torch's context-parallel flex attention, which on a CPU has no backward."""
    length, module = case.text.seq_len, _FunctionModule(compiled_flex())
    positions, blocks = torch_context_parallel(module, job.mesh, length, balancer, block_mask(case))
    attend = partial(module, block_mask=blocks, enable_gqa=True)
    return Method(attend, positions, Tensor.contiguous, job.device.type != "cpu")


def compiled_flex() -> Callable[..., Tensor]:
    compiled: Any = torch.compile(flex_attention, dynamic=False)
    return compiled


def block_mask(case: AttentionCase) -> Any:
    length, mask, documents = case.text.seq_len, case.mask, case.documents
    numbers = torch.repeat_interleave(torch.tensor(documents or [length], device=case.device))

    def mask_mod(b: Tensor, h: Tensor, i: Tensor, j: Tensor) -> Tensor:
        if documents is None or len(documents) == 1:
            return mask(b, h, i, j)
        return (numbers[i] == numbers[j]) & (j <= i)

    create = create_block_mask if length**2 <= _LARGEST_MASK else torch.compile(create_block_mask)
    return create(mask_mod, mask.batch_size or 1, 1, length, length, case.device)


def _repeated_as_theirs(
    attend: Callable[..., Tensor], case: AttentionCase
) -> Callable[..., Tensor]:
    """ring-attention-pytorch gives query head i the KV head i % kv_heads, not i // group."""
    kv_heads = case.text.kv_heads

    def regrouped(x: Tensor, first: int, second: int) -> Tensor:
        return x.unflatten(1, (first, second)).transpose(1, 2).flatten(1, 2)

    return lambda q, k, v: regrouped(attend(regrouped(q, kv_heads, -1), k, v), -1, kv_heads)


def _zig_zag_attn(case: AttentionCase, job: Job) -> Method:
    from ring_attention_pytorch.zig_zag_attention import zig_zag_attn

    positions, mask = _gathered_mask(case, job)
    attend = _repeated_as_theirs(partial(zig_zag_attn, attn_mask=mask), case)
    return Method(attend, positions, Tensor.contiguous)


def _striped_ring(case: AttentionCase, job: Job, bucket: int) -> Method:
    from ring_attention_pytorch import ring_flash_attn

    def attend(*tensors: Tensor) -> Tensor:
        by_token = (t.transpose(1, 2).contiguous() for t in tensors)
        options = {"ring_reduce_col": True, "striped_ring_attn": True}
        return ring_flash_attn(*by_token, causal=True, bucket_size=bucket, **options).transpose(
            1, 2
        )

    stripes = torch.arange(case.text.seq_len).view(bucket, job.size, -1)
    return Method(_repeated_as_theirs(attend, case), stripes[:, job.rank].T.flatten())


def _ring_flash_attention(case: AttentionCase, job: Job) -> Method:
    """ring-flash-attention's zigzag, which splits each document by itself."""
    from ring_flash_attn import zigzag_ring_flash_attn_func, zigzag_ring_flash_attn_varlen_func

    lengths = case.documents or []
    starts = list(accumulate(lengths, initial=0))
    parts = (start + _zigzag(n, job)[job.rank] for start, n in zip(starts, lengths, strict=False))
    bounds = torch.tensor(starts, dtype=torch.int32, device=job.device) // job.size
    options = {"causal": True, "group": dist.group.WORLD}

    def attend(*tensors: Tensor) -> Tensor:
        by_token = [t.transpose(1, 2) for t in tensors]
        if len(lengths) == 1:
            return zigzag_ring_flash_attn_func(*by_token, **options).transpose(1, 2)
        flat, longest = (t.squeeze(0) for t in by_token), max(lengths) // job.size
        out = zigzag_ring_flash_attn_varlen_func(*flat, bounds, longest, **options)
        return out[None].transpose(1, 2)

    return Method(attend, torch.cat(list(parts)))
