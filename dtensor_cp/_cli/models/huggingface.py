"""Finds, checks and loads a Hugging Face model, running none of its code and unpickling nothing."""

import json
import os
from collections.abc import Iterator
from contextlib import contextmanager
from functools import partial
from pathlib import Path
from typing import Any

from dtensor_cp._cli.flags import UserError, first_line

_WEIGHTS, _INDEX = "model.safetensors", "model.safetensors.index.json"


def require_transformers() -> Any:
    try:
        import transformers
    except ImportError:
        raise UserError(
            '--model needs Transformers. In the checkout, run: pip install ".[transformers]"'
        ) from None
    transformers.logging.set_verbosity_error()
    return transformers


@contextmanager
def _loading(what: str, cure: str) -> Iterator[None]:
    """Raises a `UserError` in place of any error, as bad files cause many kinds."""
    try:
        yield
    except Exception as error:
        raise UserError(f"cannot load {what}: {first_line(error)}. {cure}") from None


def read_config(name: str) -> Any:
    transformers = require_transformers()
    if os.path.isdir(name):
        if not Path(name, "config.json").is_file():
            raise UserError(f"{name!r} has no config.json. Give a folder from save_pretrained().")
    elif not name or os.path.exists(name) or os.path.isabs(name) or name.startswith("."):
        raise UserError(f"{name!r} is not a folder. Give a model's folder or its name on the Hub.")
    cure = "Give the Hub name or folder of a model that Transformers has the code for."
    with _loading(f"the model {name!r}", cure):
        config = transformers.AutoConfig.from_pretrained(name, trust_remote_code=False)
    if type(config) not in transformers.MODEL_FOR_CAUSAL_LM_MAPPING or config.is_encoder_decoder:
        raise UserError(
            f"{name!r} is a {config.model_type} model. Give a causal language model instead."
        )
    if getattr(config, "quantization_config", None):
        raise UserError(f"{name!r} is quantized, and the demo trains in fp32. Give its original.")
    return config


def position_limit(config: Any) -> int | None:
    for key in ("max_position_embeddings", "max_seq_len"):
        limit = getattr(config.get_text_config(), key, None)
        if isinstance(limit, int) and limit > 0:
            return limit
    return None


def tokenize(name: str, config: Any, text: str, length: int) -> list[int]:
    """The text's first ``length`` tokens, or all if it has fewer."""
    transformers, cure = require_transformers(), "Save the model's own tokenizer beside it."
    with _loading(f"the tokenizer of {name!r}", cure):
        tokenizer = transformers.AutoTokenizer.from_pretrained(name, trust_remote_code=False)
        tokens: list[int] = tokenizer(text)["input_ids"][:length]
    # Where its files are missing, Transformers makes up a tokenizer without a vocabulary.
    if set(tokens) <= set(tokenizer.all_special_ids):
        raise UserError(f"the tokenizer of {name!r} knows nothing in the text. {cure}")
    if max(tokens) >= getattr(config.get_text_config(), "vocab_size", float("inf")):
        raise UserError(f"the tokenizer of {name!r} has tokens that the model lacks. {cure}")
    return tokens


def text_of(name: str, tokens: list[int]) -> str:
    tokenizer = require_transformers().AutoTokenizer.from_pretrained(name, trust_remote_code=False)
    return tokenizer.decode(tokens)


def fetch_weights(name: str, config: Any) -> str:
    """The model's folder: downloaded here, once, rather than by each rank."""
    from huggingface_hub import snapshot_download

    with _loading(f"the weights of {name!r}", "Check the model's files and the connection."):
        patterns = ["config.json", _INDEX, "model*.safetensors"]
        folder = name if os.path.isdir(name) else snapshot_download(name, allow_patterns=patterns)
        # The config and the index can each point the loader to a file of another format.
        files = [getattr(config, "transformers_weights", None) or _WEIGHTS]
        if files == [_INDEX] or (files == [_WEIGHTS] and Path(folder, _INDEX).is_file()):
            files = list(json.loads(Path(folder, _INDEX).read_bytes())["weight_map"].values())
    if not all(file.endswith(".safetensors") and Path(folder, file).is_file() for file in files):
        raise UserError(
            f"{name!r} lacks its weights as safetensors, and pickled ones are never loaded. "
            "Save it again with save_pretrained()."
        )
    if Path(folder, "adapter_config.json").exists():
        raise UserError(f"{name!r} holds an adapter. Merge it into its base model first.")
    return folder


def trainer(folder: str, tokens: Any) -> Any:
    """A `Trainer` of the model in fp32."""
    transformers = require_transformers()
    transformers.logging.disable_progress_bar()
    load = partial(
        transformers.AutoModelForCausalLM.from_pretrained,
        dtype="float32",
        use_safetensors=True,
        trust_remote_code=False,
    )
    with _loading(f"the weights in {folder!r}", "Download or save the model again."):
        try:  # named, because a config may ask for a kernel from the Hub, which is code
            model = load(folder, attn_implementation="sdpa")
        except ValueError:  # some architectures have no SDPA path
            model = load(folder, attn_implementation="eager")
    return language_trainer(model, tokens)


def language_trainer(model: Any, tokens: Any) -> Any:
    """A `Trainer` on the loss that a causal language model computes."""
    from dtensor_cp._cli.models.trainer import Trainer

    def loss(model: Any, **inputs: Any) -> Any:
        return model(input_ids=tokens, labels=tokens, use_cache=False, **inputs).loss

    return Trainer(model, loss, learning_rate=1e-3)  # pretrained weights need small steps


def has_dropout(model: Any) -> bool:
    settings = model.config.get_text_config().to_dict()
    return any("drop" in key and isinstance(p, float) and p > 0 for key, p in settings.items())
