"""Tries a block on a few tokens, for ways to notice tiles that no op on the tokens would show."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode

from dtensor_cp import _compat
from dtensor_cp._core.calls import functional, map_arguments, op_name, ops
from dtensor_cp._core.seeds import seeded
from dtensor_cp._core.trees import tensors_in
from dtensor_cp._tensor.local import draws_random
from dtensor_cp._tensor.sharded import Sharded

_SHARED_DRAWS = {
    *ops("rand randn randint randperm feature_dropout feature_dropout_", torch),
    *functional("dropout1d dropout2d dropout3d feature_alpha_dropout"),
}
# To other ops, an integer is a size or a dimension.
_ARITHMETIC = {"add", "sub", "mul", "div", "truediv", "floordiv", "pow", "tensor", "as_tensor"}
_OF_EVERY_MODULE = frozenset(vars(nn.Module()))


class _BlockWatcher(TorchFunctionMode):
    def __init__(self) -> None:
        super().__init__()
        self.numbers: list[float] = []
        self.shares_draws = False

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs, name = kwargs or {}, op_name(func).strip("_")
        is_arithmetic = name in _ARITHMETIC or name[1:] in _ARITHMETIC  # as `__rmul__`
        kinds = (int, float) if is_arithmetic else (float,)
        given: list[Any] = []
        map_arguments(given.append, args, kwargs)
        self.numbers += (value for value in given if type(value) in kinds)
        if func in _SHARED_DRAWS:
            self.shares_draws |= bool(kwargs.get("training", True) and kwargs.get("p", 1))
        elif draws_random(func, args, kwargs):
            self.shares_draws |= not any(isinstance(t, Sharded) for t in tensors_in((args, kwargs)))
        return func(*args, **kwargs)


def objection_to_tiles(
    run: Callable[[int, Any], None], parts: Sequence[nn.Module], device: torch.device
) -> str | None:
    """Why the block must run whole, or None. The trial leaves no trace in its tensors.

    ``run(tokens, mode)`` runs the block under a mode, and ``parts`` are its modules.
    """
    short, long = _BlockWatcher(), _BlockWatcher()
    with (
        _compat.outside_selective_checkpoint(),
        torch.no_grad(),
        seeded(torch.device("cpu"), 0, communicates=True),
        seeded(device, 0, communicates=True),
        _on_copies_of_state(parts) as changes,
    ):
        run(2, short)
        run(3, long)
    torch.clear_autocast_cache()  # its casts of the weights have no history
    if changes:
        return "it changes its own state"
    if short.shares_draws:
        return "its tokens share random numbers"
    return None if repr(short.numbers) == repr(long.numbers) else "it computes with its length"


@contextmanager
def _on_copies_of_state(parts: Sequence[nn.Module]) -> Iterator[list[str]]:
    """Restores buffers and attributes afterwards, and lists those whose tensors had changed."""
    buffers = [_compat.tensor_slots(part)[1] for part in parts]
    before = [(slots, dict(slots)) for slots in (*buffers, *map(vars, parts))]
    with torch.inference_mode(False):  # where versions are counted
        for slots in buffers:
            slots.update({name: t.clone() for name, t in slots.items() if t is not None})
    for slots in map(vars, parts):
        for name in slots.keys() - _OF_EVERY_MODULE:
            if type(slots[name]) in (list, dict):
                slots[name] = slots[name].copy()
    given, changes = [_tensors_of(slots) for slots, _ in before], list[str]()
    try:
        yield changes
    finally:
        for (slots, original), old in zip(before, given, strict=True):
            changes += (name for name, _, _ in _tensors_of(slots).keys() ^ old.keys())
            for name in slots.keys() - original.keys():
                del slots[name]
            slots.update(original)


def _tensors_of(slots: dict[str, Any]) -> dict[tuple[str, int, int], Tensor]:
    """Each under its name, id and version. The dict keeps it alive, and so its id taken."""
    held = ((name, tensors_in(slots[name])) for name in slots.keys() - _OF_EVERY_MODULE)
    return {(name, id(t), _compat.version(t)): t for name, tensors in held for t in tensors}
