"""A tiny random configuration and a batch for any Transformers family, and how it fares sharded."""

import copy
import dataclasses
import warnings

import torch
import transformers
from torch.distributed.tensor import DTensor
from torch.distributed.tensor.parallel import parallelize_module

from dtensor_cp import ContextParallel, GatherWarning
from tests.helpers.harness import assert_matches, assert_same_gradients, on_threads, randint, randn

LENGTH, VOCABULARY, IMAGE = 23, 64, 32
IMAGE_TOKEN = VOCABULARY - 1
# Each value goes to those of the fields that a configuration has.
_FIELDS = {
    VOCABULARY: "vocab_size decoder_vocab_size src_vocab_size tgt_vocab_size vocab_size_per_layer_input",
    32: """hidden_size d_model n_embd dim emb_dim embed_dim embedding_size word_embed_proj_dim
        image_size lru_width attention_hidden_size output_hidden_size pooler_hidden_size
        projection_dim input_embedding_size output_embedding_size embedding_dim mamba_d_ssm
        true_hidden_size""",
    48: """intermediate_size ffn_dim d_ff n_inner dff encoder_ffn_dim decoder_ffn_dim hidden_dim
        ffn_hidden_size intermediate_size_mlp dense_intermediate_size d_inner""",
    16: """moe_intermediate_size shared_expert_intermediate_size shared_intermediate_size
        moe_shared_expert_intermediate_size expert_ffn_hidden_size kv_lora_rank q_lora_rank
        num_conv_pos_embeddings num_mel_bins mamba_head_dim mamba_d_head""",
    9: "sliding_window attention_chunk_size attention_window_size",
    8: """head_dim d_kv kv_channels v_head_dim qk_nope_head_dim qk_rope_head_dim patch_size
        linear_key_head_dim linear_value_head_dim mamba_d_state state_size ssm_state_size chunk_size
        mamba_chunk_size hidden_size_per_layer_input global_head_dim d_head""",
    4: """num_attention_heads n_head n_heads num_heads encoder_attention_heads attention_heads
        decoder_attention_heads num_experts num_local_experts n_routed_experts moe_num_experts
        linear_num_value_heads mamba_n_heads mamba_num_heads rotary_dim num_conv_pos_embedding_groups
        num_encoder_attention_heads num_decoder_attention_heads""",
    2: """num_hidden_layers n_layer n_layers num_layers encoder_layers decoder_layers eos_token_id
        num_decoder_layers num_encoder_layers num_key_value_heads num_experts_per_tok moe_topk moe_k
        linear_num_key_heads n_group""",
    1: "bos_token_id decoder_start_token_id topk_group first_k_dense_replace n_groups",
    0: "pad_token_id num_kv_shared_layers",
}
_SMALL = {name: value for value, names in _FIELDS.items() for name in names.split()}
_LAYER_LISTS = ("layer_types", "mlp_layer_types", "layers_block_type")


def shrunk(default):
    """The arguments that make a small configuration of the class of ``default``."""
    fields = {field.name: vars(default).get(field.name) for field in dataclasses.fields(default)}
    options = {}
    for name, value in fields.items():
        if isinstance(value, transformers.PreTrainedConfig):
            options[name] = type(value)(**shrunk(value))
        elif type(value) is float and any(word in name for word in ("drop", "jitter")):
            options[name] = 0.0
        elif name == "apply_spec_augment":
            options[name] = False
        elif name in _SMALL and type(value) is int and (value or "token" in name):
            options[name] = _SMALL[name]
        elif (
            name in _LAYER_LISTS
            and value
            and not isinstance(getattr(type(default), name), property)
        ):
            options[name] = (list(dict.fromkeys(value)) * 2)[:2]
    if "kv_lora_rank" in fields and "num_key_value_heads" in options:
        options["num_key_value_heads"] = _SMALL["num_attention_heads"]
    if "conv_dim" in fields and isinstance(fields["conv_dim"], (list, tuple)):
        options["conv_dim"] = [16] * len(fields["conv_dim"])
    return options


_T5 = {"decoder_start_token_id": 0}
_STAGES = {"hidden_sizes": [16, 32], "depths": [1, 1], "num_stages": 2}
_STAGES |= {"num_groups": 4, "groups_width": 8}
_SWIN = {"patch_size": 4, "depths": [2, 2], "num_heads": [2, 2], "window_size": 2}
_SHARED_EXPERT = {"n_routed_experts": 4, "num_experts_per_tok": 2, "n_shared_experts": 1}
_HEADS = {"head_dim": 8}
# What some families need beyond that.
OPTIONS = {
    **dict.fromkeys(["t5", "switch_transformers"], _T5),
    **dict.fromkeys(["resnet", "regnet", "bit", "convnext", "convnextv2"], _STAGES),
    **dict.fromkeys(["swin", "swinv2", "donut-swin"], _SWIN),
    **dict.fromkeys(["deepseek_v2", "dots1"], _SHARED_EXPERT),
    **dict.fromkeys(["hunyuan_v1_dense", "hunyuan_v1_moe", "ministral"], _HEADS),
    "longt5": {**_T5, "local_radius": 3},
    "dbrx": {
        "attn_config": {"kv_n_heads": 2, "rope_theta": 1e4, "clip_qkv": 8.0},
        "ffn_config": {"hidden_size": 32, "ffn_hidden_size": 16, "moe_top_k": 2},
    },
    "esm": {"vocab_size": VOCABULARY, "pad_token_id": 0, "token_dropout": False},
    "falcon_h1": {"mamba_d_head": 8},
    "gpt_neo": {"attention_types": [[["global", "local"], 1]], "window_size": 9},
    "lfm2": {"layer_types": ["conv", "full_attention"]},
    "lfm2_moe": {"layer_types": ["conv", "full_attention"], "num_dense_layers": 1},
    "mamba2": {"head_dim": 16},
    "mobilebert": {"embedding_size": 16, "intra_bottleneck_size": 16, "true_hidden_size": 16},
    "nemotron": {"num_key_value_heads": 2},
    "reformer": {
        "axial_pos_embds": False,
        "attn_layers": ["local"] * 2,
        "local_attn_chunk_length": 32,
    },
    "xmod": {"default_language": "en_XX"},
    "recurrent_gemma": {"num_hidden_layers": 3},
    "speech_to_text": {"input_feat_per_channel": 16, "conv_channels": 32},
    "wav2vec2-bert": {"vocab_size": VOCABULARY, "feature_projection_input_dim": 16},
    "wav2vec2-conformer": {"vocab_size": VOCABULARY},
    "data2vec-audio": {"conv_pos_kernel_size": 3, "mask_time_prob": 0.0},
    "gemma3": {"image_token_index": IMAGE_TOKEN, "mm_tokens_per_image": 16},
    "llava": {"image_token_index": IMAGE_TOKEN},
    "paligemma": {"image_token_index": IMAGE_TOKEN},
    "whisper": {"max_source_positions": 20},
}


def tiny(family, task="CausalLM", loading=None, **options):
    default = transformers.AutoConfig.for_model(family)
    config = type(default)(**{**shrunk(default), **OPTIONS.get(family, {}), **options})
    return built(config, task, loading)


def built(config, task, loading=None):
    auto = getattr(transformers, f"AutoModelFor{task}")
    with torch.device("meta"):
        size = auto.from_config(copy.deepcopy(config)).num_parameters()
    assert size < 15e6, f"{config.model_type} still has {size} parameters"
    torch.manual_seed(0)
    return auto.from_config(config, **loading or {}).float().train()


def batch_for(model, task, length=LENGTH, padding="right"):
    """Two rows. ``padding`` says on which side the second is padded, if at all."""
    ids = randint(VOCABULARY - 4, 2, length) + 3
    mask = torch.ones_like(ids)
    mask[1, 2 * length // 3 :] = padding is None
    mask = mask.flip(1) if padding == "left" else mask
    text = {"input_ids": ids * mask, "attention_mask": mask}
    labels, classes = ids.where(mask > 0, -100), torch.tensor([1, 0])
    pixels = randn(2, 3, IMAGE, IMAGE).float()
    if task in ("CausalLM", "MaskedLM"):
        is_routed = hasattr(model.config, "router_aux_loss_coef")
        text |= {"output_router_logits": True} if is_routed else {}
        return {**text, "labels": labels, "use_cache": False}
    if task == "ImageTextToText":
        text["input_ids"][0, 2:18] = IMAGE_TOKEN  # one for each patch
        kinds = (text["input_ids"] == IMAGE_TOKEN).long()
        text |= {} if model.config.model_type == "llava" else {"token_type_ids": kinds}
        return {**text, "pixel_values": pixels[:1], "labels": labels}
    if task == "Seq2SeqLM":
        return {**text, "labels": ids[:, :7].clone()}
    if task == "ImageClassification":
        return {"pixel_values": pixels, "labels": classes}
    labels = classes if task == "AudioClassification" else ids[:, :3].clone()
    if model.main_input_name == "input_values":
        return {"input_values": randn(2, 4000).float(), "labels": labels}
    frames = randn(2, 40, 16).float()
    is_transposed = model.config.model_type == "whisper"
    return {"input_features": frames.mT if is_transposed else frames, "labels": labels}


def compare(reference, inputs, world_size=3, plan=None, watch=None):
    """Asserts that the results are those of one device. Returns the ops that gather.

    ``watch(model)`` is called on the first rank, before the forward pass.
    """
    models = [copy.deepcopy(reference) for _ in range(world_size)]
    expected = reference(**copy.deepcopy(inputs))
    expected.loss.backward()
    grads = [p.grad.flatten() for p in reference.parameters() if p.grad is not None]
    largest = float(torch.cat(grads).abs().max())
    if watch is not None:
        watch(models[0])

    def run(mesh):
        model = parallelize_module(models[mesh.get_local_rank()], mesh, plan or ContextParallel())
        out = model(**copy.deepcopy(inputs))
        out.loss.backward()
        assert_matches(out.loss, expected.loss)
        assert_matches(out.logits, expected.logits)
        if isinstance(expected.get("aux_loss"), torch.Tensor):
            assert_matches(out.aux_loss, expected.aux_loss)
        assert_same_gradients(model, reference, 1e-5 * largest)
        for buffer, wanted in zip(model.buffers(), reference.buffers(), strict=True):
            assert_matches(buffer, wanted)

    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always", GatherWarning)
        on_threads(world_size, run)
    return sorted({str(w.message).split()[0] for w in caught if w.category is GatherWarning})


def survey(model, inputs, world_size=3, plan=None):
    """The ops that gather, and whether "all", "some" or "none" of the linear layers run on shards."""
    sharded = set()

    def note(layer, args, output):
        if args[0].shape[:-1].numel() > 2:  # more than a pooled row for each sample
            sharded.add(isinstance(args[0], DTensor) or isinstance(output, DTensor))

    def watch(model):
        for part in model.modules():
            if isinstance(part, (torch.nn.Linear, transformers.Conv1D)):
                part.register_forward_hook(note)

    gathers = compare(model, inputs, world_size, plan, watch)
    return gathers, "none" if True not in sharded else "some" if False in sharded else "all"
