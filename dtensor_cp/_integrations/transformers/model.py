"""The `Integration` for Transformers: what a model and a call to it say about its attention.

The files beside this one need Transformers 5.4, so they are imported only for one of its models.
"""

import re
from collections.abc import Iterable, Iterator, Mapping
from contextlib import contextmanager
from importlib import import_module
from typing import Any

from torch import Tensor, nn
from transformers import GenerationMixin, PreTrainedModel

from dtensor_cp import _compat
from dtensor_cp._decode.cache import ShardedKVCache
from dtensor_cp._style.boundary import Boundary
from dtensor_cp._style.integration import ForwardCall, Integration
from dtensor_cp.masks._builtin import Builtin
from dtensor_cp.masks._causal import Causal
from dtensor_cp.masks._window import Window

_TOWER_INPUTS = re.compile(r"\w*(pixel_values(_images|_videos)?|input_features|input_values)")


class Transformers(Integration):
    model_class = PreTrainedModel

    def __init__(self, model: Any) -> None:
        super().__init__(model)
        self._config = model.config.get_text_config()

    @staticmethod
    def prepare(module: nn.Module) -> None:
        # A styled layer counts too: the model around it may generate.
        kinds = (kind for part in module.modules() for kind in type(part).__mro__)
        if sources := _sources_of(kinds):
            _install_patches(sources)
            _hook_layers(module)
        for part in module.modules():
            # A wrapper's `generate` calls the inner model directly, past the style's hooks.
            if isinstance(part, GenerationMixin) and part is not module:
                part._enclosing_boundary = Boundary.on(module)[0]

    def main_input(self) -> str | None:
        # Some models name their tower's input, though the language model's is the longer one.
        return "input_ids" if hasattr(self.model, "language_model") else None

    def is_grid(self, name: str, tensor: Tensor) -> bool | None:
        from dtensor_cp._integrations.transformers.towers import is_packed_tower

        is_patches = is_packed_tower(self.model) and name in ("hidden_states", "pixel_values")
        return is_patches or (name == "input_values" and tensor.ndim == 2) or None

    def is_tower_input(self, name: str) -> bool:
        if not _TOWER_INPUTS.fullmatch(name):
            return False
        # These kernels take no sharded tensors, but a tower that uses them can still run whole.
        configs = (getattr(self.model.config, key, None) for key in self.model.config.sub_configs)
        return not any("flash" in (getattr(c, "_attn_implementation", "") or "") for c in configs)

    def convert_input(self, argument: Any) -> Any:
        from dtensor_cp._integrations.transformers import cache

        if isinstance(argument, ShardedKVCache):
            return cache.adapted(argument, self.model.config)
        cache.replicate_conv_states(argument)
        return argument

    def continues_cache(self, arguments: Mapping[str, Any]) -> bool:
        from dtensor_cp._integrations.transformers import cache

        wants_weights = self._option(arguments, "output_attentions")  # they need all the keys
        return not wants_weights and any(map(cache.is_sharded, arguments.values()))

    def layer_masks(self) -> list[Builtin | None]:
        is_causal = any(getattr(part, "is_causal", False) for part in self.model.modules())
        full = Causal() if is_causal else None
        size = getattr(self._config, "sliding_window", None)
        if type(size) is not int or size < 1:
            return [full]
        window = Window(size - 1) if is_causal else Window(size, size)
        kinds = getattr(self._config, "layer_types", None) or ["sliding_attention"]
        return [window if kind == "sliding_attention" else full for kind in kinds]

    def keeps_documents_apart(self, arguments: Mapping[str, Any]) -> bool:
        if "flash" in (self._config._attn_implementation or ""):
            return True
        flags = "gradient_checkpointing", "activation_checkpointing"  # it switches the cache off
        parts = (vars(part) for part in _compat.modules_within(self.model) if part.training)
        checkpoints = any(fields.get(flag) for fields in parts for flag in flags)
        caches = self._option(arguments, "use_cache") and not checkpoints
        given = (arguments.get(name) for name in ("attention_mask", "cache", "past_key_values"))
        return not caches and all(value is None for value in given)

    @contextmanager
    def forward_context(self, call: ForwardCall) -> Iterator[None]:
        from dtensor_cp._integrations.transformers import masks

        # The model may have been unpickled, or added since `prepare`.
        _install_patches(_sources_of(type(self.model).__mro__))
        token = masks.current.set((call, self._option(call.arguments, "output_attentions")))
        try:
            yield
        finally:
            masks.current.reset(token)

    def _option(self, arguments: Mapping[str, Any], name: str) -> bool:
        value = arguments.get(name)
        return bool(getattr(self._config, name, False) if value is None else value)


def _hook_layers(module: nn.Module) -> None:
    from dtensor_cp._integrations.transformers import relative_bias, towers

    for part in module.modules():
        # Another style may have hooked it. But the hooks must follow this one's own.
        if part is module or not vars(part).get("_dtensor_cp_hooked"):
            vars(part)["_dtensor_cp_hooked"] = True
            towers.hook(part)
            relative_bias.hook(part)


def _sources_of(kinds: Iterable[type]) -> set[str]:
    """The modules of Transformers that define these classes."""
    return {kind.__module__ for kind in kinds if kind.__module__.startswith("transformers.")}


def _install_patches(sources: Iterable[str]) -> None:
    version = import_module("transformers").__version__
    if tuple(map(int, version.split(".")[:2])) < (5, 4):
        raise ImportError(
            f"ContextParallel needs Transformers 5.4 or later, not {version}. Run "
            "`pip install -U transformers`."
        )
    from dtensor_cp._integrations.transformers import generation, hooks, recurrent, routing, sparse

    hooks.install()
    generation.install()
    routing.install(map(import_module, sources), {**recurrent.ROUTES, **sparse.ROUTES})
