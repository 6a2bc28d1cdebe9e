"""DDP and FSDP2, which may all-reduce gradients over the context group for us."""

import weakref
from collections.abc import Hashable
from typing import Protocol

import torch.distributed as dist
from torch import Tensor, nn
from torch.nn.parallel import DistributedDataParallel

from dtensor_cp._compat import data_parallel, engine
from dtensor_cp._core.collectives import Ranks


class Wrapper(Protocol):
    """A data-parallel wrapper. See Note [Leaving the sum to a wrapper]."""

    key: Hashable  # the same for all that share `watched`
    members: frozenset[int]  # the global ranks that it reduces over
    was_hooked: bool  # what the last backward found

    def watched(self) -> list[Tensor]:
        """The parameters whose hooks would see a gradient before it is reduced."""

    def will_finish(self) -> bool:
        """In backward: False if this one is seen to leave the wrapper waiting for a gradient."""

    def claim(self, parameter_id: int) -> bool:
        """In backward: whether it will add up the ranks' gradients of this parameter."""


class Ddp:
    def __init__(self, ddp: DistributedDataParallel) -> None:
        self._parameters = {id(p): p for p in data_parallel.reduced_parameters(ddp)}
        self._reduced_in: dict[int | None, int] | None = None  # by backward; None under `no_sync`
        self._finds_unused = ddp.find_unused_parameters and not ddp.static_graph
        self._needs_all = not (ddp.find_unused_parameters or ddp.static_graph)
        self.has_hidden_uses = False  # in a reentrant checkpoint, which the graph does not show
        self.key: Hashable = id(self)
        self.members = frozenset(dist.get_process_group_ranks(ddp.process_group))
        self.was_hooked = False

    def holds(self, parameter: Tensor) -> bool:
        return id(parameter) in self._parameters

    def note_forward(self, syncs: bool) -> None:
        self._reduced_in = {} if syncs else None
        self.has_hidden_uses = False

    def watched(self) -> list[Tensor]:
        return list(self._parameters.values())

    def will_finish(self) -> bool:
        # Short of one gradient, DDP leaves all as they are, and raises only in the next forward.
        if self._reduced_in is None or self.has_hidden_uses or not self._needs_all:
            return True
        return all(map(engine.will_reach, self._parameters.values()))

    def claim(self, parameter_id: int) -> bool:
        # DDP reduces the first backward after a forward, with all that `no_sync` left before it.
        # If it looks for unused parameters, that backward ends the step for those too.
        backward, key = engine.backward_id(), None if self._finds_unused else parameter_id
        return self._reduced_in is None or self._reduced_in.setdefault(key, backward) == backward


class Fsdp:
    def __init__(self, group: data_parallel.FsdpGroup) -> None:
        self.group = group
        self.key: Hashable = group.root
        self.members = frozenset(group.mesh.mesh.flatten().tolist())
        self.was_hooked = False

    def watched(self) -> list[Tensor]:
        return self.group.parameters_of_root()

    def will_finish(self) -> bool:
        return True

    def claim(self, parameter_id: int) -> bool:
        return not self.group.has_custom_reduction


_DDPS: weakref.WeakKeyDictionary[nn.Module, Ddp] = weakref.WeakKeyDictionary()
# By the id of a parameter, for as long as it lives. torch's weak dictionary is much slower.
_FSDPS: dict[int, Fsdp | None] = {}


def ddp_around(module: nn.Module, ranks: Ranks) -> Ddp | None:
    """The DDP whose forward pass this call of ``module`` is, or is a part of."""
    ddp = module if isinstance(module, DistributedDataParallel) else data_parallel.running_ddp()
    # Threaded ranks overwrite each other's record of the running DDP.
    if ddp is None or dist.get_backend(ranks.group) == "threaded":
        return None
    if data_parallel.has_comm_hook(ddp):  # it may do anything but add
        return None
    if ddp not in _DDPS:
        _DDPS[ddp] = Ddp(ddp)
    _DDPS[ddp].note_forward(ddp.require_backward_grad_sync)
    return _DDPS[ddp]


def fsdp_of(parameter: Tensor) -> Fsdp | None:
    """The FSDP2 group that gathered this parameter, or None. The answer never changes."""
    if id(parameter) not in _FSDPS:
        _note_fsdp([parameter], None)
        for group in data_parallel.FsdpGroup.all():
            if any(p is parameter for p in group.parameters()):
                _note_fsdp(group.parameters(), Fsdp(group))
    return _FSDPS[id(parameter)]


def _note_fsdp(parameters: list[Tensor], wrapper: Fsdp | None) -> None:
    for parameter in parameters:
        _FSDPS[id(parameter)] = wrapper
        weakref.finalize(parameter, _FSDPS.pop, id(parameter), None)
