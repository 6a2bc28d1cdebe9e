"""A small random Wan, which learns to predict the flow from a video's latents to noise."""

import math
import warnings
from dataclasses import replace
from typing import Any
from unittest import mock

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.distributed.device_mesh import DeviceMesh, init_device_mesh
from torch.nn.parallel import DistributedDataParallel

from dtensor_cp._cli.flags import UserError
from dtensor_cp._cli.models.trainer import Trainer

_CHANNELS, _TEXT, _WIDTH, _SIDE = 16, 64, 256, 16


def _diffusers() -> Any:
    try:
        import diffusers
    except ImportError:
        raise UserError("--model video needs diffusers. Run: pip install diffusers") from None
    diffusers.logging.set_verbosity_error()
    return diffusers


def trainer(tokens: Tensor) -> Trainer:
    """The video has a patch for each of ``tokens``, and at most 16 by 16 in a frame."""
    rows = math.gcd(tokens.numel(), _SIDE)
    columns = math.gcd(tokens.numel() // rows, _SIDE)
    frames = tokens.numel() // (rows * columns)
    model = _diffusers().WanTransformer3DModel(
        num_attention_heads=8,
        attention_head_dim=64,
        text_dim=_WIDTH,
        ffn_dim=1024,
        num_layers=2,
        rope_max_seq_len=max(frames, _SIDE),
    )
    latents, noise = torch.randn(2, 1, _CHANNELS, frames, 2 * rows, 2 * columns).to(tokens.device)
    text, timestep = torch.randn(1, _TEXT, _WIDTH).to(tokens.device), tokens.new_tensor([500])
    noisy, flow = (latents + noise) / 2, noise - latents

    def loss(model: nn.Module) -> Tensor:
        dtype = next(model.parameters()).dtype
        (predicted,) = model(noisy.to(dtype), timestep, text.to(dtype), return_dict=False)
        return F.mse_loss(predicted.float(), flow)

    return Trainer(model, loss, learning_rate=1e-2, peers={"diffusers, ulysses": _by_diffusers})


def _by_diffusers(single: Trainer, mesh: DeviceMesh) -> Trainer:
    """diffusers' own context parallelism. It leaves partial gradients, which DDP averages."""
    warnings.filterwarnings("ignore", category=FutureWarning, module="diffusers")
    own, size = single.copy(), mesh.size()
    grid = init_device_mesh(mesh.device_type, (1, size), mesh_dim_names=("ring", "ulysses"))
    config = _diffusers().ContextParallelConfig(ulysses_degree=size, mesh=grid)
    devices = max(torch.accelerator.device_count(), 1)  # it divides by their number
    with mock.patch.object(torch.accelerator, "device_count", lambda: devices):
        own.model.enable_parallelism(config=config)  # type: ignore[operator]
    model = DistributedDataParallel(own.model, broadcast_buffers=False)
    return replace(own, model=model, loss=lambda model: size * single.loss(model))
