"""Shows a watcher each collective of this process and each wait for one, for the length of a block.

A dispatch mode would miss the collectives that run while modes are suspended, and would stop Dynamo
from compiling. So we register a kernel just above the backend's, which C++ callers such as DDP pass
through too. A wait is no operator and has no hook, so ``Work.wait`` is wrapped.
"""

import functools
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any, Protocol

import torch
import torch.distributed as dist

_KEY = torch._C.DispatchKey.BackendSelect
_LOCAL = ("check_for_nan",)


class Watcher(Protocol):
    def collective(self, name: str, arguments: dict[str, Any], start: Callable[[], Any]) -> None:
        """Must call ``start``, which returns the ``Work``, or None if there is none."""

    def wait(self, work: dist.Work, wait: Callable[[], Any]) -> Any:
        """Must return ``wait()``."""


@contextmanager
def watching(watcher: Watcher) -> Iterator[None]:
    names = [
        name.removeprefix("c10d::")
        for name in torch._C._dispatch_get_all_op_names()
        if name.startswith("c10d::") and "." not in name
    ]
    if torch._C._dispatch_has_kernel_for_dispatch_key("c10d::allreduce_", _KEY):
        raise RuntimeError("this process is being recorded already. Use one `record` at a time.")
    original = vars(dist.Work)["wait"]

    def wait(work: dist.Work, *args: Any, **kwargs: Any) -> Any:
        return watcher.wait(work, lambda: original.__get__(work)(*args, **kwargs))

    with torch.library._scoped_library("c10d", "IMPL") as library:
        for name in names:
            if name not in _LOCAL:
                kernel = functools.partial(_kernel, watcher, name)
                library.impl(name, kernel, _KEY.name, with_keyset=True)
        dist.Work.wait = wait  # type: ignore[method-assign,assignment]
        try:
            yield
        finally:
            dist.Work.wait = original  # type: ignore[method-assign]


def _kernel(watcher: Watcher, name: str, keys: Any, *args: Any, **kwargs: Any) -> Any:
    op = getattr(torch.ops.c10d, name).default
    results = []

    def start() -> dist.Work | None:
        results.append(result := op.redispatch(keys.remove(_KEY), *args, **kwargs))
        boxed = result[-1] if isinstance(result, tuple) else result
        return None if boxed is None else dist.Work.unbox(boxed)

    formals = op._schema.arguments
    arguments = {formal.name: formal.default_value for formal in formals}
    arguments |= dict(zip(arguments, args, strict=False)) | kwargs
    if keys.has(torch._C.DispatchKey.Meta) or "process_group" not in arguments:
        start()
    else:
        arguments["process_group"] = dist.ProcessGroup.unbox(arguments["process_group"])
        watcher.collective(name, arguments, start)
    return results[0]
