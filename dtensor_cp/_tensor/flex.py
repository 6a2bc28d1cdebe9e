"""``flex_attention`` on sharded tensors."""

from collections.abc import Callable
from typing import Any

from torch import Tensor
from torch.nn.attention.flex_attention import AuxOutput, BlockMask

from dtensor_cp._tensor.attention import sharded_attention
from dtensor_cp._tensor.sharded import Sharded


def flex_attention(
    original: Callable[..., Any],
    query: Tensor,
    key: Tensor,
    value: Tensor,
    *args: Any,
    **kwargs: Any,
) -> Any:
    # Under torch.compile, all that is known is that some tensor of the graph is sharded.
    ours = any(isinstance(tensor, Sharded) for tensor in (query, key, value))
    return (_on_shards if ours else original)(query, key, value, *args, **kwargs)


def _on_shards(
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
    out, lse = sharded_attention(query, key, value, block_mask, score_mod, scale, return_lse=wanted)
    if return_aux is not None:
        return out, AuxOutput(lse=lse)
    return (out, lse) if return_lse else out
