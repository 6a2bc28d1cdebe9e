"""What a Transformers model and a call to it say about its attention."""

import sys
import warnings
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager, suppress
from typing import Any

from torch import nn

from dtensor_cp import _compat
from dtensor_cp._decode.cache import ShardedKVCache
from dtensor_cp.masks._builtin import Builtin
from dtensor_cp.masks._causal import Causal
from dtensor_cp.masks._window import Window

_UPGRADE = "Run `pip install -U transformers`."


def _is_old() -> bool:
    """Before 5.4, masks are asked for in another way. Such a model runs as any other module."""
    return tuple(map(int, sys.modules["transformers"].__version__.split(".")[:2])) < (5, 4)


class ModelFinder:
    """Finds the Transformers model in a module. It remembers the way there, and not the model."""

    def __init__(self) -> None:
        self._path = ""

    def find(self, module: nn.Module) -> "TransformersModel | None":
        modeling = sys.modules.get("transformers.modeling_utils")
        if modeling is None:
            return None
        kind = modeling.PreTrainedModel
        if isinstance(module, kind):
            return TransformersModel(module)
        with suppress(AttributeError):  # the module may have been rebuilt since
            if isinstance(part := module.get_submodule(self._path), kind):
                return TransformersModel(part)
        model = next((p for p in _compat.modules_within(module) if isinstance(p, kind)), None)
        if model is None:
            return None
        self._path = next(path for path, part in module.named_modules() if part is model)
        return TransformersModel(model)


class TransformersModel:
    def __init__(self, model: Any) -> None:
        self._model = model
        self._config = model.config.get_text_config()

    @staticmethod
    def generators_within(module: nn.Module) -> list[nn.Module]:
        generation = sys.modules.get("transformers.generation.utils")
        kind = () if generation is None else generation.GenerationMixin
        return [part for part in module.modules() if isinstance(part, kind)]

    @staticmethod
    def route_generate(module: nn.Module, scope: Callable[[nn.Module], Any]) -> None:
        """Makes each ``generate`` enter ``scope(model)``, if ``module`` may be a model's part."""
        kinds = (kind for part in module.modules() for kind in type(part).__mro__)
        is_theirs = any(kind.__module__.startswith("transformers.") for kind in kinds)
        if is_theirs and "transformers.modeling_utils" in sys.modules:
            if _is_old():
                warnings.warn(
                    "Before Transformers 5.4, a context-parallel model builds dense masks, may "
                    f"gather the sequence, and generates slowly. {_UPGRADE}",
                    stacklevel=2,
                )
                return
            from dtensor_cp._integrations.transformers import generation, hooks

            hooks.install()
            generation.install(scope)

    def adapted(self, argument: Any) -> Any:
        """The argument, or for a `ShardedKVCache` one of Transformers' caches around it."""
        if not isinstance(argument, ShardedKVCache):
            return argument
        if _is_old():
            raise NotImplementedError(f"ShardedKVCache needs Transformers 5.4 or later. {_UPGRADE}")
        from dtensor_cp._integrations.transformers import cache

        return cache.adapted(argument, self._model.config)

    def continues_sharded_cache(self, named: Mapping[str, Any]) -> bool:
        """Whether the call adds to a sharded cache, and asks for nothing that needs all of it."""
        if _is_old():
            return False
        from dtensor_cp._integrations.transformers import cache

        wants_weights = self._option(named, "output_attentions")
        return not wants_weights and any(map(cache.is_sharded, named.values()))

    def layer_masks(self) -> list[Builtin | None]:
        is_causal = any(getattr(part, "is_causal", False) for part in self._model.modules())
        full = Causal() if is_causal else None
        size = getattr(self._config, "sliding_window", None)
        if type(size) is not int or size < 1:
            return [full]
        window = Window(size - 1) if is_causal else Window(size, size)
        kinds = getattr(self._config, "layer_types", None) or ["sliding_attention"]
        return [window if kind == "sliding_attention" else full for kind in kinds]

    def keeps_documents_apart(self, named: Mapping[str, Any]) -> bool:
        """A forecast, for balancing only."""
        if "flash" in (self._config._attn_implementation or ""):
            return True
        flags = "gradient_checkpointing", "activation_checkpointing"  # it switches the cache off
        parts = (vars(part) for part in _compat.modules_within(self._model) if part.training)
        checkpoints = any(fields.get(flag) for fields in parts for flag in flags)
        caches = self._option(named, "use_cache") and not checkpoints
        given = (named.get(name) for name in ("attention_mask", "cache", "past_key_values"))
        return not caches and all(value is None for value in given)

    @contextmanager
    def forward(
        self, named: Mapping[str, Any], length: int, document_start: tuple[int, int] | None
    ) -> Iterator[None]:
        if _is_old():
            yield
            return
        from dtensor_cp._integrations.transformers import hooks

        hooks.install()
        wants_weights = self._option(named, "output_attentions")
        token = hooks.current.set(hooks.Forward(length, document_start, wants_weights))
        try:
            yield
        finally:
            hooks.current.reset(token)

    def _option(self, named: Mapping[str, Any], name: str) -> bool:
        value = named.get(name)
        return bool(getattr(self._config, name, False) if value is None else value)
