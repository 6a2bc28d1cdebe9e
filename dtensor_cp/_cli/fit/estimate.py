"""A rank's peak memory in a training step, from the step itself on fake tensors.

Note [Repeated layers]
Only a few layers run. The others repeat a period of them, and add what it keeps: its weights and
optimizer state throughout, its activations until backward reaches it, and its gradients from then
on. In between, the memory moves evenly from layer to layer, so the peak is at one of the ends.
"""

import math
import sys
import warnings
from collections import Counter
from collections.abc import Iterable, Sequence
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass, replace
from functools import cache
from types import FrameType
from typing import Any

import torch
from torch import Tensor, nn
from torch.distributed.device_mesh import DeviceMesh, init_device_mesh
from torch.distributed.fsdp import MixedPrecisionPolicy, fully_shard
from torch.distributed.tensor import DTensor
from torch.distributed.tensor.parallel import parallelize_module
from torch.nn.modules.module import register_module_forward_pre_hook

from dtensor_cp import ContextParallel, _compat
from dtensor_cp._cli.fit.models import BlankModel, blank_model
from dtensor_cp._cli.fit.scans import fused_scans
from dtensor_cp._compat.simulation import Allocation, Simulation, fake_group
from dtensor_cp._core.nodes import assume_ranks_per_node
from dtensor_cp._memory.host import host_buffer
from dtensor_cp.replay._tracing.setup import Setup

_STATE = "weights", "gradients", "optimizer", "fsdp"
PARTS = *_STATE, "activations", "attention", "messages", "logits"
_HOST = "host"
_MOST_RESULTS = 5_000  # of one module's own ops; each takes time, though it is fake
_RESULTS_OF_NORM = 50  # for each tile, since our own loop over them is wanted
# By the innermost of these modules that asks for the memory.
_PARTS_BY_MODULE = {
    "torch.distributed.fsdp": "fsdp",
    "dtensor_cp._attention": "attention",
    "dtensor_cp._gradients.buckets": "gradients",
    "dtensor_cp._memory.deferred": "logits",
    "dtensor_cp._memory.recipes": "logits",
    "dtensor_cp._memory.tiled_backward": "logits",
    "dtensor_cp._tensor.sharded": "activations",
    "torch.autograd": "activations",
    "torch.nn.modules": "activations",
}


@dataclass(frozen=True)
class PeakMemory:
    model: str  # the name of its class
    parts: dict[str, int]  # the bytes on the device at the moment of its peak
    host: int  # the most bytes in pinned memory
    kernels: list[str]  # the packages whose fused scans are assumed

    @property
    def total(self) -> int:
        return sum(self.parts.values())


def peak_memory(setup: Setup, skips_layers: bool = True) -> PeakMemory:
    """Of the rank with the most tokens, in any step but the first, with a fused AdamW."""
    plan = setup.plan
    rank = max(range(setup.ranks), key=lambda r: (plan.tokens[r], plan.keys_received[r]))
    guard = _LoopGuard(setup)
    simulation = Simulation(setup.profile.device_type, guard.part, "fsdp")
    with fake_group(rank, setup.ranks), warnings.catch_warnings(), torch.random.fork_rng([]):
        warnings.simplefilter("ignore")
        model = blank_model(setup)
        name = type(model.module).__name__
        kinds = [_kind(*pair) for pair in zip(model.layers, setup.masks, strict=True)]
        skips_layers = skips_layers and not _share_weights(model.layers)
        period, kept = _period(kinds) if skips_layers else (range(0), len(kinds))
        del model.layers[kept:]
        is_gpu = setup.profile.device_type != "cpu"
        with fused_scans(model.module) if is_gpu else nullcontext(set[str]()) as kernels:
            _parallelize(model, setup)
            with simulation, guard.watch():
                ticks = _step(model, setup, simulation)
        log = [replace(allocation) for allocation in simulation.log]  # while the model lives
    if kept < len(kinds):
        repeated = [p for i in period for p in model.layers[i].parameters()]
        times = (len(kinds) - kept) // len(period)
        span = ticks[period.start], ticks[period.stop], ticks[-1]
        more = _of_period(repeated, log, simulation, *span)
        log += [replace(one, size=times * one.size) for one in more]
    host = _peak(one for one in log if one.part == _HOST)[_HOST]
    parts = _peak(one for one in log if one.part != _HOST)
    return PeakMemory(name, {part: parts[part] for part in PARTS}, host, sorted(kernels))


class LongLoop(NotImplementedError):
    """The model's own code goes through the sequence a few tokens at a time."""


class _LoopGuard:
    """Names the part of each allocation, and stops a module whose forward might take hours."""

    def __init__(self, setup: Setup) -> None:
        tiles = max(setup.plan.tokens) // (setup.tile_tokens or setup.seq_len)
        self._module, self._count, self._most = "", 0, _MOST_RESULTS + _RESULTS_OF_NORM * tiles

    def watch(self) -> AbstractContextManager[Any]:
        # A hook on a block's own layers would keep it from running in tiles.
        def restart(module: nn.Module, args: Any) -> None:
            if next(module.children(), None) is not None:
                self._module = type(module).__name__
            self._count = 0

        return register_module_forward_pre_hook(restart)

    def part(self) -> str:
        part = _part()
        self._count += part == "activations" and torch.is_grad_enabled()
        if self._module and self._count > self._most:
            raise LongLoop(
                f"{self._module} loops over the sequence, which takes too long at this length"
            )
        return part


def _part() -> str:
    frame: FrameType | None = sys._getframe(1)
    while frame is not None:
        if frame.f_code is host_buffer.__code__:
            return _HOST
        if part := _part_of(frame.f_globals.get("__name__", "")):
            return part
        frame = frame.f_back
    return "activations"


@cache
def _part_of(module: str) -> str | None:
    return next((part for key, part in _PARTS_BY_MODULE.items() if module.startswith(key)), None)


def _kind(layer: nn.Module, mask: Any) -> Any:
    return mask, [(name, parameter.shape) for name, parameter in layer.named_parameters()]


def _share_weights(layers: nn.ModuleList) -> bool:
    return len(list(layers.parameters())) < sum(len(list(one.parameters())) for one in layers)


def _period(kinds: Sequence[Any]) -> tuple[range, int]:
    """Layers that the later ones repeat, and how many layers must run: two or more after those."""
    count, best = len(kinds), (range(0), len(kinds))
    for size in range(1, count // 3 + 1):
        unlike = (i for i in reversed(range(count - size)) if kinds[i] != kinds[i + size])
        start = max(next(unlike, 0) + 1, 1)
        kept = start + size + max(size, 2)
        if (kept := kept + (count - kept) % size) < best[1]:
            best = range(start, start + size), kept
        if 2 * size >= best[1]:
            break
    return best


def _parallelize(model: BlankModel, setup: Setup) -> None:
    mesh: DeviceMesh = init_device_mesh("cpu", (setup.ranks,))
    assume_ranks_per_node(mesh.get_group(), setup.ranks_per_node)
    model.module.to(torch.float32 if setup.mixed_precision else setup.dtype)
    style = ContextParallel(
        placement=setup.plan.placement,
        strategy=setup.strategy,
        profile=setup.profile,
        tile_tokens=setup.tile_tokens,
        offload_checkpoints=setup.offload_checkpoints,
    )
    parallelize_module(model.module, mesh, style, src_data_rank=None)
    policy = MixedPrecisionPolicy(setup.dtype, torch.float32 if setup.mixed_precision else None)
    for unit in (*model.layers, *_untied_ends(model), model.module) if setup.fsdp else ():
        fully_shard(unit, mesh=mesh, mp_policy=policy)


def _untied_ends(model: BlankModel) -> list[nn.Module]:
    """The embedding and the head, if they have a weight each."""
    inside = set(model.layers.modules())
    kinds = nn.Embedding, nn.Linear
    ends = [one for one in model.module.modules() if isinstance(one, kinds) and one not in inside]
    return list(ends) if len({id(end.weight) for end in ends}) == len(ends) else []


def _step(model: BlankModel, setup: Setup, simulation: Simulation) -> list[int]:
    """Returns the ticks at which each layer began its forward, and at which the last one ended."""
    _materialize(model.module)
    parameters, ticks = list(model.module.parameters()), dict[nn.Module | None, int]()
    moments = [torch.empty_like(_local(p)) for p in parameters for _ in range(2)]

    def note(layer: nn.Module | None) -> None:
        ticks.setdefault(layer, simulation.tick())  # a checkpoint may call it again

    for layer in model.layers:
        layer.register_forward_pre_hook(lambda layer, _: note(layer))
    ids = torch.zeros(setup.batch, setup.seq_len, dtype=torch.int64)
    casts = setup.mixed_precision and not setup.fsdp
    with torch.autocast("cpu", setup.dtype if casts else None, enabled=casts):
        loss = model.loss(ids)
    note(None)
    loss.backward()
    gradients = [p.grad for p in parameters if p.grad is not None]
    for part, tensors in ("weights", parameters), ("gradients", gradients), ("optimizer", moments):
        for tensor in tensors:
            simulation.allocation_of(_local(tensor)).part = part
    return list(ticks.values())


def _materialize(model: nn.Module) -> None:
    """As ``to_empty``, which would untie weights."""
    shared = {
        (part, name): parameter
        for part in model.modules()
        for name, parameter in part.named_parameters(recurse=False)
    }
    identities = {slot: id(parameter) for slot, parameter in shared.items()}
    del shared
    model.to_empty(device="cpu")
    first: dict[int, nn.Parameter] = {}
    for (part, name), identity in identities.items():
        _compat.parameter_slots(part)[name] = first.setdefault(identity, getattr(part, name))


def _local(tensor: Tensor) -> Tensor:
    return _compat.local_data(tensor) if isinstance(tensor, DTensor) else tensor


def _of_period(
    parameters: list[nn.Parameter],
    log: list[Allocation],
    simulation: Simulation,
    start: int,
    stop: int,
    end_of_forward: int,
) -> list[Allocation]:
    """What one more period of layers would hold. See Note [Repeated layers]."""
    size = sum(_local(parameter).nbytes for parameter in parameters)
    more = [Allocation(size, "weights", 0), Allocation(2 * size, "optimizer", 0)]
    saved = [one for one in log if start < one.start < stop and one.stop > end_of_forward]
    freed = min((one.stop for one in saved), default=end_of_forward)
    more += [replace(one, stop=freed) for one in saved]
    grads = [_local(p.grad) for p in parameters if p.grad is not None]
    made = max((simulation.allocation_of(grad).start for grad in grads), default=0)
    made = max(made, int(freed)) if math.isfinite(freed) else made
    return [*more, Allocation(sum(grad.nbytes for grad in grads), "gradients", made)]


def _peak(log: Iterable[Allocation]) -> Counter[str]:
    """The bytes of each part at the moment when their sum is largest."""
    changes = [
        change
        for one in log
        for change in ((one.start, one.size, one.part), (one.stop, -one.size, one.part))
    ]
    held, peak, total, most = Counter[str](), Counter[str](), 0, 0
    for _, size, part in sorted(changes):
        held[part] += size
        if (total := total + size) > most:
            most, peak = total, held.copy()
    return peak
