"""Private names of custom ``autograd.Function``s, and of the two that stock DTensor uses."""

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

from torch.autograd.function import _SingleLevelFunction
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.tensor import Placement
from torch.distributed.tensor._api import _FromTorchTensor, _ToTorchTensor

from dtensor_cp import _compat

STOCK_FROM_LOCAL = _FromTorchTensor  # its arguments start with the tensor, mesh and placements


def intercept_apply(kinds: tuple[type, ...], around: Callable[..., Any]) -> None:
    """Sends a call with an argument of ``kinds`` to ``around(function, apply, args)``.

    So it does with each call of stock ``from_local``. ``Function.apply`` asks no subclass, and is
    often bound beforehand. But it looks up the ``apply`` of its base class anew each time.
    """

    def apply(function: Any, *args: Any, **kwargs: Any) -> Any:
        run = super(_SingleLevelFunction, function).apply  # type: ignore[misc]
        for arg in (*args, *kwargs.values()) if kwargs else args:
            if isinstance(arg, kinds) or function is STOCK_FROM_LOCAL:
                return around(function, partial(run, **kwargs), args)
        return run(*args, **kwargs)

    _SingleLevelFunction.apply = classmethod(_compat.skipped_by_dynamo(apply))  # type: ignore[attr-defined]


def function_of(node: Any) -> type | None:
    """The custom function whose backward ``node`` runs."""
    return getattr(node, "_forward_cls", None)


def stock_to_local(node: Any) -> tuple[DeviceMesh, Sequence[Placement]] | None:
    """If ``node`` is that of stock ``to_local``: how its gradient is taken to be placed."""
    if function_of(node) is not _ToTorchTensor:
        return None
    return node.dtensor_spec.mesh, node.grad_placements or node.dtensor_spec.placements
