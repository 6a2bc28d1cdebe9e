"""`tree_decode`: each rank attends to its own keys, and the states are merged."""

from collections.abc import Mapping, Sequence

import torch
import torch.distributed as dist
from torch import Tensor
from torch.distributed.device_mesh import DeviceMesh

from dtensor_cp._core.collectives import Ranks
from dtensor_cp._core.failures import collective
from dtensor_cp._core.uploads import sent_to
from dtensor_cp._decode.agreement import Agreement
from dtensor_cp._decode.checks import (
    check_attention,
    check_options,
    check_plain,
    integers,
    mesh_ranks,
    refuse_grad,
)
from dtensor_cp._decode.merge import reduced
from dtensor_cp._kernels.interface import Scores
from dtensor_cp._kernels.registry import decoded_state
from dtensor_cp._ops.attention import autocasted


@torch.compiler.disable
def tree_decode(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    mesh: DeviceMesh | None = None,
    *,
    scale: float | None = None,
    causal: bool = True,
    window: int | None = None,
    softcap: float | None = None,
    sinks: Tensor | None = None,
    lengths: Tensor | Sequence[int] | None = None,
    positions: Tensor | None = None,
    query_start: Tensor | Sequence[int] | int | None = None,
    symmetric_memory: bool = False,
) -> Tensor:
    """Attention of one query or a few over keys that are spread over ranks, and stay there.

    By default the sequence is rank 0's keys, then rank 1's, and so on, and the queries are its last
    tokens: their own keys are among ``k``. Only ``k``, ``v``, ``lengths`` and ``positions``
    hold each rank's own values. If the ranks differ in anything else, all raise; on a GPU the
    result is NaN, and a later call raises. It has no backward pass.

    Args:
        q: ``[batch, heads, queries, head_dim]``, the same on each rank.
        k: This rank's keys, ``[batch, kv_heads, keys, head_dim]``. ``kv_heads`` divides ``heads``.
            Ranks may hold different numbers of keys, or none.
        v: This rank's values, ``[batch, kv_heads, keys, value_dim]``.
        mesh: A 1-D mesh. With None, this process holds all keys.
        scale: Multiplies the scores; by default ``head_dim ** -0.5``.
        causal: Whether a query is kept from seeing later tokens.
        window: A query sees its own key and the ``window - 1`` before it.
        softcap: Turns a score into ``softcap * tanh(score / softcap)``.
        sinks: ``[heads]``. The score of one more key that every query sees, whose value is zero.
        lengths: ``[batch]``. How many of this rank's keys each row has; the rest are not read.
        positions: ``[keys]`` or ``[batch, keys]``. Where in the sequence this rank's keys are. A
            negative position hides a key, as for padding.
        query_start: The position of the first query: a number, or ``[batch]``. Where positions
            matter, giving this and ``positions`` saves the small collective that finds them.
        symmetric_memory: As for `all_reduce_state`.

    Returns:
        ``[batch, heads, queries, value_dim]``, with the same bits on each rank. A query that sees
        no key gives zeros.

    Example:
        >>> q, k = torch.ones(1, 8, 1, 16), torch.ones(1, 2, 1000, 16)
        >>> tree_decode(q, k, k).shape
        torch.Size([1, 8, 1, 16])
    """
    check_plain(q=q, k=k, v=v)
    q, k, v = map(autocasted, (q, k, v))
    check_attention(q, k, v)
    check_options(q, window, softcap, sinks)
    refuse_grad("tree_decode", q, k, v, sinks)
    if window is not None and not causal:
        raise ValueError("A window looks back from its query, so it needs causal=True.")
    ranks = None if mesh is None else mesh_ranks(mesh, q)
    batch, queries, keys = q.size(0), q.size(2), k.size(2)
    lengths = integers("lengths", lengths, (batch,))
    positions = integers("positions", positions, (keys,), (batch, keys))
    start = integers("query_start", query_start, (), (batch,))
    positions, start = (t if t is None else sent_to(q.device, t) for t in (positions, start))

    is_masked = causal and (queries > 1 or window is not None or start is not None)
    options = {"causal": bool(causal), "window": window}
    if is_masked:  # a rank without them would count its keys from another start
        options["whether positions are given"] = positions is not None
    scores, starts = Scores(scale, softcap), start if start is None else start.expand(batch)
    agreement = Agreement.of_decoding(
        q, v, scores, options, {"sinks": sinks, "query_start": starts}
    )

    filled = None
    if lengths is not None:
        _check_lengths(lengths, keys)
        filled = torch.arange(keys, device=q.device) < sent_to(q.device, lengths)[:, None]
    if positions is not None:
        positions = positions.expand(batch, keys)
        filled = positions >= 0 if filled is None else filled & (positions >= 0)
    mask = None if filled is None else filled[:, None, None]
    if is_masked:
        if positions is None or start is None:
            positions, end = _located(positions, filled, k, ranks, agreement.settings)
            start = end - queries if start is None else start
        in_reach = causal_mask(start, queries, positions, window)
        mask = in_reach if mask is None else mask & in_reach
    state = decoded_state(q, k, v, mask, scores)
    return finished(state, ranks, agreement, sinks, symmetric_memory).to(q.dtype)


def causal_mask(start: Tensor | int, queries: int, positions: Tensor, window: int | None) -> Tensor:
    """``[batch or 1, 1, queries, keys]``, for keys at ``positions``."""
    first = start.view(-1, 1, 1, 1) if isinstance(start, Tensor) else start
    rows = first + torch.arange(queries, device=positions.device).view(1, 1, -1, 1)
    keys = torch.atleast_2d(positions)[:, None, None]
    return keys <= rows if window is None else (keys <= rows) & (keys > rows - window)


def finished(
    state: tuple[Tensor, Tensor],
    ranks: Ranks | None,
    agreement: Agreement,
    sinks: Tensor | None,
    symmetric_memory: bool = False,
) -> Tensor:
    """The output over all ranks' keys, from this rank's state."""
    if ranks is not None and ranks.size > 1:
        state = reduced(*state, ranks, agreement, symmetric_memory=symmetric_memory)
    out, lse = state
    if sinks is None:
        return out
    share = torch.sigmoid(lse - sinks[:, None]).masked_fill_(lse.isneginf(), 0)
    return out * share[..., None]


def _check_lengths(lengths: Tensor, keys: int) -> None:
    # On an accelerator, looking at the values would stall every step.
    if lengths.is_cpu and not ((lengths >= 0) & (lengths <= keys)).all():
        raise ValueError(
            f"lengths must count this rank's own keys in each row, from 0 to {keys}, but is "
            f"{lengths.tolist()}."
        )


def _located(
    positions: Tensor | None,
    filled: Tensor | None,
    k: Tensor,
    ranks: Ranks | None,
    settings: Mapping[str, object],
) -> tuple[Tensor, Tensor]:
    """The positions of this rank's keys, and the length of each row's whole sequence."""
    batch, keys = k.size(0), k.size(2)
    if positions is None:
        own = torch.full((batch,), keys, device=k.device) if filled is None else filled.sum(1)
    else:
        assert filled is not None
        own = ((positions + 1) * filled).amax(1) if keys else positions.new_zeros(batch)
    everyone = own[None]
    if ranks is not None and ranks.size > 1:
        everyone = own.new_empty(ranks.size, batch)
        with collective("counting keys for decoding", ranks.group, own, settings):
            dist.all_to_all_single(everyone, own.repeat(ranks.size, 1), group=ranks.group)
    if positions is not None:
        return positions, everyone.amax(0)
    before = everyone[: ranks.rank if ranks else 0].sum(0)
    return before[:, None] + torch.arange(keys, device=k.device), everyone.sum(0)
