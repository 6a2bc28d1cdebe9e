"""The check, once in each forward pass, that the ranks were given the same call."""

from collections.abc import Mapping
from contextlib import ExitStack
from functools import partial
from types import FunctionType
from typing import Any

import torch
from torch import nn
from torch.distributed.device_mesh import DeviceMesh

from dtensor_cp._checks.generators import global_generators
from dtensor_cp._checks.rank_check import RankCheck
from dtensor_cp._style.hints import leaves
from dtensor_cp._style.options import StyleOptions
from dtensor_cp._tensor.context import ranks_of

_CALLED = "what is called"
_SAME_CALL = (
    "The ranks of a context group split one batch, so each must make the same call on the same "
    "style. If a sampler gives each rank its own batch, wrap the loader in "
    "dtensor_cp.share_batches; if each rank holds a part of the sequence, say so in input_layouts."
)
_SAME_NOISE = " Draw noise and timesteps from a generator that is seeded alike in the group."
_SAME_REPLICATED_INPUTS = (
    "input_layouts does not split it, so it must describe the whole batch and sequence. Pass the "
    "same on every rank. Or make it a tensor with one entry for each of the rank's own rows or "
    "tokens, and name it in input_layouts."
)


def check_call(
    module: nn.Module,
    arguments: Mapping[str, Any],
    options: StyleOptions,
    mesh: DeviceMesh,
    scopes: ExitStack,
) -> dict[str, str]:
    """Raises on every rank if the ranks' calls differ in more than Python numbers.

    Returns how each such number differs, by name. ``scopes`` must stay open for the forward pass.
    """
    if mesh.size() == 1 or not options.check_ranks:
        return {}
    device = torch.device(mesh.device_type)
    autocast = torch.is_autocast_enabled(device.type) and torch.get_autocast_dtype(device.type)
    modes = {"training mode": module.training, "autocast": autocast}
    checked = RankCheck({_CALLED: "a styled module", **options.as_texts, **modes})
    for name, value in arguments.items():
        checked.add(name, value, compares_sizes=options.input_layouts is None)
    for name, value in leaves("", arguments):
        if "mask" in name and isinstance(value, FunctionType | partial):
            checked.add_mask(name, value)
    is_denoiser = any(name.startswith("timestep") for name in arguments)
    share_randomness(mesh, scopes, checked, _SAME_CALL + _SAME_NOISE * is_denoiser)
    return checked.unlike_numbers


def share_randomness(
    mesh: DeviceMesh, scopes: ExitStack, checked: RankCheck | None = None, cure: str = _SAME_CALL
) -> None:
    """Gives the ranks the same random numbers until ``scopes`` close, and compares ``checked``."""
    checked = checked or RankCheck({_CALLED: "the model around the styled modules"})
    device = torch.device(mesh.device_type)
    generators = global_generators(device)
    states = [generator.digest() if generator else 0 for generator in generators]
    everyone = checked.check(ranks_of(mesh), device, cure, states, scopes)
    for generator, digests in zip(generators, zip(*everyone, strict=True), strict=True):
        if generator and len(set(digests)) > 1:  # see Note [Common randomness]
            scopes.enter_context(generator.seeded(digests[0]))


def check_replicated_inputs(
    arguments: Mapping[str, Any], options: StyleOptions, mesh: DeviceMesh, scopes: ExitStack
) -> dict[str, str]:
    """Compares the sizes and values that `check_call` must skip under ``input_layouts``."""
    checked = RankCheck()
    if options.check_ranks and options.input_layouts is not None and mesh.size() > 1:
        for name, value in arguments.items():
            checked.add(name, value)
        checked.check(
            ranks_of(mesh), torch.device(mesh.device_type), _SAME_REPLICATED_INPUTS, (), scopes
        )
    return checked.unlike_numbers
