"""Reads a Hugging Face ``config.json`` as plain JSON."""

import json
import os
from dataclasses import dataclass
from typing import Any

from dtensor_cp._core.files import shown
from dtensor_cp.replay._tracing.model import Model

EXACT = ("llama", "mistral", "mixtral", "qwen2", "qwen3")  # the families that `Model` describes
DTYPES = ("bfloat16", "float16", "float32", "float64")
MAX_LAYERS, MAX_SIZE = 4096, 2**30
_LARGEST_FILE = 2**24
_SIZES = {
    "layers": ("num_hidden_layers", "n_layer", "n_layers"),
    "hidden": ("hidden_size", "n_embd", "d_model"),
    "heads": ("num_attention_heads", "n_head", "n_heads"),
    "kv_heads": ("num_key_value_heads", "num_kv_heads"),
    "head_dim": ("head_dim",),
    "intermediate": ("moe_intermediate_size", "intermediate_size", "n_inner", "ffn_dim"),
    "vocab": ("vocab_size",),
    "experts": ("num_local_experts", "num_experts"),
    "active_experts": ("num_experts_per_tok",),
}
_REQUIRED = ("layers", "hidden", "heads", "vocab")
# Every so many layers, one has no window, in configs from before ``layer_types``.
_PERIODS = {"gemma2": 2, "gemma3_text": 6, "cohere2": 4, "gpt_oss": 2}
# The family; the MLP's size, layers, hidden size, heads, KV heads, head size, vocabulary; if tied.
BUILT_IN = {
    "llama-3.2-1b": ("llama", 8192, 16, 2048, 32, 8, 64, 128256, True),
    "llama-3.2-3b": ("llama", 8192, 28, 3072, 24, 8, 128, 128256, True),
    "llama-3-8b": ("llama", 14336, 32, 4096, 32, 8, 128, 128256, False),
    "llama-3-70b": ("llama", 28672, 80, 8192, 64, 8, 128, 128256, False),
    "mistral-7b": ("mistral", 14336, 32, 4096, 32, 8, 128, 32768, False),
    "qwen2.5-7b": ("qwen2", 18944, 28, 3584, 28, 4, 128, 152064, False),
    "qwen3-8b": ("qwen3", 12288, 36, 4096, 32, 8, 128, 151936, False),
    "qwen3-32b": ("qwen3", 25600, 64, 5120, 64, 8, 128, 151936, False),
}


@dataclass(frozen=True)
class Config:
    fields: dict[str, Any]  # for `Model`; those that follow from others may be missing
    windows: list[int | None]  # for each layer
    dtype: str | None = None
    warning: str = ""
    document: dict[str, Any] | None = None  # of the language model alone


def read(path: str) -> Config:
    """The model's shape, from the ``config.json`` at ``path`` or in that folder."""
    path = os.path.join(path, "config.json") if os.path.isdir(path) else path
    with open(path, "rb") as file:
        text = file.read(_LARGEST_FILE)
    try:
        return _config(json.loads(text))
    except (ValueError, RecursionError) as error:
        raise ValueError(
            f"{shown(path)} is not a usable config.json: {error}. Give the shape by flags instead."
        ) from None


def built_in(name: str) -> Config:
    family, *sizes, tied = BUILT_IN[name]
    keys = (keys[0] for name, keys in _SIZES.items() if name != "intermediate")
    document = dict(zip(("intermediate_size", *keys), sizes, strict=False))
    more = {"model_type": family, "tie_word_embeddings": tied, "sliding_window": None}
    return _config(document | more)


def _config(document: Any) -> Config:
    if not isinstance(document, dict):
        raise ValueError("it is not a JSON object")
    own = document
    if isinstance(inner := document.get("text_config"), dict):
        document, own = document | inner, inner
    if document.get("kv_lora_rank") or document.get("is_encoder_decoder"):
        raise ValueError("latent attention and encoder-decoders cannot be described")
    found = {name: _size(document, *keys) for name, keys in _SIZES.items()}
    fields: dict[str, Any] = {name: size for name, size in found.items() if size}
    for name in (*_REQUIRED, *["active_experts"] * ("experts" in fields)):
        if name not in fields:
            raise ValueError(f"it lacks {_SIZES[name][0]}")
    if fields["layers"] > MAX_LAYERS:
        raise ValueError(f"the limit is {MAX_LAYERS:,} layers")
    family = str(document.get("model_type", "llama"))
    fields.setdefault("kv_heads", 1 if document.get("multi_query") else fields["heads"])
    fields["tied"] = bool(document.get("tie_word_embeddings", family not in EXACT))
    fields["head_norms"] = family.startswith("qwen3")
    fields["biased"] = (
        *["q", "k", "v"] * (family == "qwen2"),
        *["q", "k", "v", "o"] * bool(document.get("attention_bias")),
        *["gate", "up", "down"] * bool(document.get("mlp_bias")),
    )
    dtype = document.get("dtype") or document.get("torch_dtype")
    warning = (
        f"a {family[:40]!r} model is taken to have layers like Llama's. Its attention traffic is "
        "that of its heads, but gradient sizes and times are approximate."
    )
    windows = _windows(document, family, fields["layers"])
    dtype = dtype if dtype in DTYPES else None
    return Config(fields, windows, dtype, warning * (family not in EXACT), own)


def size_fields(model: Model, document: dict[str, Any]) -> dict[str, int]:
    """The entries with which ``document`` describes ``model``, whose sizes flags may have set."""
    given = _config(document).fields
    return {
        next((key for key in keys if document.get(key) is not None), keys[0]): size
        for name, keys in _SIZES.items()
        if (size := getattr(model, name)) != given.get(name, 0)
        and (name in given or name in ("kv_heads", "head_dim") or "intermediate_size" in document)
    }


def _size(document: dict[str, Any], *keys: str) -> int | None:
    for key in keys:
        if (value := document.get(key)) is not None:
            if type(value) not in (int, float) or not 0 <= value <= MAX_SIZE or value % 1:
                raise ValueError(f"{key} must be a whole number from 0 to {MAX_SIZE:,}")
            return int(value)
    return None


def _windows(document: dict[str, Any], family: str, layers: int) -> list[int | None]:
    is_used = document.get("use_sliding_window", not family.startswith("qwen"))
    size = (_size(document, "sliding_window") or None) if is_used else None
    if (kinds := document.get("layer_types")) is not None:
        if not isinstance(kinds, list) or len(kinds) != layers:
            raise ValueError("layer_types must have an entry for each layer")
        if any(kind not in ("full_attention", "sliding_attention") for kind in kinds):
            raise ValueError("layer_types has layers with neither full nor sliding attention")
        return [size if kind == "sliding_attention" else None for kind in kinds]
    if family in _PERIODS:
        period = _size(document, "sliding_window_pattern") or _PERIODS[family]
        return [size if (layer + 1) % period else None for layer in range(layers)]
    first = _size(document, "max_window_layers") or 0
    return [size if layer >= first else None for layer in range(layers)]
