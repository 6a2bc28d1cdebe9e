"""What each transformer of diffusers needs to be tiny, and to be called. Four divides no length."""

from dataclasses import dataclass, field

import torch
from diffusers.models.transformers.transformer_wan_animate_2 import WanAnimate2KVCache

from tests.helpers.harness import randint, randn

BATCH, CHANNELS, WIDTH, TEXT = 2, 4, 32, 5
GRID = FRAMES, ROWS, COLUMNS = 3, 11, 7  # in patches of 2 x 2
PATCHES, STEPS = ROWS * COLUMNS, 89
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
SQUARE = noise(BATCH, CHANNELS, 22, 22)
VIDEO = noise(BATCH, CHANNELS, FRAMES, 2 * ROWS, 2 * COLUMNS)
TOKENS = noise(BATCH, PATCHES, CHANNELS)
VIDEO_TOKENS = noise(BATCH, FRAMES * PATCHES, CHANNELS)
SOUND = noise(BATCH, CHANNELS, STEPS)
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
_COG = {"sample_width": 14, "sample_height": 22, "sample_frames": 9, "max_text_seq_length": TEXT}
_LTX = {"num_frames": FRAMES, "height": ROWS, "width": COLUMNS}
_SHAPES = {"img_shapes": [[(1, ROWS, COLUMNS)]] * BATCH}
_POSITIONS = [torch.arange(size) for size in GRID]
_CROSS = {"in_channels": CHANNELS, "cross_attention_dim": WIDTH}
_JOINT = TEXT + PATCHES
_PACKED = {
    "timestep_indices": (torch.arange(_JOINT) >= TEXT).long(),
    "token_tags": (torch.arange(_JOINT) < TEXT).long(),
    "position_ids": ids(_JOINT),
    "text_indices": torch.arange(TEXT),
}
_ONE_FRAME = [torch.tensor([FRAMES]), *_POSITIONS[1:]]
_LAST = VIDEO[:1].movedim(1, -1)
_ALL = torch.ones(BATCH, STEPS, dtype=torch.bool)

CASES = {
    "AceStepTransformer1DModel": Case(
        noise(BATCH, STEPS, CHANNELS),
        {"in_channels": 2 * CHANNELS, "audio_acoustic_hidden_dim": CHANNELS, "sliding_window": 8},
        {"timestep_r": TIME / 2, "context_latents": noise(BATCH, STEPS, CHANNELS, seed=3)},
    ),
    "AllegroTransformer3DModel": Case(VIDEO),
    "AnyFlowFARTransformer3DModel": Case(
        VIDEO.transpose(1, 2),
        {},
        {"timestep": _BY_FRAME, "r_timestep": _BY_FRAME / 2, "chunk_partition": [1, 2]},
    ),
    "AnyFlowTransformer3DModel": Case(
        VIDEO.transpose(1, 2), {}, {"timestep": _BY_FRAME, "r_timestep": _BY_FRAME / 2}
    ),
    "AuraFlowTransformer2DModel": Case(IMAGE, {"pos_embed_max_size": 144}),
    "BriaFibo2Transformer2DModel": Case(
        IMAGE,
        {
            "injection_layer_ids": (1,),
            "cap_feat_dim": WIDTH,
            "min_num_gist_tokens": 4,
            "max_num_gist_tokens": 8,
            "gist_step": 2,
        },
        {"encoder_hidden_states": noise(BATCH, 2, TEXT, WIDTH)},
    ),
    "BriaFiboTransformer2DModel": Case(
        TOKENS, {}, {"text_encoder_layers": [PROMPT] * 3, "joint_attention_kwargs": {}}
    ),
    "BriaTransformer2DModel": Case(TOKENS),
    "ChromaTransformer2DModel": Case(TOKENS),
    "ChronoEditTransformer3DModel": Case(VIDEO),
    "CogVideoXTransformer3DModel": Case(VIDEO.transpose(1, 2), _COG),
    "CogView3PlusTransformer2DModel": Case(IMAGE),
    "CogView4Transformer2DModel": Case(IMAGE, {"rope_axes_dim": (32, 32)}),
    "ConsisIDTransformer3DModel": Case(VIDEO.transpose(1, 2), _COG),
    "Cosmos3OmniTransformer": Case(
        None,
        {
            "latent_channel": CHANNELS,
            "patch_latent_dim": 4 * CHANNELS,
            "vocab_size": 8,
            "rope_axes_dim": [4, 2, 2],
            "dtype": "float32",
        },
        {
            "input_ids": randint(8, TEXT),
            "text_indexes": torch.arange(TEXT),
            "position_ids": ids(TEXT + FRAMES * PATCHES).T,
            "und_len": TEXT,
            "sequence_length": TEXT + FRAMES * PATCHES,
            "vision_tokens": [VIDEO[:1]],
            "vision_token_shapes": [GRID],
            "vision_sequence_indexes": TEXT + torch.arange(FRAMES * PATCHES),
            "vision_mse_loss_indexes": TEXT + torch.arange(FRAMES * PATCHES),
            "vision_timesteps": torch.full([FRAMES * PATCHES], 300.0),
            "vision_noisy_frame_indexes": [torch.arange(FRAMES)],
        },
    ),
    "CosmosTransformer3DModel": Case(
        VIDEO, {"max_size": (4, 32, 32), "concat_padding_mask": False}, {"fps": 24}
    ),
    "DiTTransformer2DModel": Case(
        SQUARE, {"sample_size": 22}, {"class_labels": torch.tensor([1, 2])}
    ),
    "DreamLiteTransformer2DModel": Case(IMAGE, _CROSS),
    "EasyAnimateTransformer3DModel": Case(VIDEO, _PATCHED),
    "ErnieImageTransformer2DModel": Case(IMAGE, {}, {"text_bth": PROMPT, "text_lens": REAL.sum(1)}),
    "Flux2Transformer2DModel": Case(TOKENS, {}, {**_FOUR_AXES, "guidance": TIME}),
    "Flux3Transformer2DModel": Case(TOKENS, {}, _FOUR_AXES),
    "FluxTransformer2DModel": Case(TOKENS, {"guidance_embeds": True}, {"guidance": TIME}),
    "GlmImageTransformer2DModel": Case(
        IMAGE,
        {"prior_vq_quantizer_codebook_size": 8},
        {
            "prior_token_id": randint(8, BATCH, PATCHES),
            "prior_token_drop": torch.tensor([False, True]),
        },
    ),
    "HeliosTransformer3DModel": Case(VIDEO),
    "HiDreamImageTransformer2DModel": Case(
        SQUARE,
        {
            "patch_size": 2,
            "caption_channels": [WIDTH] * 2,
            "llama_layers": [0, 1, 1],
            "max_resolution": (22, 22),
            "axes_dims_rope": (8, 4, 4),
        },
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
            "latents_history_2x": VIDEO[:, :, :2] / 3,
            "indices_latents_history_2x": torch.arange(4, 6),
            "latents_history_4x": VIDEO[:, :, :1].repeat(1, 1, 4, 1, 1),
            "indices_latents_history_4x": torch.arange(6, 10),
        },
    ),
    "HunyuanVideoTransformer3DModel": Case(VIDEO, {}, {"guidance": TIME}),
    "Ideogram4Transformer2DModel": Case(
        noise(BATCH, _JOINT, CHANNELS),
        {"mrope_section": (4, 2, 2)},
        {
            "encoder_hidden_states": noise(BATCH, _JOINT, WIDTH),
            "position_ids": ids(_JOINT).long().expand(BATCH, -1, -1),
            "segment_ids": torch.ones(BATCH, _JOINT, dtype=torch.int64),
            "indicator": 2 + _PACKED["token_tags"].expand(BATCH, -1),
        },
    ),
    "Ideogram46Transformer2DModel": Case(
        noise(BATCH, _JOINT, CHANNELS),
        {"mrope_section": (4, 2, 2), "ref_in_channels": CHANNELS},
        {
            "reference_hidden_states": noise(BATCH, TEXT + 9, CHANNELS),
            "position_ids": ids(_JOINT).long().expand(BATCH, -1, -1),
            "segment_ids": torch.ones(BATCH, _JOINT, dtype=torch.int64),
            "indicator": torch.tensor([[3] * TEXT + [5] * 9 + [2] * (PATCHES - 9)] * BATCH),
        },
    ),
    "JoyImageEditPlusTransformer3DModel": Case(
        noise(BATCH, PATCHES, CHANNELS, 1, 2, 2), {}, {"shape_list": _SHAPES["img_shapes"]}
    ),
    "JoyImageEditTransformer3DModel": Case(VIDEO),
    "Kandinsky5Transformer3DModel": Case(
        VIDEO.movedim(1, -1),
        {},
        {"visual_rope_pos": _POSITIONS, "text_rope_pos": torch.arange(TEXT)},
    ),
    "Kandinsky6SRTransformer3DModel": Case(
        noise(1, FRAMES, 24, 8, 2 * CHANNELS + 1),
        {"nabla_window": (1, 1, 1)},
        {"timestep": TIME[:1]},
    ),
    "Kandinsky6Transformer3DModel": Case(
        VIDEO.movedim(1, -1),
        {"visual_cond": False},
        {"audio_hidden_states": noise(BATCH, 9, CHANNELS)},
    ),
    "KandinskyS2VTransformer3DModel": Case(
        _LAST,
        {"enable_framepack": False, "audio_inject_layers": (0,)},
        {
            "encoder_hidden_states": PROMPT[:1],
            "audio_hidden_states": noise(1, 9, CHANNELS),
            "reference_hidden_states": _LAST[:, :1] / 2,
            "memory_hidden_states": [_LAST[:, :1] / 3] * 3,
            "timestep": TIME[:1],
            "pooled_projections": PROMPT[:1, 0],
            "visual_rope_pos": _POSITIONS,
            "reference_rope_pos": _ONE_FRAME,
            "memory_rope_pos": [_ONE_FRAME] * 3,
            "text_rope_pos": torch.arange(TEXT),
            "audio_rope_pos": torch.arange(9),
        },
    ),
    "Krea2Transformer2DModel": Case(
        TOKENS,
        {"num_text_layers": 2},
        {
            "encoder_hidden_states": noise(BATCH, TEXT, 2, WIDTH),
            "position_ids": ids(TEXT + PATCHES),
        },
    ),
    "LatteTransformer3DModel": Case(
        VIDEO,
        {
            **_PATCHED,
            **_CROSS,
            "caption_channels": WIDTH,
            "video_length": FRAMES,
            "norm_type": "ada_norm_single",
        },
        {"encoder_attention_mask": None},
    ),
    "LongCatAudioDiTTransformer": Case(
        SOUND.mT, {}, {"attention_mask": torch.ones(BATCH, STEPS, dtype=torch.bool)}
    ),
    "LongCatImageTransformer2DModel": Case(TOKENS),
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
    "LTXVideoTransformer3DModel": Case(VIDEO_TOKENS, {}, _LTX),
    "Lumina2Transformer2DModel": Case(IMAGE),
    "LuminaNextDiT2DModel": Case(
        IMAGE,
        {"num_kv_heads": 2},
        {
            "encoder_mask": REAL,
            "image_rotary_emb": torch.polar(torch.ones(16, 16, 8), noise(16, 16, 8)),
            "cross_attention_kwargs": {},
        },
    ),
    "MiniMaxH3ImageTransformer2DModel": Case(
        noise(BATCH, PATCHES, 4 * CHANNELS),
        {"rope_freq_dim": 2},
        {**_PACKED, "image_indices": torch.arange(TEXT, _JOINT), "pdd_step_index": 0},
    ),
    "MiniMaxH3Transformer3DModel": Case(
        noise(BATCH, PATCHES - 3, 4 * CHANNELS),
        {"rope_freq_dim": 2},
        {
            **_PACKED,
            "audio_hidden_states": noise(BATCH, 3, CHANNELS),
            "audio_indices": torch.arange(TEXT, TEXT + 3),
            "video_indices": torch.arange(TEXT + 3, _JOINT),
        },
    ),
    "MiniMaxMusic3RVQDepthDecoder": Case(
        None, {"max_position_embeddings": 128}, {"inputs_embeds": noise(BATCH, STEPS, WIDTH)}
    ),
    "MiniMaxMusic3Transformer1DModel": Case(
        SOUND, {"rotary_dim": 8}, {"encoder_hidden_states": noise(BATCH, STEPS, 16)}
    ),
    "MochiTransformer3DModel": Case(VIDEO),
    "MotifVideoTransformer3DModel": Case(VIDEO),
    "NucleusMoEImageTransformer2DModel": Case(
        TOKENS, {"num_layers": 5, "mlp_ratio": 8.0, "capacity_factors": 2.0}, _SHAPES
    ),
    "OmniGenTransformer2DModel": Case(
        IMAGE,
        {
            "vocab_size": 8,
            "pad_token_id": 0,
            "rope_scaling": dict.fromkeys(["short_factor", "long_factor"], [1.0] * 8),
        },
        {
            "input_ids": randint(8, BATCH, TEXT),
            "input_img_latents": [],
            "input_image_sizes": {},
            "attention_mask": torch.ones(BATCH, _JOINT + 1, _JOINT + 1).tril(),
            "position_ids": torch.arange(_JOINT + 1).repeat(BATCH, 1),
        },
    ),
    "OvisImageTransformer2DModel": Case(TOKENS),
    "PAN2Transformer3DModel": Case(VIDEO),
    "PixArtTransformer2DModel": Case(IMAGE),
    "PriorTransformer": Case(
        PROMPT[:, 0],
        {},
        {"proj_embedding": PROMPT[:, 1], "encoder_hidden_states": noise(BATCH, 77, WIDTH)},
    ),
    "PRXTransformer2DModel": Case(IMAGE, {"axes_dim": [8, 8]}),
    "QwenImage21Transformer2DModel": Case(
        noise(BATCH, 92, CHANNELS),
        {},
        {
            "img_shapes": [[(1, 46, 2)]] * BATCH,
            "img_mask": (torch.arange(TEXT + 23) >= TEXT).expand(BATCH, -1),
        },
    ),
    "QwenImageTransformer2DModel": Case(TOKENS, {}, _SHAPES),
    "RFD4ProteinaTransformer": Case(
        None,
        {
            **dict.fromkeys(
                ["token_dim", "dim_cond", "pair_repr_dim", "t_emb_dim", "tri_mult_c"], 8
            ),
            "nlayers": 2,
            "nheads": 2,
            "feats_seq": ("xt_bb_ca", "xt_local_latents"),
            "feats_cond_seq": ("time_emb_bb_ca",),
            "feats_pair_repr": ("xt_bb_ca_pair_dists",),
        },
        {
            "bb_ca": noise(BATCH, STEPS, 3),
            "local_latents": SOUND.mT,
            "bb_ca_time": TIME,
            "local_latents_time": TIME,
            "padding_mask": _ALL,
            "conditioning": {"is_in_context_conditioning": ~_ALL, "supports_local_latent": _ALL},
        },
    ),
    "SanaTransformer2DModel": Case(IMAGE, {"patch_size": 2}),
    "SanaVideoTransformer3DModel": Case(VIDEO),
    "SanaWMLTX2RefinerTransformer3DModel": Case(
        VIDEO_TOKENS,
        {},
        {
            "timestep": noise(BATCH, FRAMES * PATCHES).abs(),
            "video_rotary_emb": tuple(noise(2, BATCH, FRAMES * PATCHES, WIDTH)),
        },
    ),
    "SanaWMTransformer3DModel": Case(
        VIDEO[..., :ROWS, :COLUMNS],
        {"softmax_every_n": 2, "use_chunk_plucker_post_attn": False},
        {"timestep": 1000 * _BY_FRAME[:, None], "encoder_hidden_states": PROMPT[:, None]},
    ),
    "SD3Transformer2DModel": Case(IMAGE),
    "SkyReelsV2Transformer3DModel": Case(
        VIDEO, {}, {"timestep": _BY_FRAME, "enable_diffusion_forcing": True}
    ),
    "StableAudio3DiTModel": Case(
        SOUND, {"num_memory_tokens": 4}, {"global_hidden_states": PROMPT[:, 0]}
    ),
    "StableAudioDiTModel": Case(
        SOUND,
        {"time_proj_dim": 8},
        {"global_hidden_states": PROMPT[:, :1], "encoder_attention_mask": None},
    ),
    "T5FilmDecoder": Case(
        None,
        {"input_dims": CHANNELS},
        {
            "encodings_and_masks": [(PROMPT, REAL)],
            "decoder_input_tokens": SOUND.mT,
            "decoder_noise_time": TIME,
        },
    ),
    "Transformer2DModel": Case(IMAGE, _CROSS),
    "TransformerTemporalModel": Case(
        noise(STEPS, CHANNELS, 2, 3),
        {"in_channels": CHANNELS},
        {"num_frames": STEPS, "encoder_hidden_states": None},
    ),
    "WanAnimate2Transformer3DModel": Case(
        list(VIDEO),
        {"in_dim": 2 * CHANNELS, "text_len": TEXT, "use_img_emb": False},
        {
            "encoder_hidden_states": list(PROMPT),
            "condition_latents": list(VIDEO / 2),
            "kv_cache": WanAnimate2KVCache(2),
            "kv_cache_mode": "extract",
            "seq_len": FRAMES * PATCHES,
            "offset_grid_sizes": torch.tensor([GRID]),
        },
    ),
    "WanAnimateTransformer3DModel": Case(
        noise(BATCH, 2 * CHANNELS + 4, FRAMES, 2 * ROWS, 2 * COLUMNS),
        {
            "in_channels": 2 * CHANNELS + 4,
            "image_dim": None,
            "motion_encoder_channel_sizes": {"4": 8, "8": 8},
            **dict.fromkeys(
                [
                    "motion_encoder_size",
                    "motion_style_dim",
                    "motion_encoder_dim",
                    "face_encoder_hidden_dim",
                ],
                8,
            ),
            "motion_dim": 4,
            "inject_face_latents_blocks": 2,
        },
        {"pose_hidden_states": VIDEO[:, :, 1:], "face_pixel_values": noise(BATCH, 3, 8, 8, 8)},
    ),
    "WanTransformer3DModel": Case(VIDEO),
    "WanVACETransformer3DModel": Case(
        VIDEO, {"vace_layers": [0]}, {"control_hidden_states": VIDEO / 2}
    ),
    "ZImageTransformer2DModel": Case(
        None, {}, {"x": list(IMAGE[:, :, None]), "t": TIME, "cap_feats": list(PROMPT)}
    ),
}
