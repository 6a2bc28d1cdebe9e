"""`attention`: checks its inputs, turns the mask into tiles, and runs the plan on the shards."""

from collections.abc import Callable
from contextlib import ExitStack
from functools import partial
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.nn.attention.flex_attention import BlockMask

from dtensor_cp import _compat
from dtensor_cp._attention.dispatch import prepare_across_ranks, run_schedule
from dtensor_cp._attention.exchange import over
from dtensor_cp._checks.rank_check import RankCheck
from dtensor_cp._compat import patches
from dtensor_cp._compat.opaque import trace_as_one_node
from dtensor_cp._core.collectives import Split, reshard
from dtensor_cp._core.failures import refuse_jit_trace
from dtensor_cp._core.layout import Layout, consecutive, zigzag
from dtensor_cp._core.seeds import draw_seed
from dtensor_cp._core.states import acc_dtype, empty_state
from dtensor_cp._kernels.interface import Problem
from dtensor_cp._planning.plan import Plan, check_plan
from dtensor_cp._planning.schedules import SPARSE, check_strategy
from dtensor_cp._planning.ulysses import split_heads
from dtensor_cp._tensor.context import Context
from dtensor_cp._tensor.grids import settled
from dtensor_cp._tensor.meta import keep
from dtensor_cp._tensor.placing import mixed_meshes
from dtensor_cp._tensor.sharded import Sharded, adopt, replicate, shard_as, shard_of, wrap
from dtensor_cp.masks._base import Mask
from dtensor_cp.masks._builtin import Builtin
from dtensor_cp.masks._convert import as_mask
from dtensor_cp.masks._recorded import record

_SEQ = 2
_MOST_KEPT = 16  # calls in a context; each holds its mask


@torch.compiler.disable
def attention(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    mask: Mask | Tensor | BlockMask | Plan | Callable[..., Tensor] | None = None,
    *,
    score_mod: Callable[..., Tensor] | None = None,
    scale: float | None = None,
    strategy: str = "auto",
    return_lse: bool = False,
    sinks: Tensor | None = None,
) -> Any:
    """Attention over a sequence that may be sharded. SDPA and flex_attention dispatch to it.

    Args:
        q: ``[batch, heads, queries, head_dim]``, sharded or plain.
        k: ``[batch, kv_heads, keys, head_dim]``, sharded or plain. ``kv_heads`` divides ``heads``.
        v: ``[batch, kv_heads, keys, value_dim]``, sharded or plain.
        mask: Over the whole sequence: one from `masks`, a flex ``BlockMask`` or ``mask_mod``, a
            bool or additive tensor that broadcasts to ``[batch, heads, queries, keys]``, or a
            `Plan`, which stands for its mask, strategy and profile.
        score_mod: As for flex_attention, for soft-capping, ALiBi and the like. It sees global
            positions, and the tensors that it captures get gradients.
        scale: Multiplies the scores; by default ``head_dim ** -0.5``.
        strategy: ``"sparse"`` sends each key to the ranks that read it, and ``"ring"`` does so one
            shard at a time. ``"all_gather"`` sends all keys to all ranks. ``"ulysses"`` splits the
            heads instead of the tokens, ``"hybrid"`` does that inside nodes, and ``"hybrid:N"``
            among N neighbouring ranks. ``"auto"`` follows the style that sharded the inputs, or
            else chooses from a cost model.
        return_lse: Also return the natural log of each row's sum of exponentiated scores.
        sinks: ``[heads]``. The score of one more key that every query sees, whose value is zero.
            It counts in the lse.

    Returns:
        ``out``, ``[batch, heads, queries, value_dim]`` and placed like ``q``; or ``(out, lse)``.
        A query that sees no key gives zeros, and an lse of -inf.

    Example:
        >>> from dtensor_cp import masks
        >>> q = k = v = torch.ones(1, 4, 10, 16)
        >>> attention(q, k, v, masks.causal()).shape
        torch.Size([1, 4, 10, 16])
    """
    out, lse = sharded_attention(
        q, k, v, mask, score_mod, scale, strategy, return_lse=return_lse, sinks=sinks
    )
    return (out, lse) if return_lse else out


def sharded_attention(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    mask: Any,
    score_mod: Callable[..., Tensor] | None = None,
    scale: float | None = None,
    strategy: str = "auto",
    dropout_p: float = 0.0,
    return_lse: bool = False,
    sinks: Tensor | None = None,
    detach_lse: bool = False,
) -> tuple[Tensor, Tensor | None]:
    """`attention`, with the further options of SDPA. Returns ``(out, lse or None)``.

    Asking for a detached lse changes no kernel, and so no rounding and no dropout mask.
    """
    q, k, v = (adopt(settled(tensor)) for tensor in (q, k, v))
    if _compat.is_any_autocast_enabled():
        q, k, v = map(autocasted, (q, k, v))
    is_plain = score_mod is None and sinks is None and not (dropout_p or return_lse)
    key = _key(q, k, v, mask, scale, strategy) if is_plain else None
    if key is not None and (known := _recalled(key, q, k, v)) is not None:
        return known, None
    refuse_jit_trace()
    mask = autocasted(mask) if isinstance(mask, Tensor) else mask
    context = _common_context(q, k, v)
    if context is not None and context.unchecked:
        settings = {"strategy": strategy, "scale": scale, "dropout": dropout_p}
        with ExitStack() as scopes:
            _check_ranks_agree(context, (q, k, v), mask, settings, scopes)
            return sharded_attention(
                q, k, v, mask, score_mod, scale, strategy, dropout_p, return_lse, sinks, detach_lse
            )
    _check(q, k, v)
    if k.size(0) != q.size(0):
        k, v = (tensor.expand(q.size(0), -1, -1, -1) for tensor in (k, v))
        key = None
    # No kernel takes a head size of 0, yet there are scores. A column of zeros changes none.
    if not q.size(3):
        q, k, key = F.pad(q, (0, 1)), F.pad(k, (0, 1)), None
    if is_only_for_lse := return_lse and not v.size(3):
        v = F.pad(v, (0, 1))
    profile = context.profile if context else None
    if isinstance(mask, Plan):
        strategy = mask.strategy if strategy == "auto" else strategy
        profile = mask.profile or profile
        mask = _planned_mask(mask, k.size(_SEQ), context.ranks.size if context else 1)
    if sinks is not None and sinks.shape != (q.size(1),):
        raise ValueError(
            f"sinks must hold one score for each of the {q.size(1)} query heads, but has shape "
            f"{tuple(sinks.shape)}."
        )
    strategy = context.strategy if context and strategy == "auto" else strategy
    check_strategy(strategy, context.ranks.size if context else None)
    rank = context.ranks.rank if context else 0

    def shared(tensor: Tensor) -> Tensor:
        whole = replicate(adopt(tensor))
        return context.all_reduce_grad(whole) if context else whole

    def reported(op: str, tensor: Tensor) -> Tensor:
        tensor = adopt(tensor)
        report_gather(op, tensor, q.size(_SEQ), k.size(_SEQ))
        return shared(tensor)

    of_mask = partial(reported, "attn_mask" if isinstance(mask, Tensor) else "mask_mod")
    # Dropout is drawn by tile, and a bias may prove to be learned only when it is recomputed.
    sizes = q.size(_SEQ), k.size(_SEQ), (q.size(0), q.size(1))
    mask = as_mask(mask, *sizes, q.device, of_mask, keeps_zeros=dropout_p > 0)
    of_score_mod = partial(reported, "score_mod")
    mask.check_batch(q.size(0))
    tiles = mask.tiles(q.size(_SEQ), k.size(_SEQ))
    problem = Problem(
        mask=mask,
        tiles=tiles if q.numel() and v.numel() else (),
        scale=q.size(-1) ** -0.5 if scale is None else float(scale),
        heads=split_heads(q.size(1), k.size(1), 1)[0],
        score_mod=score_mod and record(score_mod, q.device, of_score_mod, acc_dtype(q.dtype)),
        dropout_p=dropout_p,
        seed=draw_seed(rank) if dropout_p else 0,
        sinks=None if sinks is None else shared(sinks),
        returns_lse=return_lse,
        lse_has_gradient=return_lse and not detach_lse,
    )
    if problem.mask.row_shift is not None and sinks is not None:
        raise NotImplementedError(
            "With sinks, a row of an additive mask must not consist of huge negative numbers. "
            "Hide keys with -inf, or with a bool mask."
        )

    if context is None:
        whole = consecutive([q.size(_SEQ)]), k.size(_SEQ)
        out, lse = run_schedule((q, k, v), problem, whole, 0, SPARSE, over(None))
    else:
        rows = Split(_SEQ, _ascending_layout([q], context))
        keys: Layout | int = k.size(_SEQ)
        if isinstance(k, Sharded) or isinstance(v, Sharded):
            keys = _ascending_layout([k, v], context)
            if key is not None and (q._split, k._split, v._split) != (rows, *[(_SEQ, keys)] * 2):  # type: ignore[attr-defined]
                key = None  # tokens must move first
            k, v = (shard_as(tensor, Split(_SEQ, keys), context) for tensor in (k, v))
        else:
            k, v = shared(k), shared(v)
        tensors, layouts = (shard_as(q, rows, context), k, v), (rows.layout, keys)
        prepared = prepare_across_ranks(tensors, problem, layouts, context.ranks, strategy, profile)
        if key is not None:
            keep(context.cache.attention, key, prepared, _MOST_KEPT)
        out, lse = prepared(*tensors)
        out = _placed_like(q, out, rows, context)
        lse = _placed_like(q, lse, rows, context) if return_lse else lse
    if not return_lse:
        return out, None
    out, shift = out[..., :0] if is_only_for_lse else out, problem.mask.row_shift
    lse = lse if shift is None else lse + shift.squeeze(-1)
    return out, lse.detach() if detach_lse else lse


def report_gather(op: str, tensor: Tensor, q_len: int, k_len: int) -> None:
    """Warns that a mask or a captured tensor is gathered, unless it has one value a token."""
    if not isinstance(tensor, Sharded):
        return
    has_pairs = tensor.shape[-2:] == (q_len, k_len) and min(q_len, k_len) > 1
    if has_pairs or (op == "score_mod" and tensor.is_floating_point()):
        tensor._context.warn_if_inside(op, tensor._split)


def _key(q: Any, k: Any, v: Any, mask: Any, scale: Any, strategy: Any) -> tuple[Any, ...] | None:
    """A cache key for all that the checks and the plan depend on, or None if there is none."""
    if not (isinstance(q, Sharded) and isinstance(k, Sharded) and isinstance(v, Sharded)):
        return None
    context = q._context
    if context.unchecked or not (mask is None or isinstance(mask, Builtin)):
        return None
    if not (type(strategy) is str and (scale is None or type(scale) is float)):
        return None
    settings = scale, strategy, context.strategy, context.profile
    return q._meta, k._meta, v._meta, q.device, k.device, v.device, mask, *settings


def _recalled(key: tuple[Any, ...], q: Any, k: Any, v: Any) -> Tensor | None:
    """The result, if an earlier layer has prepared this call."""
    if (prepared := q._context.cache.attention.get(key)) is None:
        return None
    return wrap(prepared(shard_of(q), shard_of(k), shard_of(v))[0], q._split, q._context)


def autocasted(tensor: Tensor) -> Tensor:
    device = tensor.device.type
    enabled = torch.amp.is_autocast_available(device) and torch.is_autocast_enabled(device)
    if enabled and tensor.is_floating_point() and tensor.dtype != torch.float64:
        return tensor.to(torch.get_autocast_dtype(device))
    return tensor


def _check_ranks_agree(
    context: Context,
    tensors: tuple[Tensor, ...],
    mask: Any,
    settings: dict[str, Any],
    scopes: ExitStack,
) -> None:
    """Compares the ranks' calls, once, for tensors that no style has checked."""
    checked = RankCheck({f"the {name}": value for name, value in settings.items()})
    for name, tensor in zip("qkv", tensors, strict=True):
        checked.add(name, tensor)
    checked.add_mask("the mask", mask)
    cure = "Every rank must make the same attention call, with the mask of the whole sequence."
    checked.check(context.ranks, torch.device(context.mesh.device_type), cure, (), scopes)
    context.unchecked = False


def _check(q: Tensor, k: Tensor, v: Tensor) -> None:
    shapes = f"q is {tuple(q.shape)}, k is {tuple(k.shape)} and v is {tuple(v.shape)}"
    if not q.ndim == k.ndim == v.ndim == 4:
        raise ValueError(f"Attention takes [batch, heads, seq, head_dim] tensors, but {shapes}.")
    if k.shape[:3] != v.shape[:3] or q.size(3) != k.size(3) or k.size(0) not in (1, q.size(0)):
        raise ValueError(
            "q and k must agree in batch and head_dim, and k and v in batch, heads and length, "
            f"but {shapes}."
        )
    if q.size(1) % max(k.size(1), 1) or (q.size(1) and not k.size(1)):
        raise ValueError(f"The number of KV heads must divide that of query heads, but {shapes}.")
    if not (q.dtype == k.dtype == v.dtype and q.is_floating_point()):
        raise ValueError(
            f"q, k and v must share a floating-point dtype, but are {q.dtype}, {k.dtype} and "
            f"{v.dtype}. Cast them, or use torch.autocast."
        )
    if not q.device == k.device == v.device:
        raise ValueError(
            f"q, k and v lie on {q.device}, {k.device} and {v.device}. Move them to one."
        )


def _common_context(*tensors: Tensor) -> Context | None:
    contexts = [tensor._context for tensor in tensors if isinstance(tensor, Sharded)]
    for other in contexts[1:]:
        if other.mesh != contexts[0].mesh:
            raise mixed_meshes(contexts[0].mesh, other.mesh)
    return contexts[0] if contexts else None


def _planned_mask(plan: Plan, length: int, world_size: int) -> Any:
    if isinstance(plan.mask, tuple):
        raise ValueError("This plan is for a list of masks. Pass the mask of this layer instead.")
    check_plan(plan, length, world_size if world_size > 1 else plan.world_size)
    return plan.mask


def _ascending_layout(tensors: list[Tensor], context: Context) -> Layout:
    for tensor in tensors:
        if isinstance(tensor, Sharded) and tensor._split.dim == _SEQ:
            return tensor._split.layout.ascending
    return zigzag(tensors[0].size(_SEQ), context.ranks.size)


def _placed_like(q: Tensor, shard: Tensor, rows: Split, context: Context) -> Tensor:
    target = None if not isinstance(q, Sharded) else q._split if q._split.dim <= _SEQ else rows
    if target != rows:
        # Keep the memory order of q, so that the layout changes nothing in the code that follows.
        order = sorted(range(shard.ndim), key=q.stride, reverse=True)
        source, to = (s and Split(order.index(s.dim), s.layout) for s in (rows, target))
        moved = reshard(shard.permute(order), source, to, context.ranks)
        shard = moved.movedim(list(range(shard.ndim)), order)
    return shard if target is None else wrap(shard, target, context)


def _example(q: Tensor, k: Tensor, v: Tensor, return_lse: bool = False) -> Any:
    """For tracing: tensors that are like the results of `attention` in all but their values."""
    corner = q[..., :1, :1]
    dtype = (corner @ corner).dtype  # as under autocast
    out, lse = empty_state(q, v.size(-1))
    history = q.sum() + k.sum() + v.sum()
    return ((out + history).to(dtype), lse + history) if return_lse else (out + history).to(dtype)


@patches.on_first_use
def _register_with_dynamo() -> None:
    trace_as_one_node(attention, _example, {"q", "k", "v", "return_lse"})
