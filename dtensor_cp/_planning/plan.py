"""`plan`: a placement for a mask, and what it costs each rank."""

from dataclasses import dataclass, replace
from functools import lru_cache
from typing import Any

from torch.distributed.tensor import Placement

from dtensor_cp._layout import Layout
from dtensor_cp._planning.balance import WORK_SLACK
from dtensor_cp._planning.demand import Layers, checked_sizes, layers_of, work_above
from dtensor_cp._planning.schedules import schedule_for
from dtensor_cp._planning.traffic import messages
from dtensor_cp._runs import count
from dtensor_cp.masks._base import Everything
from dtensor_cp.masks._builtin import Builtin, checked_int
from dtensor_cp.masks._causal import Causal
from dtensor_cp.placements import LoadBalancedShard, ZigZagShard, _is_split, _layout_of

# Zigzag fits any length and gives every rank the same tokens, which is worth a few more keys.
_ZIGZAG_TRAFFIC_SLACK = 5  # percent


@dataclass(frozen=True)
class Plan:
    """A placement, and each rank's work and traffic under it. `plan` makes one.

    The figures are for one forward pass, with one entry for each rank. For a list of masks, they
    are the sum over the list.

    Attributes:
        mask: The mask as it was given; a list becomes a tuple.
        seq_len: The length of the whole sequence.
        world_size: The number of ranks.
        placement: Which rank holds which tokens.
        strategy: How K/V travel, as it was given.
        work: The visible (query, key) pairs of one head. A mask that is given by batch row is
            summed over the rows. Where heads differ, a pair counts if any of them sees it.
        tokens: The tokens that the rank holds.
        keys_received: The remote tokens whose K and V the rank fetches.
        keys_sent: The tokens whose K and V it sends, counted once for each reader.

    Example:
        >>> from dtensor_cp import masks
        >>> made = plan(masks.causal(), seq_len=8, world_size=2)
        >>> made.work, made.tokens, made.keys_received
        ((18, 18), (4, 4), (4, 2))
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
        return tuple(keys * size for keys in self.keys_received)

    def __repr__(self) -> str:
        # A table, a tensor or a long list of documents would bury the figures.
        mask, placement = (_shortened(repr(value)) for value in (self.mask, self.placement))
        figures = ("work", "tokens", "keys_received", "keys_sent")
        return (
            f"Plan(\n  mask={mask},\n  seq_len={self.seq_len}, world_size={self.world_size}, "
            f"strategy={self.strategy!r},\n  placement={placement},\n"
            + "".join(f"  {name}={getattr(self, name)},\n" for name in figures)
            + ")"
        )


def plan(
    mask: Any,
    seq_len: int,
    world_size: int,
    *,
    placement: Placement | None = None,
    strategy: str = "auto",
) -> Plan:
    """Chooses a placement for a mask, or takes one, and counts each rank's work and traffic.

    It needs no process group, and gives the same answer in every process.

    Args:
        mask: None, a mask from `masks`, a ``BlockMask``, a ``mask_mod`` (at batch row and head 0),
            or a bool or additive tensor. Or a list of those, one for each layer: one placement
            then suits their sum.
        seq_len: The length of the whole sequence, queries and keys alike.
        world_size: The number of ranks that share it.
        placement: A ``Shard``, `ZigZagShard` or `LoadBalancedShard` to assess. By default
            ``ZigZagShard(1)`` where that is as good as the planner's table, as for a causal mask,
            and otherwise ``LoadBalancedShard.for_mask(1, ...)``.
        strategy: How K/V travel, as for `attention`.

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
    schedule_for(strategy)
    if placement is not None and not _is_split(placement):
        raise TypeError(
            f"placement must be a Shard, a ZigZagShard or a LoadBalancedShard, not {placement!r}. "
            "Leave it out to let the planner choose."
        )
    layers = layers_of(mask, seq_len)
    # Other masks hold a user's tensors, which may change and which a cache must not keep alive.
    are_values = all(isinstance(layer, Builtin | Everything) for layer, _ in layers)
    made = (_cached_plan if are_values else _plan)(layers, seq_len, world_size, placement)
    return replace(made, mask=tuple(mask) if isinstance(mask, list) else mask, strategy=strategy)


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
    received, sent = [0] * world_size, [0] * world_size
    for mask, times in layers:
        for (owner, reader), keys in messages(mask.tiles(length, length), layout, layout).items():
            received[reader] += times * count(keys)
            sent[owner] += times * count(keys)
    figures = _work(layers, layout), layout.sizes, tuple(received), tuple(sent)
    return Plan(None, length, world_size, placement, "auto", *figures)


def _work(layers: Layers, layout: Layout) -> tuple[int, ...]:
    rows = [row for own in layout.runs for run in own for row in run]
    above = dict(zip(rows, work_above(layers, layout.length, rows, exact=True), strict=True))
    return tuple(sum(above[stop] - above[start] for start, stop in own) for own in layout.runs)


def _shortened(text: str, width: int = 80) -> str:
    text = " ".join(text.split())
    return text if len(text) <= width else f"{text[: width - 30]} ... {text[-25:]}"
