"""``flex_attention`` on sharded tensors."""

from collections.abc import Callable
from typing import Any

from torch import Tensor
from torch.nn.attention.flex_attention import AuxOutput, BlockMask

from dtensor_cp._ops.attention import attention


def flex_attention(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    score_mod: Callable[..., Tensor] | None = None,
    block_mask: BlockMask | None = None,
    scale: float | None = None,
    enable_gqa: bool = False,
    return_lse: bool = False,
    kernel_options: Any = None,  # they tune flex's own kernel, and change no result
    *,
    return_aux: Any = None,
) -> Any:
    """Dynamo traces this too, for any call in a graph that has a sharded input."""
    if not enable_gqa and query.size(-3) != key.size(-3):
        raise ValueError(
            f"query has {query.size(-3)} heads and key has {key.size(-3)}. "
            "Pass enable_gqa=True if query heads share key heads."
        )
    if return_aux is not None and (return_lse or return_aux.max_scores):
        raise NotImplementedError(
            "On sharded tensors, flex_attention returns only the lse beside its output. "
            "Pass return_aux=AuxRequest(lse=True), without max_scores or return_lse."
        )
    wanted = return_lse or (return_aux is not None and return_aux.lse)
    result = attention(
        query, key, value, block_mask, score_mod=score_mod, scale=scale, return_lse=wanted
    )
    if return_aux is None:
        return result
    out, lse = result if wanted else (result, None)
    return out, AuxOutput(lse=lse)
