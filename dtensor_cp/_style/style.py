"""The one line."""

import operator
from collections.abc import Mapping, Sequence
from dataclasses import fields
from typing import Any

from torch import nn
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.tensor import Placement, Replicate
from torch.distributed.tensor.parallel import ParallelStyle

from dtensor_cp._gradients import local_outputs
from dtensor_cp._planning.profile import GivenProfile, as_profile
from dtensor_cp._planning.schedules import check_strategy
from dtensor_cp._style.boundary import Boundary
from dtensor_cp._style.callers import model_being_parallelized
from dtensor_cp._style.options import Layouts, Options
from dtensor_cp._style.replicas import LateState, broadcast_state
from dtensor_cp._style.surroundings import Surroundings
from dtensor_cp._style.tensor_parallel import check_tensor_parallel
from dtensor_cp._tensor.context import ranks_of
from dtensor_cp._tensor.placing import check_source_rank
from dtensor_cp.placements import _is_split


class ContextParallel(ParallelStyle):
    """Splits the sequence of a module's main input over the ranks of a 1-D mesh.

    The module is not edited, and sees global shapes. Its other inputs, such as labels, positions
    and masks, stay whole. By default every rank passes the same batch, and gets the single-device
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
    ) -> None:
        super().__init__()
        check_strategy(strategy)
        if placement is not None and not _is_split(placement):
            raise TypeError(
                "placement must be a ZigZagShard, a LoadBalancedShard or a Shard, not "
                f"{placement!r}."
            )
        _check_layouts("input_layouts", input_layouts)
        _check_layouts("output_layouts", output_layouts)
        self._options = Options(
            placement,  # type: ignore[arg-type]
            strategy,
            operator.index(seq_dim),
            input_layouts,
            output_layouts,
            use_local_output,
            as_profile(profile),
            check_ranks,
            strict,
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
            late_state = LateState(module, self.src_data_rank, device_mesh)
        boundary = Boundary(self._options, device_mesh, late_state)
        boundary.install(module)
        if ranks.size > 1 and self._options.use_local_output:
            local_outputs.expect(ranks)
        if ranks.size > 1 and (model := model_being_parallelized()) not in (None, module):
            Surroundings.add(model, boundary, self.src_data_rank)  # type: ignore[arg-type]
        return module

    def __repr__(self) -> str:
        names = (one.name for one in fields(self._options))
        settings = ", ".join(f"{name}={getattr(self._options, name)!r}" for name in names)
        return f"ContextParallel({settings})"


def _check_layouts(name: str, layouts: Any) -> None:
    listed = layouts.values() if isinstance(layouts, Mapping) else layouts
    for layout in listed if isinstance(layouts, (Mapping, Sequence)) else [layouts]:
        if not (layout is None or isinstance(layout, Replicate) or _is_split(layout)):
            raise TypeError(
                f"{name} holds {layout!r}. Use ZigZagShard, LoadBalancedShard, Shard, Replicate or "
                "None: one alone, a tuple of them, or a dict by name."
            )
