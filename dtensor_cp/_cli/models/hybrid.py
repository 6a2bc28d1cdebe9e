"""A small random Qwen3.5: three layers of the gated delta rule to one of attention."""

from torch import Tensor

from dtensor_cp._cli.models.huggingface import language_trainer, require_transformers
from dtensor_cp._cli.models.trainer import Trainer


def trainer(tokens: Tensor) -> Trainer:
    transformers = require_transformers()
    config = transformers.AutoConfig.for_model(
        "qwen3_5_text",
        vocab_size=256,
        hidden_size=256,
        intermediate_size=768,
        num_hidden_layers=4,
        num_attention_heads=4,
        num_key_value_heads=2,
        head_dim=64,
        linear_num_key_heads=4,
        linear_num_value_heads=8,
        linear_key_head_dim=64,
        linear_value_head_dim=64,
    )
    return language_trainer(transformers.AutoModelForCausalLM.from_config(config), tokens)
