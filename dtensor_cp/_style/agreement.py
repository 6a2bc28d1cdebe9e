"""The check, once in each forward pass, that the ranks were given the same call.

Note [Common randomness]
Every rank runs the ops on whole tensors, so those must draw the same numbers. The check carries a
digest of each rank's generators. If they differ, all take a seed from rank 0's for the length of
the forward pass. A checkpoint saves and restores those states like any others.
"""

from collections.abc import Iterator, Mapping
from contextlib import AbstractContextManager, contextmanager, nullcontext
from typing import Any

import torch
from torch import nn
from torch.distributed.device_mesh import DeviceMesh

from dtensor_cp._random import default_generator, derive_seed
from dtensor_cp._style.options import Options
from dtensor_cp._tensor.agreement import Facts, checksum
from dtensor_cp._tensor.context import ranks_of

_SAME_CALL = (
    "The ranks of a context group split one batch, so each must make the same call on the same "
    "style. If a sampler gives each rank its own batch, wrap the loader in "
    "dtensor_cp.share_batches; if each rank holds a part of the sequence, say so in input_layouts."
)
_SAME_WHOLE_INPUTS = (
    "input_layouts does not split it, so it must describe the whole batch and sequence. Pass the "
    "same on every rank. Or make it a tensor with one entry for each of the rank's own rows or "
    "tokens, and name it in input_layouts."
)


def check_call(
    module: nn.Module, arguments: Mapping[str, Any], options: Options, mesh: DeviceMesh
) -> AbstractContextManager[None]:
    """Raises on every rank if they differ. The forward pass should run in the returned block."""
    if mesh.size() == 1 or not options.check_ranks:
        return nullcontext()
    device = torch.device(mesh.device_type)
    autocast = torch.is_autocast_enabled(device.type) and torch.get_autocast_dtype(device.type)
    facts = Facts({**options.as_facts, "training mode": module.training, "autocast": autocast})
    for name, value in arguments.items():
        facts.add(name, value, whole=options.input_layouts is None)
    generators = list({default_generator(torch.device("cpu")), default_generator(device)})
    state = derive_seed(sorted(checksum(generator.get_state()) for generator in generators))
    (first,), *others = facts.check(ranks_of(mesh), device, _SAME_CALL, [state])
    return (
        nullcontext() if all(other == [first] for other in others) else _seeded(generators, first)
    )


def check_whole_inputs(arguments: Mapping[str, Any], options: Options, mesh: DeviceMesh) -> None:
    """What `check_call` left out under ``input_layouts``, now that the shards are known."""
    if options.check_ranks and options.input_layouts is not None and mesh.size() > 1:
        facts = Facts()
        for name, value in arguments.items():
            facts.add(name, value)
        facts.check(ranks_of(mesh), torch.device(mesh.device_type), _SAME_WHOLE_INPUTS)


@contextmanager
def _seeded(generators: list[torch.Generator], seed: int) -> Iterator[None]:
    """Each rank gets its own states back: one draw further on if the block drew, else untouched."""
    own = [generator.get_state() for generator in generators]
    common = [generator.manual_seed(seed).get_state() for generator in generators]
    try:
        yield
    finally:
        for generator, before, start in zip(generators, own, common, strict=True):
            was_used = not torch.equal(generator.get_state(), start)
            generator.set_state(before)
            if was_used:
                torch.rand((), generator=generator, device=generator.device)
