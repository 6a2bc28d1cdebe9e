"""Lets a selective checkpoint keep attention's result, if its policy would keep that of SDPA."""

from collections import deque
from collections.abc import Callable
from typing import Any, TypeVar

import torch
from torch import Tensor
from torch.utils import checkpoint
from torch.utils._python_dispatch import _disable_current_modes, _get_current_dispatch_mode_stack

from dtensor_cp import _compat
from dtensor_cp._compat import engine

_Extra = TypeVar("_Extra")
_KEY = "dtensor_cp.attention"  # in the storage that a checkpoint's two modes share
_SAVING = (True, checkpoint.CheckpointPolicy.MUST_SAVE, checkpoint.CheckpointPolicy.PREFER_SAVE)


class _KeptResults:
    def __init__(self) -> None:
        self.calls: deque[Any] = deque()  # None for a call that is to be recomputed
        self.reader: Any = None  # the one recomputation that they are for


def kept_or_computed(
    compute: Callable[[], tuple[Tensor, Tensor, _Extra]], device: torch.device
) -> tuple[Tensor, Tensor, _Extra]:
    """``compute()``, which gives ``(out, lse, extra)``, and runs unseen by the checkpoint."""
    if not _compat.has_dispatch_modes():
        return compute()
    stack = _get_current_dispatch_mode_stack()
    modes: list[Any] = [mode for mode in stack if type(mode).__module__ == checkpoint.__name__]
    if not modes:
        return compute()
    with _disable_current_modes():
        if len(modes) > 1:
            return compute()
        (mode,) = modes
        kept = mode.storage.setdefault(_KEY, _KeptResults())
        if isinstance(mode, checkpoint._CachedTorchDispatchMode):
            return _recalled(kept) or compute()
        out, lse, extra = compute()
        aliases = out.detach(), lse.detach()
        call = *aliases, extra, [_compat.version(alias) for alias in aliases]
        kept.calls.append(call if _saves_attention(mode.policy_fn, device) else None)
        return out, lse, extra


def _recalled(kept: _KeptResults) -> Any:
    reader = engine.recomputation_id()
    kept.reader = kept.reader or reader
    call = kept.calls.popleft() if kept.calls and reader and reader == kept.reader else None
    if call is None:
        return None
    out, lse, extra, versions = call
    if versions != [_compat.version(out), _compat.version(lse)]:
        raise RuntimeError(
            "The selective checkpoint kept attention's result, which was then changed in place. "
            "Use an out-of-place op, or let the policy recompute attention."
        )
    return out, lse, extra


def _saves_attention(policy: Any, device: torch.device) -> bool:
    """Whether the policy saves SDPA. It sees blank tensors, so that all ranks agree."""
    on_gpu = [_compat.cuda_flash, _compat.efficient_attention, _compat.cudnn_attention]
    ops = [_compat.cpu_flash] if device.type == "cpu" else on_gpu
    blank = torch.empty(0, 0, 0, 0, device="meta")
    context: Any = checkpoint.SelectiveCheckpointContext(is_recompute=False)
    context.op_output = blank, blank
    return any(policy(context, op, blank, blank, blank) in _SAVING for op in ops)
