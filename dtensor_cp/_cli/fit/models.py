"""The model of a step, on the meta device: Transformers' own for a config, or else ours."""

from collections.abc import Callable
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from dtensor_cp._cli.fit.decoder import LlamaLike
from dtensor_cp.masks import causal
from dtensor_cp.masks._builtin import Builtin
from dtensor_cp.replay._tracing import config
from dtensor_cp.replay._tracing.setup import Setup

# A file must not choose code to run, or kernels to download.
_IGNORED = ("_", "auto_map", "quantization", "attn_implementation", "experts_implementation")


class BlankModel(NamedTuple):
    module: nn.Module
    layers: nn.ModuleList
    loss: Callable[[Tensor], Tensor]  # of ids


def blank_model(setup: Setup) -> BlankModel:
    with torch.device("meta"):
        if setup.config is not None:
            return _of_transformers(setup, setup.config)
        if setup.model.experts:
            raise NotImplementedError("a model with experts needs Transformers")
        model = LlamaLike(setup.model)
    loss = partial(model, masks=setup.masks, checkpointing=setup.checkpointing)
    return BlankModel(model, model.layers, loss)


def _of_transformers(setup: Setup, document: dict[str, Any]) -> BlankModel:
    import transformers

    fields = {key: value for key, value in document.items() if not key.startswith(_IGNORED)}
    fields |= config.size_fields(setup.model, fields)
    if kinds := fields.get("layer_types"):
        fields["layer_types"] = [kinds[i % len(kinds)] for i in range(setup.model.layers)]
    settings = transformers.AutoConfig.for_model(**{"model_type": "llama"} | fields)
    build = partial(transformers.AutoModelForCausalLM.from_config, trust_remote_code=False)
    is_eager = getattr(settings, "attn_logit_softcapping", None) is not None
    try:
        model = build(settings, attn_implementation="eager" if is_eager else "sdpa")
    except ValueError:  # some architectures have no SDPA path
        model, is_eager = build(settings, attn_implementation="eager"), True
    if setup.checkpointing:
        enable = getattr(model, "activation_checkpointing_enable", None)
        (enable or model.gradient_checkpointing_enable)({"use_reentrant": False})
    lists = (part for part in model.modules() if isinstance(part, nn.ModuleList))
    layers = next(one for one in lists if len(one) == setup.model.layers)
    for layer, mask in zip(layers, setup.masks, strict=True):
        if is_eager or mask != causal():
            hook = partial(_with_mask, mask, setup.dtype if is_eager else torch.bool)
            layer.register_forward_pre_hook(hook, with_kwargs=True)
    return BlankModel(
        model.train(), layers, lambda ids: model(input_ids=ids, labels=ids, use_cache=False).loss
    )


def _with_mask(mask: Builtin, dtype: torch.dtype, layer: nn.Module, args: Any, kwargs: Any) -> Any:
    from dtensor_cp._integrations.transformers.attention_functions import _FullyMaskedRows
    from dtensor_cp._integrations.transformers.lazy import LazyMask

    if "attention_mask" not in kwargs:
        return None
    batch, length, _ = args[0].shape
    shape = batch, 1, length, length
    lazy = LazyMask.of(mask, shape, dtype, args[0].device, _refuse_dense_mask)
    lazy.fully_masked_rows = _FullyMaskedRows(())  # to find them would take values
    return args, kwargs | {"attention_mask": lazy}


def _refuse_dense_mask() -> Tensor:
    raise NotImplementedError("its attention needs the mask of the whole sequence")
