"""diffusers' denoisers with the one line: training, sampling, and what is stacked on them."""

import copy
import inspect
import warnings
from functools import partial
from unittest import mock

import pytest
import torch
import torch.nn.functional as F
from torch._dynamo.testing import CompileCounterWithBackend
from torch.distributed.fsdp import fully_shard
from torch.distributed.tensor.parallel import parallelize_module

from dtensor_cp import (
    ContextParallel,
    LoadBalancedShard,
    ZigZagShard,
    attention,
    distribute_tensor,
    masks,
)
from dtensor_cp.masks._dense import DenseMask
from dtensor_cp.masks._padding import Padding
from tests.helpers.harness import (
    ProcessTest,
    assert_matches,
    assert_same_gradients,
    on_threads,
    randn,
)
from tests.helpers.models import dense_attention
from tests.helpers.traffic import received  # noqa: F401

diffusers = pytest.importorskip("diffusers")

from diffusers.models import attention_dispatch  # noqa: E402
from diffusers.models.embeddings import get_3d_rotary_pos_embed  # noqa: E402
from diffusers.models.transformers import transformer_wan  # noqa: E402

from tests.helpers import denoiser_cases as cases  # noqa: E402
from tests.helpers.denoiser_cases import BATCH, PATCHES, PROMPT, TEXT, WIDTH, noise  # noqa: E402
from tests.helpers.denoisers import batch_for, compare, flux_pipeline, step, tiny, wan_pipeline  # noqa: E402

WAN, FLUX = "WanTransformer3DModel", "FluxTransformer2DModel"
HUNYUAN, LTX = "HunyuanVideoTransformer3DModel", "LTXVideoTransformer3DModel"
COG, QWEN = "CogVideoXTransformer3DModel", "QwenImageTransformer2DModel"
MOCHI, SD3 = "MochiTransformer3DModel", "SD3Transformer2DModel"
EACH_TOKEN = noise(BATCH, cases.FRAMES * PATCHES).abs()
RESIDUALS = list(noise(2, BATCH, PATCHES, WIDTH))
ROTARY = get_3d_rotary_pos_embed(16, ((0, 0), cases.GRID[1:]), cases.GRID[1:], cases.FRAMES)


def styled(model, mesh, **options):
    return parallelize_module(copy.deepcopy(model), mesh, ContextParallel(strict=True, **options))


@pytest.mark.parametrize(
    ("name", "config", "inputs"),
    [
        *((name, {}, {}) for name in (WAN, HUNYUAN, LTX, COG, MOCHI, FLUX, QWEN, SD3)),
        (WAN, {}, {"timestep": EACH_TOKEN}),
        (
            WAN,
            {"image_dim": WIDTH, "added_kv_proj_dim": WIDTH},
            {
                "encoder_hidden_states_image": PROMPT,
                "encoder_hidden_states": noise(1, 512, WIDTH).expand(BATCH, -1, -1),
            },
        ),
        (HUNYUAN, {"image_condition_type": "token_replace"}, {}),
        (LTX, {}, {"timestep": EACH_TOKEN}),
        (COG, {"use_rotary_positional_embeddings": True}, {"image_rotary_emb": ROTARY}),
        (
            FLUX,
            {},
            {"controlnet_block_samples": RESIDUALS, "controlnet_single_block_samples": RESIDUALS},
        ),
        (QWEN, {"zero_cond_t": True}, {"img_shapes": [[(1, 6, 7), (1, 5, 7)]] * BATCH}),
        (
            SD3,
            {"dual_attention_layers": (0,), "qk_norm": "rms_norm"},
            {"block_controlnet_hidden_states": RESIDUALS},
        ),
    ],
    ids=lambda value: value if isinstance(value, str) else "+".join(value),
)
def test_a_denoiser_is_exact_and_split(name, config, inputs):
    _, share = compare(tiny(name, **config), batch_for(name) | inputs, strict=True)
    # Wan's image-to-video takes exactly 512 tokens of text, which stay whole.
    assert share <= 1.25 / 4 or "image_dim" in config


@pytest.mark.parametrize("name", [WAN, SD3])
def test_fewer_patches_than_ranks(name):
    inputs = batch_for(name)
    latents = inputs["hidden_states"][..., :2, :4]
    inputs["hidden_states"] = latents[:, :, :1] if latents.ndim == 5 else latents
    compare(tiny(name), inputs, world_size=3, strict=True)


def test_joining_text_and_image_moves_nothing_but_keys_and_values(received):  # noqa: F811
    reference, inputs = tiny(FLUX), batch_for(FLUX)

    def run(mesh):
        model = styled(reference, mesh, strategy="sparse", check_ranks=False)
        with received() as count, torch.no_grad():
            model(**inputs)
        return count.bytes

    layers, keys_and_values = 3, 2 * BATCH * (TEXT + PATCHES) * WIDTH * 4
    assert sum(on_threads(3, run)) == layers * keys_and_values * (3 - 1)


@pytest.mark.parametrize(("name", "reads"), [(HUNYUAN, 1), (LTX, 0)])
def test_the_host_reads_a_text_mask_at_most_once(name, reads):
    reference, inputs = tiny(name), batch_for(name)
    reference.enable_gradient_checkpointing()
    with (
        mock.patch.object(DenseMask, "tiles", side_effect=AssertionError),
        mock.patch.object(Padding, "of", wraps=Padding.of) as read,
    ):
        on_threads(2, lambda mesh: step(styled(reference, mesh), inputs))
    assert read.call_count == 2 * reads


def test_lora_with_checkpointing():
    peft = pytest.importorskip("peft")
    model, targets = tiny(WAN), ["to_q", "to_k", "to_v", "to_out.0", "patch_embedding"]
    model.add_adapter(peft.LoraConfig(r=2, target_modules=targets, init_lora_weights=False))
    model.enable_gradient_checkpointing()
    inputs = batch_for(WAN) | {"attention_kwargs": {"scale": 0.5}}
    assert compare(model, inputs, strict=True)[1] <= 1.25 / 4


def test_fused_projections_and_layerwise_casting():
    model = tiny(FLUX)
    model.fuse_qkv_projections()
    compare(model, batch_for(FLUX), world_size=2, strict=True)

    def cast(model):
        model.enable_layerwise_casting(torch.bfloat16, torch.float32)
        return torch.no_grad()(model)(**batch_for(WAN)).sample

    reference = tiny(WAN)
    for out in on_threads(2, lambda mesh: cast(styled(reference, mesh))):
        assert_matches(out, cast(copy.deepcopy(reference)))


@pytest.mark.parametrize("backend", ["flash", "flash_varlen"])
def test_a_backend_that_takes_only_plain_tensors(backend):
    reference, inputs = tiny(QWEN), batch_for(QWEN)
    expected = reference(**inputs).sample
    for block in reference.transformer_blocks:  # set_attention_backend would look for the package
        block.attn.processor._attention_backend = attention_dispatch.AttentionBackendName(backend)
    if backend == "flash":  # it takes no mask
        inputs["encoder_hidden_states_mask"] = None
        expected = tiny(QWEN)(**inputs).sample
    on_threads(2, lambda mesh: assert_matches(styled(reference, mesh)(**inputs).sample, expected))


def test_every_argument_of_every_backend_is_understood():
    from dtensor_cp._integrations.diffusers import _attend

    names = attention_dispatch._AttentionBackendRegistry._supported_arg_names
    assert set().union(*names.values()) <= set(inspect.signature(_attend).parameters)


@pytest.mark.parametrize("is_causal", [False, True])
def test_a_backends_window_and_soft_cap(is_causal):
    tensors, distance = randn(3, 2, 11, 2, 4), torch.arange(11)[:, None] - torch.arange(11)
    seen = (distance <= 3) & (distance >= (0 if is_causal else -1))
    expected, _ = dense_attention(*tensors.transpose(2, 3), seen, modify=torch.tanh)
    model, options = tiny(WAN), {"window_size": (3, 1), "softcap": 1.0}

    def run(mesh):
        styled(model, mesh)  # which routes the backends
        attend = partial(
            attention_dispatch.dispatch_attention_fn,
            *(distribute_tensor(x, mesh, [ZigZagShard(1)]) for x in tensors),
            is_causal=is_causal,
            backend="_flash_3_hub",
        )
        assert_matches(attend(attention_kwargs=options).transpose(1, 2), expected)
        with pytest.raises(NotImplementedError, match="layout of the lse"):
            attend(attention_kwargs={"return_attn_probs": True})

    on_threads(2, run)


def test_a_processor_with_a_neighbourhood_mask():
    mask, tokens = masks.neighborhood(cases.GRID, (3, 3, 3)), cases.FRAMES * PATCHES
    seen = mask(0, 0, torch.arange(tokens)[:, None], torch.arange(tokens))
    reference, inputs = tiny(WAN), batch_for(WAN)

    def with_mask(attend):
        def dispatch(*tensors, **_):
            q, k, v = (x.transpose(1, 2) for x in tensors)
            return (attend if k.size(2) == tokens else attention)(q, k, v).transpose(1, 2)

        return mock.patch.object(transformer_wan, "dispatch_attention_fn", dispatch)

    with with_mask(partial(F.scaled_dot_product_attention, attn_mask=seen)):
        expected = reference(**inputs).sample
    placement = LoadBalancedShard.for_mask(1, mask, tokens, 2)
    with with_mask(partial(attention, mask=mask)):
        for out in on_threads(
            2, lambda mesh: styled(reference, mesh, placement=placement)(**inputs)
        ):
            assert_matches(out.sample, expected)


@pytest.mark.parametrize("name", ["hidden_states", "timestep"])
def test_ranks_that_draw_their_own_noise_are_told(name):
    reference, inputs = tiny(WAN), batch_for(WAN)

    def run(mesh):
        own = noise(*inputs[name].shape, seed=mesh.get_local_rank())
        with pytest.raises((RuntimeError, ValueError), match=f"(?s){name}.*seeded alike"):
            styled(reference, mesh)(**inputs | {name: own})

    on_threads(2, run)


def sample(pipeline, options, steps=2):
    pipeline.set_progress_bar_config(disable=True)
    prompts = {"prompt_embeds": PROMPT[:1], "negative_prompt_embeds": PROMPT[1:]}
    generator = torch.Generator().manual_seed(0)
    return pipeline(
        **prompts, **options, num_inference_steps=steps, generator=generator, output_type="pt"
    )[0]


@pytest.mark.parametrize("build", [wan_pipeline, flux_pipeline])
def test_a_pipeline_gives_the_frames_of_one_device(build):
    reference, options = build()
    pipelines = [copy.deepcopy(reference) for _ in range(3)]
    expected = sample(reference, options)

    def run(mesh):
        pipeline = pipelines[mesh.get_local_rank()]
        parallelize_module(pipeline.transformer, mesh, ContextParallel(strict=True))
        return sample(pipeline, options)

    with warnings.catch_warnings():
        warnings.simplefilter("error")
        results = on_threads(3, run)
    assert expected.std() > 0.01
    for frames in results:
        assert type(frames) is torch.Tensor
        assert_matches(frames, expected)


@pytest.mark.parametrize(
    "build", [pytest.param(wan_pipeline, marks=pytest.mark.slow), flux_pipeline]
)
def test_a_cache_that_skips_blocks(build):
    reference, options = build()
    pipelines = [copy.deepcopy(reference) for _ in range(2)]

    def cached(pipeline):
        pipeline.transformer.enable_cache(diffusers.FirstBlockCacheConfig(threshold=10))
        return sample(pipeline, options, steps=3)

    def run(mesh):
        pipeline = pipelines[mesh.get_local_rank()]
        parallelize_module(pipeline.transformer, mesh, ContextParallel(strict=True))
        return cached(pipeline)

    expected = cached(reference)
    for frames in on_threads(2, run):
        assert_matches(frames, expected)


class TestOnProcesses(ProcessTest):
    world_size = 2

    def check(self, name, change):
        reference, inputs = tiny(name), batch_for(name)
        model = styled(reference, self.mesh)
        change(model)

        def trained(model):
            out = model(**inputs).sample
            F.mse_loss(out, noise(*out.shape)).backward()
            return out

        assert_matches(trained(model), trained(reference))
        assert_same_gradients(model, reference, 1e-6)
        return model, inputs

    def test_fsdp2_with_checkpointing(self):
        def shard(model):
            model.enable_gradient_checkpointing()
            for part in (model.patch_embedding, *model.blocks, model):
                fully_shard(part, mesh=self.mesh)

        self.check(WAN, shard)

    def check_compiled(self, name, method, **options):
        torch.compiler.reset()
        counter = CompileCounterWithBackend("eager")
        model, inputs = self.check(name, lambda m: getattr(m, method)(backend=counter, **options))
        frames = counter.frame_count
        model(**inputs)
        assert 0 < frames == counter.frame_count

    @pytest.mark.slow
    def test_compiled_blocks(self):
        self.check_compiled(WAN, "compile_repeated_blocks", fullgraph=True)

    @pytest.mark.slow
    def test_compiled_joint_blocks(self):
        for name in (FLUX, HUNYUAN, QWEN, LTX):
            self.check_compiled(name, "compile_repeated_blocks", fullgraph=True)

    @pytest.mark.slow
    def test_whole_compiled_models(self):
        for name in (WAN, FLUX, SD3, COG):
            self.check_compiled(name, "compile")

    def test_diffusers_own_context_parallelism_is_refused(self):
        model = styled(tiny(WAN), self.mesh)
        with mock.patch.object(torch.accelerator, "device_count", lambda: 1):  # it divides by that
            model.enable_parallelism(config=diffusers.ContextParallelConfig(ulysses_degree=2))
        with pytest.raises(ValueError, match="Leave out `enable_parallelism`"):
            model(**batch_for(WAN))
