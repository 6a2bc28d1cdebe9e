"""What each transformer of diffusers needs to be tiny, and to be called. Four divides no length."""

from dataclasses import dataclass, field

import torch

from tests.helpers.harness import randint, randn

BATCH, CHANNELS, WIDTH, TEXT = 2, 4, 32, 5
GRID = FRAMES, ROWS, COLUMNS = 3, 5, 7  # in patches of 2 x 2
PATCHES = ROWS * COLUMNS
# Each value goes to those of the integer fields that a configuration has.
_FIELDS = {
    1: """num_single_layers num_refiner_layers n_refiner_layers num_mmdit_layers num_text_blocks
        num_single_dit_layers num_audio_blocks perceiver_num_layers num_layerwise_text_blocks
        num_refiner_text_blocks approximator_layers num_key_value_attention_heads""",
    2: """num_layers n_layers num_hidden_layers depth dit_depth num_visual_blocks mmdit_layers
        num_attention_heads num_heads n_heads n_kv_heads dit_heads num_key_value_heads num_kv_heads
        num_cross_attention_heads audio_num_attention_heads text_num_attention_heads norm_num_groups
        text_num_key_value_heads""",
    CHANNELS: """in_channels out_channels in_visual_dim out_visual_dim audio_in_channels io_channels
        audio_out_channels cond_in_channels in_audio_dim out_audio_dim latent_dim vace_in_channels
        out_dim latent_channels num_experts""",
    16: """attention_head_dim head_dim cross_attention_head_dim audio_attention_head_dim d_kv
        linear_head_dim multiple_of condition_dim sample_size""",
    WIDTH: """hidden_size dim model_dim dit_dim embed_dim d_model joint_attention_dim text_dim
        caption_projection_dim cross_attention_dim caption_channels pooled_projection_dim freq_dim
        text_embed_dim time_embed_dim cap_feat_dim text_in_dim in_text_dim in_text_dim2 time_dim
        text_emb_dim text_encoder_dim context_in_dim text_embed_2_dim image_embed_dim dit_text_dim
        cross_attention_dim_t5 audio_cross_attention_dim text_hidden_dim cond_token_dim adaln_dim
        global_cond_dim global_states_input_dim cross_attention_input_dim llm_features_dim
        approximator_hidden_dim time_embed_hidden_dim embedding_dim image_proj_dim adaln_lora_dim
        pos_embed_max_size""",
    48: """ffn_dim ff_dim intermediate_size d_ff ff_inner_dim text_intermediate_size
        moe_intermediate_dim""",
}
SMALL = {name: value for value, names in _FIELDS.items() for name in names.split()}


def noise(*shape, seed=1):
    return randn(*shape, seed=seed, dtype=torch.float32)


def ids(length, axes=3):
    return randint(6, length, axes, seed=length).float()


IMAGE = noise(BATCH, CHANNELS, 2 * ROWS, 2 * COLUMNS)
SQUARE = noise(BATCH, CHANNELS, 14, 14)
VIDEO = noise(BATCH, CHANNELS, FRAMES, 2 * ROWS, 2 * COLUMNS)
TOKENS = noise(BATCH, PATCHES, CHANNELS)
VIDEO_TOKENS = noise(BATCH, FRAMES * PATCHES, CHANNELS)
SOUND = noise(BATCH, CHANNELS, 45)
PROMPT = noise(BATCH, TEXT, WIDTH, seed=2)
REAL = torch.arange(TEXT) < torch.tensor([[TEXT], [3]])
TIME = torch.tensor([0.3, 0.8])
SIZES = torch.tensor([[10.0, 14.0]] * BATCH)


def inputs_by_name():
    """The inputs that mean the same in most models."""
    return {
        "timestep": TIME,
        "encoder_hidden_states": PROMPT,
        "pooled_projections": noise(BATCH, WIDTH),
        **dict.fromkeys(["encoder_attention_mask", "encoder_hidden_states_mask"], REAL),
        **dict.fromkeys(["original_size", "target_size", "crop_coords"], SIZES),
        "img_ids": ids(PATCHES),
        "txt_ids": ids(TEXT),
    }


@dataclass
class Case:
    latents: object = None
    config: dict = field(default_factory=dict)
    inputs: dict = field(default_factory=dict)


_CHANNELS = {"in_channels": CHANNELS, "out_channels": CHANNELS}
_PATCHED = {**_CHANNELS, "patch_size": 2}
_BY_FRAME = TIME[:, None].expand(-1, FRAMES)
_FOUR_AXES = {"img_ids": ids(PATCHES, 4), "txt_ids": ids(TEXT, 4)}
_SECOND_PROMPT = {"encoder_hidden_states_2": PROMPT, "encoder_attention_mask_2": REAL}
_COG = {"sample_width": 14, "sample_height": 10, "sample_frames": 9, "max_text_seq_length": TEXT}
_LTX = {"num_frames": FRAMES, "height": ROWS, "width": COLUMNS}
_SHAPES = {"img_shapes": [[(1, ROWS, COLUMNS)]] * BATCH}
_POSITIONS = [torch.arange(size) for size in GRID]
_CROSS = {"in_channels": CHANNELS, "cross_attention_dim": WIDTH}

CASES = {
    "AceStepTransformer1DModel": Case(
        noise(BATCH, 89, CHANNELS),
        {"in_channels": 2 * CHANNELS, "audio_acoustic_hidden_dim": CHANNELS, "sliding_window": 8},
        {"timestep_r": TIME / 2, "context_latents": noise(BATCH, 89, CHANNELS, seed=3)},
    ),
    "AllegroTransformer3DModel": Case(VIDEO),
    "AnyFlowTransformer3DModel": Case(
        VIDEO.transpose(1, 2), {}, {"timestep": _BY_FRAME, "r_timestep": _BY_FRAME / 2}
    ),
    "AnyFlowFARTransformer3DModel": Case(
        VIDEO.transpose(1, 2), {}, {"timestep": _BY_FRAME, "r_timestep": _BY_FRAME / 2, "chunk_partition": [1, 2]}
    ),
    "AuraFlowTransformer2DModel": Case(IMAGE, {"pos_embed_max_size": 64}),
    "BriaTransformer2DModel": Case(TOKENS),
    "BriaFiboTransformer2DModel": Case(TOKENS, {}, {"text_encoder_layers": [PROMPT] * 3, "joint_attention_kwargs": {}}),
    "BriaFibo2Transformer2DModel": Case(
        IMAGE, {"injection_layer_ids": (1,), "cap_feat_dim": WIDTH, "min_num_gist_tokens": 4, "max_num_gist_tokens": 8, "gist_step": 2}
    ),
    "ChromaTransformer2DModel": Case(TOKENS),
    "ChronoEditTransformer3DModel": Case(VIDEO),
    "CogVideoXTransformer3DModel": Case(VIDEO.transpose(1, 2), _COG),
    "CogView3PlusTransformer2DModel": Case(IMAGE),
    "CogView4Transformer2DModel": Case(IMAGE, {"rope_axes_dim": (32, 32)}),
    "ConsisIDTransformer3DModel": Case(VIDEO.transpose(1, 2), _COG),
    "CosmosTransformer3DModel": Case(
        VIDEO, {"max_size": (4, 32, 32)}, {"padding_mask": torch.ones(1, 1, 10, 14), "fps": 24}
    ),
    "DiTTransformer2DModel": Case(SQUARE, {"sample_size": 14}, {"class_labels": torch.tensor([1, 2])}),
    "DreamLiteTransformer2DModel": Case(IMAGE, _CROSS),
    "EasyAnimateTransformer3DModel": Case(VIDEO, _PATCHED),
    "ErnieImageTransformer2DModel": Case(IMAGE, {}, {"text_bth": PROMPT, "text_lens": REAL.sum(1)}),
    "FluxTransformer2DModel": Case(TOKENS, {"guidance_embeds": True}, {"guidance": TIME}),
    "Flux2Transformer2DModel": Case(TOKENS, {}, {**_FOUR_AXES, "guidance": TIME}),
    "Flux3Transformer2DModel": Case(TOKENS, {}, _FOUR_AXES),
    "GlmImageTransformer2DModel": Case(
        IMAGE,
        {"prior_vq_quantizer_codebook_size": 8},
        {"prior_token_id": randint(8, BATCH, PATCHES), "prior_token_drop": torch.tensor([False, True])},
    ),
    "HeliosTransformer3DModel": Case(VIDEO),
    "HiDreamImageTransformer2DModel": Case(
        SQUARE,
        {"patch_size": 2, "caption_channels": [WIDTH] * 2, "llama_layers": [0, 1, 1], "max_resolution": (14, 14)},
        {
            "timesteps": TIME,
            "encoder_hidden_states_t5": PROMPT,
            "encoder_hidden_states_llama3": noise(2, BATCH, TEXT, WIDTH),
            "pooled_embeds": noise(BATCH, WIDTH),
            "img_ids": None,
        },
    ),
    "HunyuanDiT2DModel": Case(
        IMAGE,
        {"in_channels": CHANNELS, "patch_size": 2, "text_len": TEXT, "text_len_t5": TEXT},
        {
            "text_embedding_mask": REAL,
            "encoder_hidden_states_t5": PROMPT,
            "text_embedding_mask_t5": REAL,
            "image_meta_size": torch.ones(BATCH, 6),
            "style": torch.zeros(BATCH, dtype=torch.int64),
        },
    ),
    "HunyuanImageTransformer2DModel": Case(IMAGE, {"patch_size": (2, 2)}),
    "HunyuanVideoTransformer3DModel": Case(VIDEO, {}, {"guidance": TIME}),
    "HunyuanVideo15Transformer3DModel": Case(
        VIDEO, {"patch_size": 2}, {**_SECOND_PROMPT, "image_embeds": PROMPT}
    ),
    "HunyuanVideoFramepackTransformer3DModel": Case(
        VIDEO,
        {"has_image_proj": True, "has_clean_x_embedder": True},
        {
            "guidance": TIME,
            "image_embeds": PROMPT,
            "indices_latents": torch.arange(FRAMES),
            "latents_clean": VIDEO[:, :, :1] / 2,
            "indices_latents_clean": torch.tensor([3]),
        },
    ),
    "JoyImageEditTransformer3DModel": Case(VIDEO),
    "Kandinsky5Transformer3DModel": Case(
        VIDEO.movedim(1, -1), {}, {"visual_rope_pos": _POSITIONS, "text_rope_pos": torch.arange(TEXT)}
    ),
    "Kandinsky6Transformer3DModel": Case(VIDEO.movedim(1, -1)),
    "Kandinsky6SRTransformer3DModel": Case(VIDEO.movedim(1, -1)),
    "Krea2Transformer2DModel": Case(
        TOKENS,
        {"num_text_layers": 2},
        {"encoder_hidden_states": noise(BATCH, TEXT, 2, WIDTH), "position_ids": ids(TEXT + PATCHES)},
    ),
    "LatteTransformer3DModel": Case(
        VIDEO,
        {**_PATCHED, **_CROSS, "caption_channels": WIDTH, "video_length": FRAMES, "norm_type": "ada_norm_single"},
        {"encoder_attention_mask": None},
    ),
    "LongCatAudioDiTTransformer": Case(SOUND.mT, {}, {"attention_mask": torch.ones(BATCH, 45, dtype=torch.bool)}),
    "LongCatImageTransformer2DModel": Case(TOKENS),
    "LTXVideoTransformer3DModel": Case(VIDEO_TOKENS, {}, _LTX),
    "LTX2VideoTransformer3DModel": Case(
        VIDEO_TOKENS,
        {},
        {
            **_LTX,
            "audio_hidden_states": noise(BATCH, 9, CHANNELS),
            "audio_encoder_hidden_states": PROMPT,
            "audio_num_frames": 9,
        },
    ),
    "Lumina2Transformer2DModel": Case(IMAGE),
    "LuminaNextDiT2DModel": Case(
        IMAGE, {}, {"encoder_mask": REAL, "image_rotary_emb": torch.polar(torch.ones(16, 16, 8), noise(16, 16, 8)), "cross_attention_kwargs": {}}
    ),
    "MiniMaxMusic3Transformer1DModel": Case(SOUND, {"rotary_dim": 8}, {"encoder_hidden_states": noise(BATCH, 45, 16)}),
    "MiniMaxMusic3RVQDepthDecoder": Case(None, {"max_position_embeddings": 64}, {"inputs_embeds": noise(BATCH, 45, WIDTH)}),
    "MochiTransformer3DModel": Case(VIDEO),
    "MotifVideoTransformer3DModel": Case(VIDEO),
    "NucleusMoEImageTransformer2DModel": Case(TOKENS, {}, _SHAPES),
    "OvisImageTransformer2DModel": Case(TOKENS),
    "PAN2Transformer3DModel": Case(VIDEO),
    "PixArtTransformer2DModel": Case(IMAGE),
    "PRXTransformer2DModel": Case(IMAGE, {"axes_dim": [8, 8]}),
    "QwenImageTransformer2DModel": Case(TOKENS, {}, _SHAPES),
    "SanaTransformer2DModel": Case(IMAGE, {"patch_size": 2}),
    "SanaVideoTransformer3DModel": Case(VIDEO),
    "SD3Transformer2DModel": Case(IMAGE),
    "SkyReelsV2Transformer3DModel": Case(VIDEO, {}, {"timestep": _BY_FRAME, "enable_diffusion_forcing": True}),
    "StableAudioDiTModel": Case(
        SOUND, {"time_proj_dim": 8}, {"global_hidden_states": PROMPT[:, :1], "encoder_attention_mask": None}
    ),
    "StableAudio3DiTModel": Case(SOUND, {"num_memory_tokens": 4}, {"global_hidden_states": PROMPT[:, 0]}),
    "Transformer2DModel": Case(IMAGE, _CROSS),
    "TransformerTemporalModel": Case(noise(45, CHANNELS, 2, 3), {"in_channels": CHANNELS}, {"num_frames": 45, "encoder_hidden_states": None}),
    "WanTransformer3DModel": Case(VIDEO),
    "WanVACETransformer3DModel": Case(VIDEO, {"vace_layers": [0]}, {"control_hidden_states": VIDEO / 2}),
    "ZImageTransformer2DModel": Case(
        None, {}, {"x": list(IMAGE[:, :, None]), "t": TIME, "cap_feats": list(PROMPT)}
    ),
}
