"""What travels with sharded tensors, so that a checkpoint's recomputation finds it again."""

import sys
import warnings
from dataclasses import dataclass, field
from types import FrameType
from typing import Any

import torch
from torch import Tensor, nn
from torch.distributed.device_mesh import DeviceMesh

from dtensor_cp import _compat
from dtensor_cp._collectives import Ranks, Split, share
from dtensor_cp._planning.profile import Profile
from dtensor_cp._tensor.buckets import GradientBuckets, local_part
from dtensor_cp._tensor.forms import Memo
from dtensor_cp._tensor.gradients import ParameterGradients
from dtensor_cp.placements import _Split

_LIBRARIES = ("dtensor_cp", "torch", "einops")  # a warning points past these, at their caller


class GatherWarning(UserWarning):
    """An op needed the whole sequence on every rank. Its result is exact, but it does not scale.

    Example:
        >>> import warnings
        >>> with warnings.catch_warnings():
        ...     warnings.simplefilter("error", GatherWarning)  # to find the op with a traceback
    """


@dataclass(eq=False, slots=True)
class Context:
    mesh: DeviceMesh
    ranks: Ranks
    placement: _Split  # what the user asked for; derived tensors report it where it still holds
    length: int  # of the dimension that it was asked for
    strategy: str = "auto"
    buckets: GradientBuckets | None = None  # while the styled module runs
    warned: set[tuple[str, str, int]] = field(default_factory=set)
    gradients: ParameterGradients | None = None
    profile: Profile | None = None
    strict: bool = False
    memo: Memo = field(default_factory=Memo)
    unchecked: bool = False  # whether the next attention call should see that the ranks agree

    def share(self, whole: Tensor) -> Tensor:
        """`share`, through a bucket or a wrapper for a parameter. Of a DTensor, the local part."""
        if not (whole.requires_grad and torch.is_grad_enabled()):
            if whole.requires_grad and self.gradients is not None and _compat.in_function_forward():
                self.gradients.note_hidden_use()
            return local_part(whole)
        shared = None
        if self.gradients is not None and _is_parameter(whole):
            shared = self.gradients.share(whole, self.buckets)
        return share(local_part(whole), self.ranks) if shared is None else shared

    def warn_of_gather(self, op: str) -> None:
        """Warns once for each op and line of the user's code."""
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


class LastMemo:
    """Lets a forward pass use the answers of the one before, while the tokens lie as they did."""

    def __init__(self) -> None:
        self._last: tuple[Any, Memo] | None = None

    def __reduce__(self) -> Any:
        return LastMemo, ()  # a memo holds a process group, which cannot be copied

    def pass_on(self, split: Split, context: Context) -> None:
        basis = split, context.placement.dim, context.ranks  # all that rules ask of a context
        if self._last is not None and self._last[0] == basis:
            context.memo = self._last[1]
        self._last = basis, context.memo


def _is_parameter(tensor: Tensor) -> bool:
    return type(tensor) is nn.Parameter or isinstance(tensor, nn.Parameter)


def _package_of(frame: FrameType) -> str:
    return frame.f_globals.get("__name__", "").partition(".")[0]


def ranks_of(mesh: DeviceMesh) -> Ranks:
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
