"""Context parallelism on PyTorch's DTensor.

The names in ``__all__`` are the public surface. Modules that start with an underscore may change.
"""

from importlib import import_module
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from dtensor_cp import masks
    from dtensor_cp._planning.plan import Plan, plan
    from dtensor_cp._style.style import ContextParallel
    from dtensor_cp._tensor.attention import attention
    from dtensor_cp._tensor.context import GatherWarning
    from dtensor_cp._tensor.factories import distribute_tensor, from_local
    from dtensor_cp.placements import LoadBalancedShard, ZigZagShard

__all__ = [
    "ContextParallel",
    "GatherWarning",
    "LoadBalancedShard",
    "Plan",
    "ZigZagShard",
    "attention",
    "distribute_tensor",
    "from_local",
    "masks",
    "plan",
]

# Names load on first use, so that the command line parses its flags without importing torch.
_HOMES = {
    "ContextParallel": "_style.style",
    "GatherWarning": "_tensor.context",
    "LoadBalancedShard": "placements",
    "Plan": "_planning.plan",
    "ZigZagShard": "placements",
    "attention": "_tensor.attention",
    "distribute_tensor": "_tensor.factories",
    "from_local": "_tensor.factories",
    "plan": "_planning.plan",
}


def __getattr__(name: str) -> Any:
    if name == "masks":
        return import_module("dtensor_cp.masks")
    if name not in _HOMES:
        raise AttributeError(f"module 'dtensor_cp' has no attribute {name!r}")
    value = globals()[name] = getattr(import_module(f"dtensor_cp.{_HOMES[name]}"), name)
    return value


def __dir__() -> list[str]:
    return list(__all__)
