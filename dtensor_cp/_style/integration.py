"""How a library teaches `ContextParallel` about its models: `Integration`, and its registry."""

import pkgutil
import sys
from collections.abc import Mapping, Sequence
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass
from functools import lru_cache
from typing import Any

from torch import Tensor, nn
from torch.distributed.device_mesh import DeviceMesh

from dtensor_cp import _compat

# Each entry is loaded once the module on its left has been imported.
_REGISTRY: list[tuple[str, Any]] = [
    ("transformers.modeling_utils", "dtensor_cp._integrations.transformers.model:Transformers"),
    # PEFT builds on Transformers, and may itself be imported only after the style is applied.
    ("transformers", "dtensor_cp._integrations.peft:Peft"),
    ("diffusers.models.modeling_utils", "dtensor_cp._integrations.diffusers:Diffusers"),
    ("liger_kernel", "dtensor_cp._integrations.liger:Liger"),
    ("trl", "dtensor_cp._integrations.trl.integration:Trl"),
]


@dataclass(frozen=True)
class ForwardCall:
    """A call of a styled module, as `Integration.forward_context` sees it.

    Attributes:
        arguments: The arguments by name, with the entries of a dict under their own keys.
        mesh: The 1-D mesh of the context group.
        seq_len: The length of the whole sequence, or 0 if the model has yet to make one.
        document_start: A batch row and an index at which the positions restart, if they do.

    Example::

        class Profiled(Integration):
            def forward_context(self, call: ForwardCall):
                return torch.profiler.record_function(f"{call.seq_len} tokens")
    """

    arguments: Mapping[str, Any]
    mesh: DeviceMesh
    seq_len: int
    document_start: tuple[int, int] | None


class Integration:
    """A library's hooks into `ContextParallel`. Subclass it, and call `register_integration`.

    Every hook is optional, and must do the same on all ranks. The static ones see each styled
    module or trainer. For the others, an instance is made for each call of a styled module that
    is or holds a `model_class`. Several integrations may apply to one model: all of them run, and
    where only one answer counts, the one registered last is asked first.

    Attributes:
        model_class: The class, or a tuple of the classes, whose calls the hooks describe.
        model: The first such model in the styled module.

    Example::

        class Translation(Integration):
            model_class = nn.Transformer

            @staticmethod
            def prepare(module):
                for part in module.modules():
                    if isinstance(part, nn.LayerNorm):
                        token_wise(part)

            def main_input(self):
                return "src"

        register_integration("my_library", Translation)
    """

    model_class: type | tuple[type, ...] = nn.Module

    def __init__(self, model: Any) -> None:
        self.model = model

    @staticmethod
    def prepare(module: nn.Module) -> None:
        """Changes a styled module once: wrap its parts, add hooks, or patch the library here.

        It runs after the style is applied, or before the next call if the library comes later.
        """

    @staticmethod
    def check_trainer(trainer: Any, mesh: DeviceMesh) -> None:
        """Raises if `parallelize_trainer` must refuse this trainer, which is still unchanged."""

    @staticmethod
    def prepare_trainer(trainer: Any, mesh: DeviceMesh) -> None:
        """Changes a trainer, as the last step of `parallelize_trainer`."""

    def main_input(self) -> str | None:
        """The name of the argument to shard, or None to let the style choose."""
        return None

    def is_grid(self, name: str, tensor: Tensor) -> bool | None:
        """Whether the main input is pixels, latents or sound, or None to let the style judge.

        Such an input stays replicated until the model makes a sequence of it.
        """
        return None

    def is_tower_input(self, name: str) -> bool:
        """Whether an argument beside the main input holds images, video or sound to encode.

        Its tokens are then split too, as a sequence of their own.
        """
        return False

    def per_token_inputs(self) -> Sequence[str]:
        """The arguments that may hold an entry for each token, which the model then embeds."""
        return ()

    def convert_input(self, argument: Any) -> Any:
        """What the model gets in place of one of its arguments."""
        return argument

    def continues_cache(self, arguments: Mapping[str, Any]) -> bool:
        """Whether the call adds to a sharded KV cache. Then a few tokens are not split."""
        return False

    def layer_masks(self) -> Sequence[Any] | None:
        """Each attention layer's built-in mask, or None for a layer without. Causal by default.

        They only balance the work, so a wrong answer costs time and changes no result.
        """
        return None

    def keeps_documents_apart(self, arguments: Mapping[str, Any]) -> bool:
        """Whether the call's packed documents cannot see each other. It too only balances."""
        return True

    def forward_context(self, call: ForwardCall) -> AbstractContextManager[Any]:
        """A context around each forward pass that is split, as for routing masks and attention.

        A checkpoint recomputes after it has closed. So what a layer needs must be set in
        `prepare`, or travel in the layer's arguments.
        """
        return nullcontext()


def register_integration(library: str, integration: type[Integration] | str) -> None:
    """Makes every `ContextParallel` use ``integration``, once ``library`` has been imported.

    Args:
        library: The name of a Python module. This never imports it.
        integration: A subclass of `Integration`, or its path as ``"package.module:Class"``, which
            is imported only after ``library``.

    Example::

        register_integration("my_library", "my_library.context_parallel:Translation")
    """
    is_class = isinstance(integration, type) and issubclass(integration, Integration)
    if not (is_class or isinstance(integration, str)):
        raise TypeError(
            f'Expected a subclass of Integration or a "package.module:Class", not {integration!r}.'
        )
    _REGISTRY.append((library, integration))


def loaded_integrations() -> list[type[Integration]]:
    """The integrations whose library has been imported, the last registered first."""
    entries = (entry for library, entry in reversed(_REGISTRY) if sys.modules.get(library))
    return list(dict.fromkeys(_resolve(x) if isinstance(x, str) else x for x in entries))


@lru_cache(maxsize=256)
def _resolve(path: str) -> type[Integration]:
    return pkgutil.resolve_name(path)


def integrations_for(module: nn.Module) -> list[Integration]:
    """An instance of each loaded integration whose `model_class` is in ``module``."""
    found = []
    for kind in filter(lambda kind: kind.model_class, loaded_integrations()):
        parts = [module] if isinstance(module, kind.model_class) else _compat.modules_within(module)
        model = next((part for part in parts if isinstance(part, kind.model_class)), None)
        if model is not None:
            found.append(kind(model))
    return found
