"""The forward hooks that `ContextParallel` puts on a module."""

import weakref
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import replace
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from torch.distributed.device_mesh import DeviceMesh

from dtensor_cp import _compat
from dtensor_cp._core.collectives import Split
from dtensor_cp._core.failures import refuse_jit_trace
from dtensor_cp._core.layout import even_layout
from dtensor_cp._core.trees import map_tensors, tensors_in
from dtensor_cp._decode.cache import ShardedKVCache
from dtensor_cp._gradients.local_outputs import InputScale
from dtensor_cp._gradients.local_work import GradKind, mark
from dtensor_cp._ops import encoder
from dtensor_cp._style.agreement import check_call
from dtensor_cp._style.calls import RunningCall, RunningCalls
from dtensor_cp._style.grids import (
    GridOutputs,
    mark_grids,
    mark_per_token_inputs,
    start_tokens,
    takes_grid,
)
from dtensor_cp._style.inputs import Inputs, shard_inputs
from dtensor_cp._style.integration import (
    ForwardCall,
    Integration,
    integrations_for,
    loaded_integrations,
)
from dtensor_cp._style.nesting import enclosing_context, join_call, keep_split, keep_start
from dtensor_cp._style.offloading import offloading_checkpoints
from dtensor_cp._style.options import StyleOptions
from dtensor_cp._style.outputs import OutputLayout, once_each
from dtensor_cp._style.positions import shard_rotary_positions
from dtensor_cp._style.replicas import LateBroadcast, buckets_for
from dtensor_cp._style.saved_hooks import hooks_on_shards
from dtensor_cp._style.tensor_parallel import bridge_tensor_parallel
from dtensor_cp._style.tiled_blocks import tile_blocks
from dtensor_cp._style.towers import mark_towers
from dtensor_cp._tensor.context import Context, LastOpCache, ModuleCall, running, running_context
from dtensor_cp._tensor.grids import GridTensor, TokenStart, settled
from dtensor_cp._tensor.sharded import Sharded, replicate, shard_of, wrap
from dtensor_cp.placements import LoadBalancedShard

# Every rank runs all of so few tokens, since splitting them would move the cached keys.
_MAX_TOKENS_IN_STEP = 32


class Boundary:
    """A styled module's two hooks: one checks and shards its inputs, one places its outputs."""

    def __init__(
        self, options: StyleOptions, mesh: DeviceMesh, late_state: LateBroadcast | None
    ) -> None:
        self._options, self._mesh, self._late_state = options, mesh, late_state
        self._calls, self._last = RunningCalls(), LastOpCache()
        self._prepared: set[type[Integration]] = set()
        self._warned: set[tuple[str, str, int]] = set()
        self._is_generating = False
        self.is_part = False  # of another styled module
        self.enabled = True

    @staticmethod
    def on(module: nn.Module) -> list["Boundary"]:
        """The boundaries that are hooked to ``module`` itself."""
        owners = (getattr(hook, "__self__", None) for hook in _compat.forward_hooks(module))
        return [owner for owner in owners if isinstance(owner, Boundary)]

    @staticmethod
    def within(module: nn.Module) -> list["Boundary"]:
        return list(dict.fromkeys(one for part in module.modules() for one in Boundary.on(part)))

    @staticmethod
    def check_vacant(module: nn.Module) -> None:
        if Boundary.on(module):
            raise ValueError(
                f"{type(module).__name__} is context-parallel already. Apply the style to it once."
            )

    def install(self, module: nn.Module) -> None:
        self.is_part = getattr(module, "_inside_context_parallel", False)
        for inner in Boundary.within(module):
            inner.is_part = True
        for part in module.modules():
            part._inside_context_parallel = True  # type: ignore[assignment]
        self.hook(module)
        shard_rotary_positions(module.modules())
        self._prepare(module)
        encoder.install()  # now, since an encoder packs its input before a styled layer sees it

    def _prepare(self, module: nn.Module) -> None:
        for integration in loaded_integrations():
            if integration not in self._prepared:
                integration.prepare(module)
                self._prepared.add(integration)

    @property
    def is_idle(self) -> bool:
        """Whether it is switched on, and no call is passing through it."""
        return self.enabled and not self._calls

    def hook(self, module: nn.Module) -> list[Any]:
        return [
            module.register_forward_pre_hook(self._enter, with_kwargs=True),
            module.register_forward_hook(self._leave, always_call=True),
        ]

    def for_part(self) -> "Boundary":
        """A boundary like this one, for a part that may also be called from outside the module."""
        part = Boundary(self._options, self._mesh, None)
        part.is_part, part._prepared, part._warned = True, self._prepared, self._warned
        part._is_generating = self._is_generating
        return part

    @contextmanager
    def generating(self) -> Iterator[None]:
        """In the block, inputs and outputs are plain tensors of any length, as in generation."""
        before = options, _ = self._options, self._is_generating
        placement = None if isinstance(options.placement, LoadBalancedShard) else options.placement
        self._options = replace(
            options,
            placement=placement,
            input_layouts=None,
            output_layouts=None,
            use_local_output=False,
        )
        self._is_generating = True
        try:
            yield
        finally:
            self._options, self._is_generating = before

    @torch.compiler.disable
    def _enter(self, module: nn.Module, args: Any, kwargs: Any) -> Any:
        call = self._calls.begin()
        alone = self._mesh.size() == 1
        if not self.enabled or (alone and self._is_generating):
            return None
        refuse_jit_trace()
        self._prepare(module)
        integrations = integrations_for(module)
        inputs, scale = Inputs(module, args, kwargs, integrations), InputScale()
        outer = enclosing_context(inputs, self._options, self._mesh) if self.is_part else None
        if outer is not None:
            return self._enter_part(module, inputs, outer, call)
        # Generation keeps its ranks in step by itself, once they have agreed on the prompt.
        if not self._is_generating:
            self._check(module, inputs, call)
        if self._is_decoding_step(inputs):
            return map_tensors(replicate, inputs.as_call())
        if self._is_generating:
            self._check(module, inputs, call)
        if self._options.use_local_output and not alone:
            inputs.values = map_tensors(once_each(partial(_scaled, scale=scale)), inputs.values)
        is_grid = takes_grid(module, inputs, self._options)
        if is_grid:
            start, hints = start_tokens(inputs, self._options, self._mesh, self._last, call.is_open)
            context, arrival = start.context, None
            split = Split(1, even_layout(0, self._mesh.size()))  # until the tokens begin
        else:
            main, arrival, hints = shard_inputs(
                inputs, self._options, self._mesh, self._last, scale, call.scopes
            )
            context, split = main._context, main._split
            start = TokenStart(context, lambda _: split.layout, call.is_open)
            start.layout(context.length)
        context.warned = self._warned
        if alone:
            inputs.values = map_tensors(once_each(replicate), inputs.values)
        else:
            parts = _compat.modules_within(module)
            if self._late_state is not None:
                self._late_state.broadcast(module, parts)
            bridge_tensor_parallel(module, parts)
            self._save_memory(parts, context, call)
            buckets, layout = buckets_for(module, parts, context), split.layout
            context.call = ModuleCall(
                weakref.ref(module), layout, call.is_running, buckets, is_grid
            )
            call.scopes.enter_context(running(context))
            for tensor in tensors_in(inputs.values):
                if type(tensor) is Tensor:
                    mark(tensor, GradKind.REPLICATED)  # see Note [Local work]
            mark_per_token_inputs(inputs, start)
        call.outputs = outputs = OutputLayout(self._options, context, split, arrival, scale)
        if is_grid:
            mark_grids(inputs, start)
            call.outputs = GridOutputs(start, outputs)
        elif not alone:
            mark_towers(inputs, context, call.is_open)
        if integrations and not alone:
            forward = ForwardCall(hints.named, self._mesh, context.length, hints.document_start())
            for integration in integrations:
                call.scopes.enter_context(integration.forward_context(forward))
        return inputs.as_call()

    def _enter_part(
        self, module: nn.Module, inputs: Inputs, outer: Context, call: RunningCall
    ) -> Any:
        options, scale, start = self._options, InputScale(), None
        main = inputs.main(options.seq_dim)[1]
        if isinstance(main, Sharded) and options.placement is None:
            context, split = keep_split(inputs, main, options), main._split
        elif isinstance(main, GridTensor) and options.placement is None and options.seq_dim == 1:
            context = keep_start(inputs, main, options)
            split = Split(1, even_layout(0, self._mesh.size()))
        else:
            inputs.values = map_tensors(once_each(settled), inputs.values)
            if takes_grid(module, inputs, options):
                start, _ = start_tokens(inputs, options, self._mesh, self._last, call.is_open)
                context, split = start.context, Split(1, even_layout(0, self._mesh.size()))
            else:
                main = shard_inputs(inputs, options, self._mesh, self._last, scale, call.scopes)[0]
                context, split = main._context, main._split
        context.warned = outer.warned
        join_call(context, outer)
        self._save_memory(_compat.modules_within(module), context, call)
        call.outputs = outputs = OutputLayout(options, context, split, None, scale, outer)
        if start is None:
            mark_towers(inputs, context, call.is_open)
        else:
            mark_grids(inputs, start)
            call.outputs = GridOutputs(start, outputs)
        return inputs.as_call()

    def _save_memory(self, parts: list[nn.Module], context: Context, call: RunningCall) -> None:
        sizes = (part.num_embeddings for part in parts if isinstance(part, nn.Embedding))
        context.cache.vocabulary = max([context.cache.vocabulary, *sizes])
        if self._options.tile_tokens is not None:
            tile_blocks(parts)
        call.scopes.enter_context(hooks_on_shards())
        if self._options.offload_checkpoints:
            call.scopes.enter_context(offloading_checkpoints())

    def _check(self, module: nn.Module, inputs: Inputs, call: RunningCall) -> None:
        unlike = check_call(module, inputs.by_name(), self._options, self._mesh, call.scopes)
        inputs.guard(unlike, call.scopes)

    def _is_decoding_step(self, inputs: Inputs) -> bool:
        if self._options.input_layouts is not None:  # ranks' shards may differ in length
            return False
        named, dim = inputs.by_name(), self._options.seq_dim
        continues = any(isinstance(x, ShardedKVCache) and x._is_begun for x in named.values())
        continues |= any(one.continues_cache(named) for one in inputs.integrations)
        return continues and inputs.main(dim)[1].size(dim) <= _MAX_TOKENS_IN_STEP

    @torch.compiler.disable
    def _leave(self, module: nn.Module, args: Any, output: Any) -> Any:
        layout = self._calls.end()
        if self._is_generating and not (self.is_part and running_context()):
            return map_tensors(once_each(lambda x: replicate(settled(x))), output)
        if layout is None or output is None:
            return None
        return layout.apply(map_tensors(once_each(settled), output))


def _scaled(tensor: Tensor, scale: InputScale) -> Tensor:
    if isinstance(tensor, Sharded) and tensor.requires_grad and torch.is_grad_enabled():
        return wrap(scale.apply(shard_of(tensor)), tensor._split, tensor._context)
    return scale.apply(tensor)
