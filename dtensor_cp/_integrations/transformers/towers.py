"""Hooks for the further sequences of a model: packed images, and an encoder's decoder."""

import inspect
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from torch.distributed.tensor import Shard
from torch.utils.hooks import RemovableHandle
from transformers import PreTrainedModel

from dtensor_cp._integrations.transformers.arguments import (
    HookArguments,
    any_sharded,
    names_in,
    parameters_of,
)
from dtensor_cp._integrations.transformers.attention_functions import PACKING, PackedCall
from dtensor_cp._style.towers import packed_layout
from dtensor_cp._tensor.context import inherited
from dtensor_cp._tensor.grids import GridTensor, Origin, as_grid
from dtensor_cp._tensor.placing import placed
from dtensor_cp._tensor.sharded import Sharded
from dtensor_cp._tensor.views import resplit
from dtensor_cp.placements import ZigZagShard

_LOOP = {"ALL_ATTENTION_FUNCTIONS", "split", "tolist", "zip"}  # names that the loop uses


def hook(part: nn.Module) -> None:
    """Adds the hooks that ``part`` needs. To add them again changes nothing."""
    names = parameters_of(part)
    if is_packed_tower(part):
        hook_packed_tower(part)
    elif "cu_seqlens" in names and _loops_over_documents(part):
        part.register_forward_pre_hook(partial(_join_documents, names), with_kwargs=True)
        part.register_forward_hook(partial(_check_joined, names), with_kwargs=True)
    elif isinstance(part, PreTrainedModel) and {"input_ids", "encoder_hidden_states"} <= {*names}:
        part.register_forward_pre_hook(partial(_shard_targets, names), with_kwargs=True)


def hook_packed_tower(tower: nn.Module) -> RemovableHandle:
    hook = partial(_balance_images, parameters_of(tower))
    return tower.register_forward_pre_hook(hook, with_kwargs=True)


def encoders_of(model: Any) -> list[nn.Module]:
    """The encoder or the vision towers, which ``generate`` calls by itself."""
    kinds = [None] if model.config.is_encoder_decoder else ["image", "video"]
    found = dict.fromkeys(model.get_encoder(modality=kind) for kind in kinds)
    return [
        part
        for part in found
        if isinstance(part, PreTrainedModel)
        and part not in (model, model.base_model)
        and "flash" not in part.config._attn_implementation
    ]


def is_packed_tower(module: nn.Module) -> bool:
    """Whether it takes the patches of all images as one sequence, and their grids' sizes."""
    return isinstance(module, PreTrainedModel) and "grid_thw" in parameters_of(module)[1:]


@torch.compiler.disable
def _balance_images(names: list[str], tower: Any, args: Any, kwargs: Any) -> Any:
    given = HookArguments(names, args, kwargs)
    patches, sizes = given.get(names[0]), given.get("grid_thw")
    if not (isinstance(patches, GridTensor) and type(sizes) is Tensor and sizes.shape[1:] == (3,)):
        return None
    start = patches._origin.start
    lengths = [height * width for frames, height, width in sizes.tolist() for _ in range(frames)]
    merged = getattr(tower.config, "spatial_merge_size", None)
    unit = merged**2 if type(merged) is int and merged > 0 else 1
    if (total := sum(lengths)) not in patches.shape[:2] or any(n % unit for n in lengths):
        return None
    start.batch, start.layouts[total] = None, packed_layout(lengths, unit, start.context.ranks.size)
    start.context.placement = Shard(0)
    # A table of positions is then looked up only for the rank's own patches.
    return given.replaced(grid_thw=as_grid(sizes, Origin(start, entries=total)))


def _loops_over_documents(module: nn.Module) -> bool:
    """Whether it splits q, k and v at ``cu_seqlens``, to call an attention function for each."""
    forward = inspect.unwrap(type(module).forward)
    is_stock = forward.__module__.startswith("transformers.models.")
    takes_options = forward.__code__.co_flags & inspect.CO_VARKEYWORDS
    return bool(is_stock and takes_options and names_in(forward.__code__) >= _LOOP)


def _join_documents(names: list[str], module: Any, args: Any, kwargs: Any) -> Any:
    """Turns the loop into one call with a mask. A tower may have thousands of windows."""
    given = HookArguments(names, args, kwargs)
    x = given.get(names[0])
    return _joined(given, module, x) if any_sharded(x) else None


@torch.compiler.disable
def _joined(given: HookArguments, module: Any, x: Any) -> Any:
    ends = given.get("cu_seqlens")
    if not isinstance(ends, Tensor) or "flash" in module.config._attn_implementation:
        return None
    if given.get(PACKING) or given.get("output_attentions") or module.config.output_attentions:
        return None
    packing = PackedCall(_lengths(ends, x), ends)
    whole = torch.tensor([0, sum(packing.lengths)], dtype=ends.dtype, device="cpu")
    return given.replaced(cu_seqlens=whole, **{PACKING: packing})


def _lengths(ends: Tensor, x: Any) -> list[int]:
    """The host waits to read them, so the layers of a call share one reading."""
    call = x._context.call if isinstance(x, Sharded) else None
    known = {} if call is None else call.lengths
    if id(ends) not in known:
        known[id(ends)] = ends.diff().tolist(), ends  # while it is held, no other gets its id
    return known[id(ends)][0]


def _check_joined(names: list[str], module: Any, args: Any, kwargs: Any, output: Any) -> Any:
    """Runs the loop after all, if the layer did not hand the packing to its attention function."""
    packing = kwargs.get(PACKING)
    if packing is None or packing.is_applied:
        return None
    options = {name: value for name, value in kwargs.items() if name != PACKING}
    args, kwargs = HookArguments(names, args, options).replaced(cu_seqlens=packing.ends)
    return module.forward(*args, **kwargs)


def _shard_targets(names: list[str], decoder: nn.Module, args: Any, kwargs: Any) -> Any:
    """Splits a decoder's own sequence, which the model may just have made from the labels."""
    given = HookArguments(names, args, kwargs)
    return _sharded_targets(given) if any_sharded(given.get("encoder_hidden_states")) else None


@torch.compiler.disable
def _sharded_targets(given: HookArguments) -> Any:
    source = given.get("encoder_hidden_states")
    name = "inputs_embeds" if given.get("input_ids") is None else "input_ids"
    x = given.get(name)
    if not (isinstance(source, Sharded) and source._context.call and type(x) is Tensor):
        return None
    if x.ndim != 2 + (name == "inputs_embeds") or given.has_cached_tokens():
        return None
    split, fresh = placed(ZigZagShard(1), x.shape, source.device_mesh)
    return given.replaced(**{name: resplit(x, split, inherited(split, fresh, source._context))})
