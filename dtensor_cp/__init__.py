"""Context parallelism on PyTorch's DTensor.

The names in ``__all__`` are the public surface. Modules that start with an underscore may change.
"""

from importlib import import_module
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from dtensor_cp import masks
    from dtensor_cp._decode.cache import ShardedKVCache
    from dtensor_cp._decode.merge import all_reduce_state, merge_states
    from dtensor_cp._decode.tree import tree_decode
    from dtensor_cp._integrations.transformers.trainer import parallelize_trainer
    from dtensor_cp._ops.attention import attention
    from dtensor_cp._ops.factories import distribute_tensor, from_local
    from dtensor_cp._planning.plan import Plan, plan
    from dtensor_cp._planning.profile import Profile
    from dtensor_cp._style.batches import share_batches
    from dtensor_cp._style.integration import ForwardCall, Integration, register_integration
    from dtensor_cp._style.style import ContextParallel, no_context_parallel
    from dtensor_cp._tensor.context import GatherWarning
    from dtensor_cp.extension import head_wise, state_wise, token_wise
    from dtensor_cp.placements import LoadBalancedShard, ZigZagShard
    from dtensor_cp.testing._verify.verify import Verifier, verify

__all__ = [
    "ContextParallel",
    "ForwardCall",
    "GatherWarning",
    "Integration",
    "LoadBalancedShard",
    "Plan",
    "Profile",
    "ShardedKVCache",
    "Verifier",
    "ZigZagShard",
    "all_reduce_state",
    "attention",
    "distribute_tensor",
    "from_local",
    "head_wise",
    "masks",
    "merge_states",
    "no_context_parallel",
    "parallelize_trainer",
    "plan",
    "register_integration",
    "share_batches",
    "state_wise",
    "token_wise",
    "tree_decode",
    "verify",
]

# Names load on first use, so that the command line parses its flags without importing torch.
_HOMES = {
    "ContextParallel": "_style.style",
    "ForwardCall": "_style.integration",
    "GatherWarning": "_tensor.context",
    "Integration": "_style.integration",
    "LoadBalancedShard": "placements",
    "Plan": "_planning.plan",
    "Profile": "_planning.profile",
    "ShardedKVCache": "_decode.cache",
    "Verifier": "testing._verify.verify",
    "ZigZagShard": "placements",
    "all_reduce_state": "_decode.merge",
    "attention": "_ops.attention",
    "distribute_tensor": "_ops.factories",
    "from_local": "_ops.factories",
    "head_wise": "extension",
    "merge_states": "_decode.merge",
    "no_context_parallel": "_style.style",
    "parallelize_trainer": "_integrations.transformers.trainer",
    "plan": "_planning.plan",
    "register_integration": "_style.integration",
    "share_batches": "_style.batches",
    "state_wise": "extension",
    "token_wise": "extension",
    "tree_decode": "_decode.tree",
    "verify": "testing._verify.verify",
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
