"""Reads a tensor-parallel style back from the hooks that it left on a module."""

from dataclasses import dataclass
from functools import partial
from typing import Any

from torch.distributed.tensor import Placement


@dataclass
class AppliedStyle:
    name: str = "a tensor-parallel style"
    input_layouts: tuple[Placement, ...] = ()
    output_layouts: tuple[Placement, ...] = ()
    use_local_output: bool = True


def is_tensor_parallel(hook: Any) -> bool:
    home = getattr(hook, "__module__", None) or ""
    return home.startswith("torch.distributed.tensor") and not home.endswith(".ddp")


def applied_style(hooks: list[Any]) -> AppliedStyle:
    """The defaults stand for what the hooks do not show."""
    style = AppliedStyle()
    for hook in filter(is_tensor_parallel, hooks):
        held = [cell.cell_contents for cell in getattr(hook, "__closure__", None) or ()]
        for step in (hook, *held):
            function = step.func if isinstance(step, partial) else step
            owner, _, method = getattr(function, "__qualname__", "").partition(".")
            if owner.endswith("Parallel") or owner.startswith("PrepareModule"):
                style.name = owner
            if isinstance(step, partial) and owner in ("ColwiseParallel", "RowwiseParallel"):
                if method == "_prepare_input_fn":
                    style.input_layouts = step.args[0]
                elif method == "_prepare_output_fn":
                    style.output_layouts, style.use_local_output = step.args[:2]
    return style
