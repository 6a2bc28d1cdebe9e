"""What needs the private fields of a module."""

from collections.abc import Callable
from typing import Any

from torch import Tensor, nn
from torch.nn.utils import parametrize


def with_tensors(module: nn.Module, function: Callable[[Tensor], Tensor]) -> nn.Module:
    """A shallow copy that holds ``function(tensor)`` for each tensor. ``module`` is not changed.

    A parametrized tensor counts as its value, which may depend on tensors outside the module.
    """

    def mapped(fields: dict[str, Any]) -> dict[str, Any]:
        return {name: function(x) if isinstance(x, Tensor) else x for name, x in fields.items()}

    children = dict(module._modules)
    computed: Any = children.pop("parametrizations") if parametrize.is_parametrized(module) else ()
    kind: Any = parametrize.type_before_parametrizations(module)
    copy = object.__new__(kind)
    vars(copy).update(
        mapped(vars(module)),
        _parameters=mapped({**module._parameters, **{n: getattr(module, n) for n in computed}}),
        _buffers=mapped(module._buffers),
        _modules={
            name: None if child is None else with_tensors(child, function)
            for name, child in children.items()
        },
    )
    return copy
