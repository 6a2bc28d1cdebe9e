"""The mesh and the settings that sharded tensors carry, which a recomputation finds again."""

import sys
import threading
import warnings
import weakref
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field, replace
from types import FrameType
from typing import Any

import torch
from torch import Tensor, nn
from torch.distributed.device_mesh import DeviceMesh

from dtensor_cp import _compat
from dtensor_cp._compat import engine
from dtensor_cp._core.collectives import Ranks, Split, all_reduce_grad
from dtensor_cp._core.layout import Layout
from dtensor_cp._gradients.buckets import GradientBuckets, local_part
from dtensor_cp._gradients.parameters import ParameterGradients
from dtensor_cp._planning.profile import Profile
from dtensor_cp._tensor.meta import OpCache
from dtensor_cp.placements import _layout_of, _Split

_LIBRARIES = ("dtensor_cp", "torch", "einops")  # a warning points past these, at their caller
_thread = threading.local()


class GatherWarning(UserWarning):
    """An op needed the whole sequence on every rank. Its result is exact, but it does not scale.

    Example:
        >>> import warnings
        >>> with warnings.catch_warnings():
        ...     warnings.simplefilter("error", GatherWarning)  # to find the op with a traceback
    """


class MixesTokens(Exception):
    """An op would see that it runs on a tile. See Note [Tiles of a block]."""


@dataclass(eq=False, slots=True)
class ModuleCall:
    """One call of a styled module. The tensors inside it have it; its outputs do not."""

    module: weakref.ref[nn.Module]
    layout: Layout  # of the main input
    is_running: Callable[[], bool]
    buckets: GradientBuckets | None  # while it runs
    takes_grid: bool = False  # see Note [Where tokens begin]
    names: dict[int, str] = field(default_factory=dict)
    paddings: dict[Any, Any] = field(default_factory=dict)  # see _ops/sdpa.py
    lengths: dict[int, Any] = field(default_factory=dict)  # of a tower's images, read from a device

    def end(self) -> None:
        self.is_running, self.buckets = lambda: False, None

    def name_of(self, parameter: Tensor) -> str | None:
        if id(parameter) not in self.names and (module := self.module()) is not None:
            self.names.update((id(p), name) for name, p in module.named_parameters())
        return self.names.get(id(parameter))


class _WeaklyHeld:
    __slots__ = ("__weakref__",)


@dataclass(eq=False, slots=True)
class Context(_WeaklyHeld):
    """What the sharded tensors of one forward pass share: the group, settings and caches."""

    mesh: DeviceMesh
    ranks: Ranks
    placement: _Split  # what the user asked for; derived tensors report it where it still holds
    length: int  # of the dimension that it was asked for
    strategy: str = "auto"
    call: ModuleCall | None = None
    warned: set[tuple[str, str, int]] = field(default_factory=set)
    gradients: ParameterGradients | None = None
    profile: Profile | None = None
    strict: bool = False
    recurrence: str = "auto"
    cache: OpCache = field(default_factory=OpCache)
    unchecked: bool = False  # whether the next attention call should see that the ranks agree
    tile_tokens: int | None = None
    is_tower: bool = False  # see Note [Towers]
    is_token_wise: bool = False  # whether any other op raises `MixesTokens`

    def all_reduce_grad(self, whole: Tensor) -> Tensor:
        """A replicated tensor for this rank's own work. Backward sums its partial gradients.

        Those of a parameter go through a bucket, DDP or FSDP2. A DTensor gives its local tensor.
        """
        if not (whole.requires_grad and torch.is_grad_enabled()):
            if whole.requires_grad and self.gradients is not None and _compat.in_function_forward():
                self.gradients.note_hidden_use()
            return local_part(whole)
        shared = None
        if self.gradients is not None and _is_parameter(whole):
            shared = self.gradients.all_reduce_grad(whole, self.call.buckets if self.call else None)
        return all_reduce_grad(local_part(whole), self.ranks) if shared is None else shared

    def main_layout(self) -> Layout:
        """The layout of the sequence that the placement was asked for."""
        return _layout_of(self.placement, self.length, self.ranks.size)

    def warn_if_inside(self, op: str, split: Split) -> None:
        """Reports a gather that the user asked for, if a styled module is running."""
        outer = running_context(self.ranks)
        if outer and outer.call and outer.call.is_running() and split.layout.length > 1:
            outer.warn_of_gather(op)

    def warn_of_gather(self, op: str) -> None:
        """Warns once for each op and line of the user's code, or raises under ``strict``."""
        if self.strict and self.ranks.size > 1:
            raise RuntimeError(
                f"{op} needs tokens from other ranks, and the style has strict=True. Write that "
                "step with ops that treat each token alone, or drop `strict` to let it gather."
            )
        frame: FrameType = sys._getframe()
        level = 1
        while frame.f_back is not None and _package_of(frame) in _LIBRARIES:
            frame, level = frame.f_back, level + 1
        site = op, frame.f_code.co_filename, frame.f_lineno
        if self.ranks.size > 1 and site not in self.warned:
            warnings.warn(
                f"{op} needs tokens from other ranks, so the whole sequence is gathered for it. "
                "The result is exact, but its time and memory do not shrink with more ranks.",
                GatherWarning,
                stacklevel=level,
            )
            self.warned.add(site)


@contextmanager
def running(context: Context) -> Iterator[None]:
    """Makes ``context`` this thread's running one, for the forward pass of a styled module."""
    before = getattr(_thread, "running", None)
    _thread.running = weakref.ref(context), engine.recomputation_id()
    try:
        yield
        _thread.running = before  # not after an interrupt: see Note [Interrupted calls]
    finally:
        if context.call is not None:
            context.call.end()


def note_use(context: Context) -> None:
    """Makes ``context`` the running one in a checkpoint's recomputation, which has no call."""
    recomputation = context.call and engine.recomputation_id()
    if recomputation is not None and running_context(context.ranks) is None:
        _thread.running = weakref.ref(context), recomputation


def running_context(ranks: Ranks | None = None) -> Context | None:
    """The context of the styled module that this thread is in, if it runs on ``ranks``."""
    reference, recomputation = getattr(_thread, "running", None) or (lambda: None, None)
    context = reference()
    if context is None or recomputation != engine.recomputation_id():
        return None
    is_inside = recomputation is not None or context.call.is_running()
    return context if is_inside and ranks in (None, context.ranks) else None


def inherited(split: Split, fresh: Context, outer: Context | None = None) -> Context:
    """The context of a new sharded tensor: ``fresh``, or that of the styled module around it."""
    outer = outer or running_context(fresh.ranks)
    if outer is None or outer.call is None:
        return fresh
    if split.layout == outer.call.layout:
        return outer
    return replace(outer, placement=fresh.placement, length=fresh.length, cache=fresh.cache)


class LastOpCache:
    """Hands a module's op cache on to its next forward pass, if the layout is the same."""

    def __init__(self) -> None:
        self._last: tuple[Any, OpCache] | None = None

    def __reduce__(self) -> Any:
        return LastOpCache, ()  # a cache holds a process group, which cannot be copied

    def pass_on(self, split: Split, context: Context) -> None:
        basis = split, context.placement.dim, context.ranks  # all that rules ask of a context
        if self._last is not None and self._last[0] == basis:
            context.cache = self._last[1]
        self._last = basis, context.cache


def _is_parameter(tensor: Tensor) -> bool:
    return type(tensor) is nn.Parameter or isinstance(tensor, nn.Parameter)


def _package_of(frame: FrameType) -> str:
    return frame.f_globals.get("__name__", "").partition(".")[0]


def ranks_of(mesh: DeviceMesh) -> Ranks:
    """The context group of a 1-D mesh."""
    if mesh.ndim != 1:
        names = mesh.mesh_dim_names
        cure = (
            f'Slice out the one for context parallelism, as in mesh["{names[-1]}"].'
            if names
            else 'Name them with mesh_dim_names=("dp", "cp"), and pass the slice mesh["cp"].'
        )
        raise ValueError(f"The mesh must have one dimension, but has {mesh.ndim}. {cure}")
    if mesh.get_coordinate() is None:
        raise ValueError("This rank is not part of the mesh. Use the mesh only on its own ranks.")
    return Ranks(mesh.get_group(), mesh.get_local_rank(), mesh.size())
