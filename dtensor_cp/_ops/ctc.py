"""The CTC loss. It aligns whole rows, so one all-to-all deals the batch's rows out to the ranks."""

from functools import partial
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from dtensor_cp._core.calls import functional
from dtensor_cp._core.collectives import Split
from dtensor_cp._core.layout import chunked
from dtensor_cp._tensor.dispatch import run_local
from dtensor_cp._tensor.rule_table import AlongTokens, LocalOp, OpCall, Route, rule
from dtensor_cp._tensor.sharded import Sharded, replicate
from dtensor_cp._tensor.views import resplit


@rule(functional("ctc_loss"))
def ctc_loss(
    call: OpCall,
    log_probs: Tensor,
    targets: Tensor,
    input_lengths: Any,
    target_lengths: Any,
    blank: int = 0,
    reduction: str = "mean",
    zero_infinity: bool = False,
) -> Route:
    if not isinstance(log_probs, Sharded) or log_probs.ndim != 3 or not log_probs.numel():
        return None
    if reduction not in ("none", "mean", "sum") or targets.ndim not in (1, 2):
        return None

    def loss() -> Tensor:
        context, (length, batch, _) = log_probs._context, log_probs.shape
        frames, labels = (
            (replicate(n) if isinstance(n, Tensor) else torch.tensor(n)).flatten().tolist()
            for n in (input_lengths, target_lengths)
        )
        whole = replicate(targets)
        _check(length, batch, whole, frames, labels)
        layout = chunked(batch, context.ranks.size)
        start, stop = (*layout.runs[context.ranks.rank], (0, 0))[0]
        own = (
            whole[start:stop]
            if whole.ndim == 2
            else whole[sum(labels[:start]) : sum(labels[:stop])]
        )
        rows = resplit(log_probs, Split(1, layout), context)
        options = {"blank": blank, "reduction": "none", "zero_infinity": zero_infinity}
        of_rows = partial(_of_rows, own, frames[start:stop], labels[start:stop], options)
        route = LocalOp(
            of_rows, [AlongTokens(rows, 1)], {}, rows, Split(0, layout), checks_values=True
        )
        losses = replicate(run_local(call.name, route))
        if reduction == "mean":
            counts = torch.tensor(labels, dtype=losses.dtype).clamp(min=1)
            return (losses / counts.to(losses.device, non_blocking=True)).mean()
        return losses.sum() if reduction == "sum" else losses

    return loss


def _check(length: int, batch: int, targets: Tensor, frames: list[int], labels: list[int]) -> None:
    """Raises on every rank, where torch would only on the one that gets the faulty row."""
    if not len(frames) == len(labels) == batch:
        raise RuntimeError(f"ctc_loss needs an input length and a target length for {batch} rows.")
    if targets.ndim == 1:
        fits = sum(labels) == len(targets)
    else:
        fits = len(targets) == batch and max(labels) <= targets.size(1)
    if not fits or min(frames + labels) < 0 or max(frames) > length:
        raise RuntimeError(
            f"ctc_loss got the lengths {frames} and {labels}, which do not fit {length} frames and "
            f"targets of shape {tuple(targets.shape)}."
        )


def _of_rows(
    targets: Tensor, frames: list[int], labels: list[int], options: Any, log_probs: Tensor
) -> Tensor:
    if frames:
        return F.ctc_loss(log_probs, targets, frames, labels, **options)  # type: ignore[arg-type]
    # torch takes no empty batch. Under autocast, it would compute in fp32.
    is_widened = torch.is_autocast_enabled(log_probs.device.type) and log_probs.element_size() < 4
    return log_probs.sum((0, 2), dtype=torch.float32 if is_widened else None)
