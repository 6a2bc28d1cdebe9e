"""Reads what users have told torch's ``register_sharding`` and ``local_map``."""

import sys
from collections.abc import Callable
from functools import partial
from itertools import islice
from traceback import walk_stack
from typing import Any

from torch.distributed.tensor import DTensor, Placement
from torch.utils._python_dispatch import TorchDispatchMode

from dtensor_cp._compat import aten


def registered_sharding(op: Any) -> Callable[..., Any] | None:
    """The function that ``register_sharding`` was given for an operator overload."""
    strategy = DTensor._op_dispatcher.sharding_propagator.op_strategy_funcs.get(op)
    is_users = isinstance(strategy, partial) and "register_sharding" in strategy.func.__qualname__
    return strategy.args[0] if is_users else None  # type: ignore[union-attr]


def may_have_registered_sharding(func: Any, name: str) -> bool:
    """``func`` is an operator, or a function that may call aten's of that name."""
    packet = getattr(func, "overloadpacket", func)
    packet = packet if hasattr(packet, "overloads") else getattr(aten, name, None)
    overloads = packet.overloads() if hasattr(packet, "overloads") else ()  # type: ignore[union-attr]
    return any(registered_sharding(getattr(packet, overload)) for overload in overloads)


class OperatorLog(TorchDispatchMode):
    """Notes each operator that runs, with its arguments as a sharding function gets them."""

    def __init__(self) -> None:
        super().__init__()
        self.calls: list[tuple[Any, Any, Any]] = []

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        self.calls.append((func, args, kwargs or {}))
        return func(*args, **kwargs or {})


def local_map_inputs() -> list[tuple[Any, Placement]]:
    """If ``local_map`` is wrapping a result: its DTensor inputs, each with the placement that the
    function got it in, on the mesh's first dimension. It offers no hook."""
    for frame, _ in islice(walk_stack(sys._getframe(1)), 10):
        if frame.f_code.co_name == "_local_map_wrapped" and "flat_dist_out" in frame.f_locals:
            inputs, wanted = frame.f_locals["flat_args"], frame.f_locals["in_placements"]
            return [
                (x, (wanted[i] if wanted else x.placements)[0])
                for i, x in enumerate(inputs)
                if isinstance(x, DTensor)
            ]
    return []
