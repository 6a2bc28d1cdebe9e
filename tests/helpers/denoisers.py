"""A tiny configuration and a batch for each transformer of diffusers, and how it fares sharded."""

import copy
import inspect
import warnings
from unittest import mock

import diffusers.models.transformers
import torch
import torch.nn.functional as F
from diffusers.models.embeddings import LabelEmbedding
from diffusers.models.modeling_utils import ModelMixin
from torch.distributed.tensor.parallel import parallelize_module
from torch.nn.attention import flex_attention

from dtensor_cp import ContextParallel, GatherWarning
from dtensor_cp._core.trees import tensors_in
from tests.helpers.denoiser_cases import BATCH, CASES, PATCHES, PROMPT, SMALL, inputs_by_name
from tests.helpers.harness import assert_matches, assert_same_gradients, on_threads, randn, whole
from tests.helpers.work import LinearWork

CLASSES = {
    name: kind
    for name, kind in sorted(vars(diffusers.models.transformers).items())
    if inspect.isclass(kind) and issubclass(kind, ModelMixin)
}


def _shrunk(name, default):
    if type(default) is float and "dropout" in name:
        return 0.0
    if isinstance(default, (list, tuple)) and ("axes_dim" in name or "rope" in name):
        sizes = {2: (8, 8), 3: (4, 6, 6), 4: (4, 4, 4, 4)}[len(default)]
        return type(default)(sizes) if type(default[0]) is int else default
    return SMALL.get(name, default) if type(default) is int else default


def tiny(name, **options):
    """The model in training mode. No weight is zero, so that every layer counts."""
    parameters = list(inspect.signature(CLASSES[name].__init__).parameters.values())[1:]
    config = {p.name: _shrunk(p.name, p.default) for p in parameters if p.default is not p.empty}
    config |= {**CASES[name].config, **options}
    torch.manual_seed(0)
    with mock.patch.object(torch, "empty", torch.zeros):  # some leave weights to a checkpoint
        model = CLASSES[name](**config).float().train()
    for part in model.modules():
        if isinstance(part, LabelEmbedding):  # threaded ranks share a generator
            part.dropout_prob = 0
    with torch.no_grad():
        for parameter in model.parameters():
            if not parameter.any():
                parameter.normal_(std=0.1)
    return model


def batch_for(name):
    case, usual = CASES[name], inputs_by_name()
    wanted = inspect.signature(CLASSES[name].forward).parameters
    inputs = {key: value for key, value in usual.items() if key in wanted}
    inputs |= {"hidden_states": case.latents} if "hidden_states" in wanted else {}
    return copy.deepcopy(inputs | case.inputs)


def step(model, inputs):
    """The outputs, and the linear layers' work. It leaves gradients."""
    with LinearWork(model) as work:
        outputs = [x for x in tensors_in(model(**copy.deepcopy(inputs))) if x.is_floating_point()]
    sum((x * randn(*x.shape, dtype=x.dtype)).sum() for x in outputs).backward()
    return outputs, work


def _flex_by_sdpa(query, key, value, block_mask, scale, **_):
    """flex_attention has no backward on a CPU."""
    (rows, keys), lengths = block_mask.BLOCK_SIZE, (query.size(2), key.size(2))
    blocks = block_mask.to_dense().bool().repeat_interleave(rows, 2).repeat_interleave(keys, 3)
    seen = flex_attention.create_mask(block_mask.mask_mod, *query.shape[:2], *lengths, "cpu")
    seen = seen & blocks[..., : lengths[0], : lengths[1]]
    return F.scaled_dot_product_attention(query, key, value, seen, scale=scale)


def compare(reference, inputs, world_size=4, strict=False):
    """Asserts that outputs and gradients are those of one device.

    Returns the ops that gather, and the busiest rank's share of the work on long sequences.
    """
    models = [copy.deepcopy(reference) for _ in range(world_size)]
    with mock.patch.object(flex_attention, "flex_attention", _flex_by_sdpa):
        expected, whole_work = step(reference, inputs)
    gradients = [p.grad.flatten() for p in reference.parameters() if p.grad is not None]
    largest = float(torch.cat(gradients).abs().max())
    assert 0 < largest < float("inf")

    def run(mesh):
        style = ContextParallel(strict=strict)
        outputs, work = step(parallelize_module(models[mesh.get_local_rank()], mesh, style), inputs)
        for output, wanted in zip([whole(x) for x in outputs], expected, strict=True):
            assert_matches(output, wanted)
        assert_same_gradients(models[mesh.get_local_rank()], reference, 1e-5 * largest)
        return work.share_of(whole_work, min(BATCH * PATCHES, max(whole_work.rows.values())))

    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always", GatherWarning)
        share = max(on_threads(world_size, run))
    gathers = {str(w.message).split()[0] for w in caught if w.category is GatherWarning}
    return sorted(gathers), share


def wan_pipeline():
    transformer = tiny("WanTransformer3DModel").eval()
    statistics = {"latents_mean": [0.0] * 4, "latents_std": [1.0] * 4}
    vae = diffusers.AutoencoderKLWan(
        base_dim=3, z_dim=4, dim_mult=[1] * 4, num_res_blocks=1, **statistics
    )
    scheduler = diffusers.UniPCMultistepScheduler(
        prediction_type="flow_prediction", use_flow_sigmas=True
    )
    pipeline = diffusers.WanPipeline(None, None, vae, scheduler, transformer)
    return pipeline, {"height": 16, "width": 80, "num_frames": 5, "guidance_scale": 3.0}


def flux_pipeline():
    transformer = tiny("FluxTransformer2DModel").eval()
    sizes = {"block_out_channels": (4,), "latent_channels": 1, "norm_num_groups": 1}
    vae = diffusers.AutoencoderKL(**sizes, shift_factor=0.1)
    scheduler = diffusers.FlowMatchEulerDiscreteScheduler()
    pipeline = diffusers.FluxPipeline(scheduler, vae, None, None, None, None, transformer)
    pooled = {"pooled_prompt_embeds": PROMPT[:1, 0], "negative_pooled_prompt_embeds": PROMPT[1:, 0]}
    return pipeline, {"height": 10, "width": 14, "true_cfg_scale": 2.0, **pooled}
