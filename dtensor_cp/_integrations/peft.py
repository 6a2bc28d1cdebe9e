"""Runs the style under PEFT wrappers that call ``forward`` past its hooks, as AdaLoRA's does."""

import inspect
from functools import cache
from typing import Any

import torch
from torch import nn
from torch.nn.modules.module import register_module_module_registration_hook

from dtensor_cp._style.boundary import Boundary
from dtensor_cp._style.integration import Integration


class Peft(Integration):
    model_class = ()

    @staticmethod
    def prepare(module: nn.Module) -> None:
        if "peft_config" in vars(module) and not _is_of_peft(module):  # a wrapper has left that
            _ThroughHooks.install(module)
        _watch_for_wrappers()


@cache
def _watch_for_wrappers() -> None:
    register_module_module_registration_hook(_on_new_child)


def _on_new_child(parent: nn.Module, name: str, child: nn.Module | None) -> None:
    if child is not None and _is_of_peft(parent) and Boundary.on(child):
        code = getattr(inspect.unwrap(type(parent).forward), "__code__", None)
        if code is not None and "forward" in code.co_names:
            _ThroughHooks.install(child)


def _is_of_peft(module: nn.Module) -> bool:
    return any(kind.__module__.startswith("peft.") for kind in type(module).__mro__)


class _ThroughHooks:
    """Stands in for ``forward``. If the hooks have not run, it calls the module instead."""

    def __init__(self, module: nn.Module) -> None:
        self._module, self.__wrapped__ = module, module.forward

    @staticmethod
    def install(module: nn.Module) -> None:
        if not isinstance(module.forward, _ThroughHooks):
            module.forward = _ThroughHooks(module)

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        return (self._module if self._is_bypassed() else self.__wrapped__)(*args, **kwargs)

    @torch.compiler.disable
    def _is_bypassed(self) -> bool:
        return Boundary.on(self._module)[0].is_idle
