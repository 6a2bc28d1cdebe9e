"""`ContextParallel`, the style that splits a module's sequence, and `no_context_parallel`."""

import operator
import traceback
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import fields
from typing import Any

import torch
from torch import nn
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.tensor import Placement, Replicate
from torch.distributed.tensor.parallel import ParallelStyle, parallelize_module

from dtensor_cp import _compat
from dtensor_cp._gradients import local_outputs
from dtensor_cp._planning.profile import GivenProfile, as_profile
from dtensor_cp._planning.schedules import check_strategy
from dtensor_cp._style.agreement import share_randomness
from dtensor_cp._style.boundary import Boundary
from dtensor_cp._style.calls import RunningCalls
from dtensor_cp._style.options import Layouts, StyleOptions
from dtensor_cp._style.replicas import LateBroadcast, broadcast_state
from dtensor_cp._style.tensor_parallel import check_tensor_parallel
from dtensor_cp._tensor.context import ranks_of
from dtensor_cp._tensor.placing import check_source_rank
from dtensor_cp.placements import _is_split


class ContextParallel(ParallelStyle):
    """Splits the sequence of a module's main input over the ranks of a 1-D mesh.

    The module is not edited, and sees global shapes. Its other inputs, such as labels, positions
    and masks, stay plain. By default every rank passes the same batch, and gets the single-device
    loss and gradients; outputs that run along the sequence are sharded DTensors.

    Keyword Args:
        placement: How to split the sequence. By default, each batch is balanced by what the call
            shows: a `Plan`, a mask, ``position_ids`` that restart, cumulative lengths, a padding
            mask, or a window in the model's config. A sequence that arrives sharded stays as it
            is, and local outputs with no layout of their own are ``ZigZagShard(seq_dim)``.
        strategy: How attention exchanges tokens: ``"auto"``, ``"sparse"``, ``"ring"``,
            ``"all_gather"``, ``"ulysses"``, ``"hybrid"`` or ``"hybrid:N"``. See `attention`.
        seq_dim: The sequence dimension of the main input.
        input_layouts: Says that inputs arrive as local shards, and how they are split. A single
            placement describes the main input, and the others that have its size there. A tuple
            describes the inputs by position and a dict by name; None or ``Replicate()`` is whole.
        output_layouts: The placement to return outputs in. A single one applies to every sharded
            output, a tuple goes by position and a dict by name; None leaves an output as it is.
        use_local_output: Return plain local tensors instead of DTensors. If one of them is a
            shard, each rank's loss is taken as its own: inputs get the gradient of the sum of the
            ranks' losses, and parameters that of their mean, as under DDP. If the shards are
            joined again for a shared loss, all get the single-device gradients.
        profile: A `Profile`, or the path of one: the speeds from which ``"auto"`` chooses.
        check_ranks: Check in each forward pass that all ranks make the same call, and give them
            common random numbers if they were seeded differently. It takes one small collective,
            which the host waits for.
        strict: Raise a RuntimeError instead of a `GatherWarning` where an op, or the module's own
            ``full_tensor`` or ``redistribute``, would gather the whole sequence.
        recurrence: How linear attention and state-space layers are split: ``"heads"`` trades tokens
            for heads, ``"state"`` passes their state between ranks, and ``"auto"`` chooses.
        tile_tokens: Run each MLP and norm on at most this many of a rank's tokens at a time, and
            recompute them in backward. A block that does not treat each token alone runs whole.
        offload_checkpoints: Keep the inputs of the module's activation checkpoints in pinned host
            memory until backward needs them. The copies overlap with compute.

    Example::

        parallelize_module(model, mesh, ContextParallel())
        out = model(input_ids=ids, labels=ids)  # the same batch on every rank
        out.loss.backward()
    """

    def __init__(
        self,
        *,
        placement: Placement | None = None,
        strategy: str = "auto",
        seq_dim: int = 1,
        input_layouts: Layouts = None,
        output_layouts: Layouts = None,
        use_local_output: bool = False,
        profile: GivenProfile = None,
        check_ranks: bool = True,
        strict: bool = False,
        recurrence: str = "auto",
        tile_tokens: int | None = None,
        offload_checkpoints: bool = False,
    ) -> None:
        super().__init__()
        check_strategy(strategy)
        if recurrence not in ("auto", "heads", "state"):
            raise ValueError(f'recurrence must be "auto", "heads" or "state", not {recurrence!r}.')
        if placement is not None and not _is_split(placement):
            raise TypeError(
                "placement must be a ZigZagShard, a LoadBalancedShard or a Shard, not "
                f"{placement!r}."
            )
        if tile_tokens is not None and (type(tile_tokens) is not int or tile_tokens < 1):
            raise ValueError(
                f"tile_tokens must be a number of tokens, as 8192, or None, not {tile_tokens!r}."
            )
        _check_layouts("input_layouts", input_layouts)
        _check_layouts("output_layouts", output_layouts)
        self._options = StyleOptions(
            placement,  # type: ignore[arg-type]
            strategy,
            operator.index(seq_dim),
            input_layouts,
            output_layouts,
            use_local_output,
            as_profile(profile),
            check_ranks,
            strict,
            recurrence,
            tile_tokens,
            offload_checkpoints,
        )

    def _apply(self, module: nn.Module, device_mesh: DeviceMesh) -> nn.Module:
        ranks = ranks_of(device_mesh)
        self._options.check_world_size(ranks.size)
        Boundary.check_vacant(module)
        if ranks.size > 1:
            check_tensor_parallel(module)
        late_state = None
        if self.src_data_rank is not None:
            check_source_rank(self.src_data_rank, ranks)
            broadcast_state(module, self.src_data_rank, ranks, device_mesh)
            late_state = LateBroadcast(module, self.src_data_rank, device_mesh)
        boundary = Boundary(self._options, device_mesh, late_state)
        boundary.install(module)
        if ranks.size > 1 and self._options.use_local_output:
            local_outputs.expect(ranks)
        model = _model_being_parallelized()
        if ranks.size > 1 and model not in (None, module) and not boundary.is_part:
            _EnclosingModel.add(model, boundary, self.src_data_rank)  # type: ignore[arg-type]
        return module

    def __repr__(self) -> str:
        names = (one.name for one in fields(self._options))
        settings = ", ".join(f"{name}={getattr(self._options, name)!r}" for name in names)
        return f"ContextParallel({settings})"


@contextmanager
def no_context_parallel(module: nn.Module) -> Iterator[None]:
    """Runs ``module`` as if `ContextParallel` had not been applied to it or to its submodules.

    Inputs and outputs are plain tensors, and the style starts no collective. So the ranks may
    pass different batches, or one rank may run alone. Gradients are each rank's own.

    If a checkpoint wraps a styled module, run backward in the block too: it calls the module again.

    Args:
        module: The styled module, or one around it, such as its DDP wrapper.

    Example::

        with no_context_parallel(model):
            if rank == 0:
                print(model.generate(prompt))
    """
    boundaries = Boundary.within(module)
    if not boundaries:
        raise ValueError(
            f"Neither {type(module).__name__} nor any of its submodules is context-parallel. Pass "
            "the module that ContextParallel was applied to, or one around it."
        )
    before = [boundary.enabled for boundary in boundaries]
    for boundary in boundaries:
        boundary.enabled = False
    try:
        yield
    finally:
        for boundary, enabled in zip(boundaries, before, strict=True):
            boundary.enabled = enabled


def _check_layouts(name: str, layouts: Any) -> None:
    listed = layouts.values() if isinstance(layouts, Mapping) else layouts
    for layout in listed if isinstance(layouts, (Mapping, Sequence)) else [layouts]:
        if not (layout is None or isinstance(layout, Replicate) or _is_split(layout)):
            raise TypeError(
                f"{name} holds {layout!r}. Use ZigZagShard, LoadBalancedShard, Shard, Replicate or "
                "None: one alone, a tuple of them, or a dict by name."
            )


def _model_being_parallelized() -> nn.Module | None:
    """What the user gave `parallelize_module`, which tells a style of nothing but its own part."""
    frames = [f for f, _ in traceback.walk_stack(None) if f.f_code is parallelize_module.__code__]
    return frames[-1].f_locals.get("module") if frames else None


class _EnclosingModel:
    """Hooks on the model around the styled parts, if `parallelize_module` got a dict of them.

    Every rank runs its other layers on replicated tensors. So they need the same weights and
    random numbers, as inside a styled module.
    """

    def __init__(self, model: nn.Module, mesh: DeviceMesh, source: int | None) -> None:
        self._mesh, self._calls = mesh, RunningCalls()
        self._boundaries: list[Boundary] = []
        self._state = (
            None if source is None else LateBroadcast(model, source, mesh, is_styled=False)
        )
        model.register_forward_pre_hook(self._enter)
        model.register_forward_hook(self._leave, always_call=True)

    @staticmethod
    def add(model: nn.Module, boundary: Boundary, source: int | None) -> None:
        owners = (getattr(hook, "__self__", None) for hook in _compat.forward_hooks(model))
        known = next((owner for owner in owners if isinstance(owner, _EnclosingModel)), None)
        (known or _EnclosingModel(model, boundary._mesh, source))._boundaries.append(boundary)

    @torch.compiler.disable
    def _enter(self, model: nn.Module, args: Any) -> None:
        call = self._calls.begin()
        if not all(map(self._passes_replicated_tensors, self._boundaries)):
            return
        if self._state is not None:
            self._state.broadcast(model, _compat.modules_within(model))
        if all(one._options.check_ranks and not one._is_generating for one in self._boundaries):
            share_randomness(self._mesh, call.scopes)

    def _passes_replicated_tensors(self, boundary: Boundary) -> bool:
        """Beside local shards, a layer may need weights and random numbers of the rank's own."""
        options = boundary._options
        is_local = options.input_layouts is not None or options.use_local_output
        return boundary.enabled and boundary._mesh == self._mesh and not is_local

    @torch.compiler.disable
    def _leave(self, model: nn.Module, args: Any, output: Any) -> None:
        self._calls.end()
