"""When some inputs are each rank's own, checks that the others are the same on every rank."""

from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.tensor import DTensor
from torch.nn.attention.flex_attention import BlockMask

from dtensor_cp._collectives import gather_integers
from dtensor_cp._planning.plan import Plan
from dtensor_cp._random import derive_seed
from dtensor_cp._style.hints import leaves
from dtensor_cp._tensor.context import ranks_of
from dtensor_cp._tensor.sharded import Sharded
from dtensor_cp.masks._builtin import Builtin
from dtensor_cp.masks._convert import as_mask

_CHUNK_BYTES = 2**22
_GOLDEN = 0x1E3779B97F4A7C15


def check_whole_inputs_agree(arguments: Mapping[str, Any], mesh: DeviceMesh) -> None:
    if mesh.size() == 1:
        return
    own = [derive_seed(*_facts(value)) for value in arguments.values()]
    first, *others = gather_integers(own, ranks_of(mesh), torch.device(mesh.device_type))
    for rank, digests in enumerate(others, start=1):
        for name, expected, digest in zip(arguments, first, digests, strict=True):
            if digest != expected:
                raise ValueError(
                    f"{name} differs between ranks 0 and {rank}, but input_layouts does not split "
                    "it, so it must describe the whole batch and sequence. Pass the same on every "
                    "rank. Or make it a tensor with one entry for each of the rank's own rows or "
                    "tokens, and name it in input_layouts."
                )


def _facts(argument: Any) -> list[Any]:
    facts: list[Any] = []
    for _, value in leaves("", argument):
        if isinstance(value, Plan):
            facts += [value.placement, _facts(value.mask)]
        elif isinstance(value, BlockMask):
            captured = as_mask(value, *value.seq_lengths).tensors
            facts.append(_facts([value.to_dense(), *captured]))
        elif isinstance(value, Builtin):
            facts.append(value)
        elif isinstance(value, Tensor) and not isinstance(value, (Sharded, DTensor)):
            facts += [value.shape, _checksums(value)]
    return facts


def _checksums(tensor: Tensor) -> list[int]:
    if tensor.is_meta or tensor.layout != torch.strided or not tensor.numel():
        return []
    flat = tensor.detach().resolve_conj().flatten().clone(memory_format=torch.contiguous_format)
    chunks = flat.view(torch.uint8).split(_CHUNK_BYTES)
    return torch.stack([_weighted_sum(chunk) for chunk in chunks]).tolist()


def _weighted_sum(data: Tensor) -> Tensor:
    """Each place has a scrambled odd weight, so that moving bytes about shows. It wraps around."""
    weights = torch.arange(1, len(data) + 1, device=data.device) * _GOLDEN
    return (((weights ^ (weights >> 29)) * _GOLDEN | 1) * data).sum()
