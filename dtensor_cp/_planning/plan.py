"""`plan`: a placement for a mask, and what it costs each rank."""

import math
from dataclasses import dataclass, field, replace
from functools import cached_property, lru_cache
from typing import Any

import torch
from torch.distributed.tensor import Placement

from dtensor_cp._core.layout import Layout
from dtensor_cp._planning.balance import WORK_SLACK
from dtensor_cp._planning.choice import Forecast
from dtensor_cp._planning.cost import Estimate, Shape
from dtensor_cp._planning.layers import (
    Layers,
    as_values,
    batch_size_of,
    checked_sizes,
    layers_of,
    work_above,
)
from dtensor_cp._planning.picture import draw_plan
from dtensor_cp._planning.profile import GivenProfile, Profile, as_profile
from dtensor_cp._planning.schedules import SPARSE, STRATEGIES, Schedule, check_strategy
from dtensor_cp._planning.traffic import key_counts
from dtensor_cp._planning.ulysses import pooled
from dtensor_cp.masks._base import Everything
from dtensor_cp.masks._builtin import Builtin, checked_int
from dtensor_cp.masks._causal import Causal
from dtensor_cp.placements import LoadBalancedShard, ZigZagShard, _is_split, _layout_of

# Zigzag fits any length and gives every rank the same tokens, which is worth a few more keys.
_ZIGZAG_TRAFFIC_SLACK = 5  # percent
_USUAL_SHAPE = Shape(batch=1, heads=32, kv_heads=8, head_dim=128, value_dim=128, itemsize=2)


@dataclass(frozen=True)
class Plan:
    """A placement, and each rank's work and traffic under it. `plan` makes one.

    The figures are for one forward pass, with one entry for each rank. For a list of masks, they
    are the sum over the list. In a notebook, a plan draws itself.

    Attributes:
        mask: The mask as it was given; a list becomes a tuple.
        seq_len: The length of the whole sequence.
        world_size: The number of ranks.
        placement: Which rank holds which tokens.
        strategy: How K/V travel, as it was given.
        work: The visible (query, key) pairs of one head. A mask that is given by batch row is
            summed over the rows. Where heads differ, a pair counts if any of them sees it.
        tokens: The tokens that the rank holds.
        keys_received: The remote tokens whose K and V the rank fetches, for some heads or all.
            For ``"auto"``, the traffic is that of ``"sparse"``, and `estimates` has the choice's.
        keys_sent: The tokens whose K and V it sends, counted once for each reader.
        profile: The speeds that were given for ``"auto"`` to choose from, or None.

    Example:
        >>> from dtensor_cp import masks
        >>> made = plan(masks.causal(), seq_len=8, world_size=2)
        >>> made.work, made.tokens, made.keys_received
        ((18, 18), (4, 4), (4, 2))
        >>> plan(masks.sliding_window(4096), seq_len=2**17, world_size=8).chosen
        'sparse'
    """

    mask: Any
    seq_len: int
    world_size: int
    placement: Placement
    strategy: str
    work: tuple[int, ...]
    tokens: tuple[int, ...]
    keys_received: tuple[int, ...]
    keys_sent: tuple[int, ...]
    profile: Profile | None = None
    _shape: Shape = field(default=_USUAL_SHAPE, repr=False)

    @property
    def chosen(self) -> str:
        """The schedule that runs: a strategy, or ``"queries"`` if those travel instead of K/V.

        If the masks of a list get different ones, their names are joined by commas.
        """
        if self.strategy != "auto":
            return self._forecast.schedule(self.strategy).name
        return ", ".join(dict.fromkeys(one.schedule.name for one in self._forecast.choices()))

    @property
    def reason(self) -> str:
        """Why, in a sentence for each distinct mask."""
        if self.strategy != "auto":
            return f"{self.chosen} was asked for."
        return " ".join(one.reason for one in self._forecast.choices())

    @property
    def estimates(self) -> dict[str, Estimate]:
        """For each strategy, the cost model's prediction.

        Each has ``seconds`` (forward plus backward), ``forward_seconds``, ``bytes_received`` (by
        each rank, in forward) and ``memory`` (the most bytes in a rank's messages at one time).
        """
        return {name: self._forecast.estimate(name) for name in (*STRATEGIES, self.strategy)}

    @cached_property
    def _forecast(self) -> Forecast:
        placement: Any = self.placement
        layout = _layout_of(placement, self.seq_len, self.world_size).ascending
        profile = self.profile or Profile.typical("cuda")
        return Forecast(layers_of(self.mask, self.seq_len), layout, self._shape, profile)

    def __getstate__(self) -> dict[str, Any]:
        return {name: value for name, value in vars(self).items() if name != "_forecast"}

    def bytes_received(self, bytes_per_token: int) -> tuple[int, ...]:
        """The bytes that each rank receives in one forward pass.

        Args:
            bytes_per_token: The size of K and V at one position of the sequence:
                ``batch * kv_heads * (head_dim + value_dim) * itemsize``.

        Example:
            >>> plan(None, seq_len=8, world_size=2).bytes_received(1024)
            (4096, 4096)
        """
        size = checked_int(bytes_per_token, "bytes_per_token", 0)
        if self.strategy == "auto" or self._forecast.schedule(self.strategy).ulysses_size == 1:
            return tuple(keys * size for keys in self.keys_received)
        # Queries and outputs travel too, in the proportion of the plan's heads.
        batch, _, kv_heads, key, value, itemsize = self._shape
        own = batch * kv_heads * (key + value) * itemsize
        return tuple(n * size // own for n in self._forecast.estimate(self.strategy).bytes_received)

    def _repr_svg_(self) -> str:
        layout = self._forecast.layout
        return draw_plan(self.mask, self.placement, layout, self.work, self.keys_received)

    def __repr__(self) -> str:
        # A table, a tensor or a long list of documents would bury the figures.
        mask, placement = (_shortened(repr(value)) for value in (self.mask, self.placement))
        figures = ("work", "tokens", "keys_received", "keys_sent")
        return (
            f"Plan(\n  mask={mask},\n  seq_len={self.seq_len}, world_size={self.world_size}, "
            f"strategy={self.strategy!r},\n  placement={placement},\n"
            + "".join(f"  {name}={getattr(self, name)},\n" for name in figures)
            + f"  chosen={self.chosen!r},\n  reason={self.reason!r},\n)"
        )


def plan(
    mask: Any,
    seq_len: int,
    world_size: int,
    *,
    placement: Placement | None = None,
    strategy: str = "auto",
    profile: GivenProfile = None,
    batch: int | None = None,
    heads: int = 32,
    kv_heads: int | None = None,
    head_dim: int = 128,
    dtype: torch.dtype = torch.bfloat16,
) -> Plan:
    """Chooses a placement for a mask, or takes one, and counts each rank's work and traffic.

    It needs no process group, and gives the same answer in every process.

    Args:
        mask: None, a mask from `masks`, a ``BlockMask``, a ``mask_mod`` (at batch row and head 0),
            or a bool or additive tensor. Or a list of those, one for each layer: one placement
            then suits their sum.
        seq_len: The length of the whole sequence, queries and keys alike. At most 134,217,728,
            or 2,097,152 for a bare ``mask_mod``.
        world_size: The number of ranks that share it, at most 2,048.
        placement: A ``Shard``, `ZigZagShard` or `LoadBalancedShard` to assess. By default
            ``ZigZagShard(1)`` where that is as good as the planner's table, as for a causal mask,
            and otherwise ``LoadBalancedShard.for_mask(1, ...)``.
        strategy: How K/V travel, as for `attention`.
        profile: A `Profile`, or the path of one, for the cost model; by default a typical GPU's.
        batch, heads, kv_heads, head_dim, dtype: The attention that the cost model assumes. A call
            that takes the plan chooses by its real tensors. By default, ``batch`` is the mask's or
            1, and ``kv_heads`` is the greatest common divisor of ``heads`` and 8.

    Example:
        >>> from dtensor_cp import ZigZagShard, masks
        >>> mask = masks.documents([600, 100, 100, 100, 124])
        >>> plan(mask, 1024, 2, placement=ZigZagShard(1)).work
        (48400, 154800)
        >>> work = plan(mask, 1024, 2).work
        >>> max(work) / min(work) < 1.03
        True
    """
    seq_len, world_size = checked_sizes(seq_len, world_size)
    check_strategy(strategy, world_size)
    if placement is not None and not _is_split(placement):
        raise TypeError(
            f"placement must be a Shard, a ZigZagShard or a LoadBalancedShard, not {placement!r}. "
            "Leave it out to let the planner choose."
        )
    layers = layers_of(mask, seq_len)
    # Other masks hold a user's tensors, which may change and which a cache must not keep alive.
    are_values = all(isinstance(layer, Builtin | Everything) for layer, _ in layers)
    made = (_cached_plan if are_values else _plan)(layers, seq_len, world_size, placement)
    made = replace(
        made,
        mask=tuple(mask) if isinstance(mask, list) else mask,
        strategy=strategy,
        profile=as_profile(profile),
        _shape=_shape_of(layers, batch, heads, kv_heads, head_dim, dtype),
    )
    if strategy in ("auto", "sparse", "ring"):
        return made
    forecast = made._forecast
    received, sent = _traffic(layers, forecast.layout, forecast.schedule(strategy))
    return replace(made, keys_received=received, keys_sent=sent)


def placement_for(mask: Any, seq_len: int, world_size: int) -> Placement:
    """The placement that `plan` would choose, from tiles alone: evaluating a mask would sync."""
    layers = as_values(layers_of(mask, seq_len), seq_len)
    return _cached_plan(layers, seq_len, world_size, None).placement


def _shape_of(
    layers: Layers, batch: int | None, heads: int, kv_heads: int | None, head_dim: int, dtype: Any
) -> Shape:
    batch = batch_size_of(layers) if batch is None else checked_int(batch, "batch", 1)
    heads, head_dim = checked_int(heads, "heads", 1), checked_int(head_dim, "head_dim", 1)
    kv_heads = math.gcd(heads, 8) if kv_heads is None else checked_int(kv_heads, "kv_heads", 1)
    if heads % kv_heads:
        raise ValueError(f"kv_heads must divide heads, but they are {kv_heads} and {heads}.")
    if not isinstance(dtype, torch.dtype):
        raise TypeError(f"dtype must be a torch.dtype, not {dtype!r}.")
    for mask, _ in layers:
        mask.check_batch(batch)
    return Shape(batch, heads, kv_heads, head_dim, head_dim, dtype.itemsize)


def check_plan(made: Plan, seq_len: int, world_size: int) -> None:
    if (made.seq_len, made.world_size) != (seq_len, world_size):
        raise ValueError(
            f"The plan is for {made.seq_len} tokens on {made.world_size} ranks, but there are "
            f"{seq_len} on {world_size}. Plan the whole sequence, for the context-parallel mesh."
        )


def _plan(layers: Layers, length: int, world_size: int, placement: Any) -> Plan:
    if placement is not None:
        return _assessed(layers, length, world_size, placement)
    zigzag = _assessed(layers, length, world_size, ZigZagShard(1))
    plain = [mask.tiles(length, length) for mask in (Causal(), Everything())]
    if world_size == 1 or all(mask.tiles(length, length) in plain for mask, _ in layers):
        return zigzag
    each_layer = [mask for mask, times in layers for _ in range(times)]
    table = LoadBalancedShard.for_mask(1, each_layer, length, world_size)
    planned = _assessed(layers, length, world_size, table)
    return zigzag if _is_as_good(zigzag, planned) else planned


_cached_plan = lru_cache(maxsize=32)(_plan)


def _is_as_good(zigzag: Plan, planned: Plan) -> bool:
    allowed = sum(zigzag.work) * (100 + WORK_SLACK) // (100 * zigzag.world_size)
    received, least = sum(zigzag.keys_received), sum(planned.keys_received)
    is_balanced = max(zigzag.work) <= max(allowed, *planned.work)
    return is_balanced and 100 * received <= (100 + _ZIGZAG_TRAFFIC_SLACK) * least


def _assessed(layers: Layers, length: int, world_size: int, placement: Any) -> Plan:
    layout = _layout_of(placement, length, world_size).ascending
    figures = _work(layers, layout), layout.sizes, *_traffic(layers, layout, SPARSE)
    return Plan(None, length, world_size, placement, "auto", *figures)


def _traffic(
    layers: Layers, layout: Layout, schedule: Schedule
) -> tuple[tuple[int, ...], tuple[int, ...]]:
    """The keys that each rank receives, and those that it sends."""
    size, groups = schedule.ulysses_size, pooled(layout, schedule.ulysses_size)
    received, sent = [0] * groups.world_size, [0] * groups.world_size
    for mask, times in layers:
        tiles = mask.tiles(layout.length, layout.length)
        for group, (fetched, given) in enumerate(key_counts(tiles, groups, schedule)):
            received[group] += times * fetched
            sent[group] += times * given
    depth, ranks = sum(times for _, times in layers), list(enumerate(layout.sizes))
    return (
        tuple(received[r // size] + depth * (groups.sizes[r // size] - own) for r, own in ranks),
        tuple(sent[r // size] + depth * (size - 1) * own for r, own in ranks),
    )


def _work(layers: Layers, layout: Layout) -> tuple[int, ...]:
    rows = [row for own in layout.runs for run in own for row in run]
    above = dict(zip(rows, work_above(layers, layout.length, rows, exact=True), strict=True))
    return tuple(sum(above[stop] - above[start] for start, stop in own) for own in layout.runs)


def _shortened(text: str) -> str:
    text = " ".join(text.split())
    return text if len(text) <= 80 else f"{text[:50]} ... {text[-25:]}"
