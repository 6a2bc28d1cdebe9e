"""Runs code on fake tensors, and logs the memory that it would take.

Note [What is fake]
Floating-point tensors are fake, and so is all that is computed from them. Ids, positions and index
tables are real, since models and plans branch on them. Fake tensors lie on the CPU even when they
stand for a GPU's: autograd and FSDP2 would ask a real one for its streams.
"""

import weakref
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from itertools import count
from operator import itemgetter
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor
from torch._subclasses.fake_tensor import FakeTensor, FakeTensorMode
from torch.utils._python_dispatch import TorchDispatchMode

from dtensor_cp import _compat
from dtensor_cp._compat import flash

_aten = _compat.aten
_LARGEST_REAL = 2**28  # bytes
_CPU, _META = torch.device("cpu"), torch.device("meta")
_DEVICE_OF = torch.ops.prim.device.default
_ALL_TO_ALL = torch.ops.c10d.alltoall_base_.default
_FAKE_MODE = torch._C._TorchDispatchModeKey.FAKE
_NEEDS_VALUES = {torch.Tag.data_dependent_output, torch.Tag.dynamic_output_shape}
_CONSTANT_LIKE = {_aten.zeros_like.default, _aten.ones_like.default, _aten.full_like.default}
_FUSED_BACKWARD = {flash.varlen_flash_backward, _compat.cudnn_attention_backward}


@contextmanager
def fake_group(rank: int, size: int) -> Iterator[None]:
    """A default process group whose other ranks do not exist."""
    # In some versions of torch, it is this import that lets collectives take fake tensors.
    from torch.distributed._tools import fake_collectives  # noqa: F401
    from torch.testing._internal.distributed.fake_pg import FakeStore

    dist.init_process_group("fake", rank=rank, world_size=size, store=FakeStore())
    try:
        yield
    finally:
        dist.destroy_process_group()


@dataclass(eq=False, slots=True)
class Allocation:
    """Memory that was held between two ticks of a `Simulation`."""

    size: int
    part: str
    start: int
    stop: float = float("inf")


class Simulation(TorchDispatchMode):
    """See Note [What is fake]. Collectives do nothing.

    Args:
        device_type: What the fake tensors stand for, ``"cuda"`` or ``"cpu"``.
        part: Names the use of the memory that is being allocated.
        resized_part: The part whose storages may be resized, which is no op that a mode sees.
    """

    def __init__(self, device_type: str, part: Callable[[], str], resized_part: str) -> None:
        super().__init__()
        self.log: list[Allocation] = []
        self.tick = count().__next__
        self._part, self._resized_part = part, resized_part
        self._fakes = FakeTensorMode(allow_non_fake_inputs=True, allow_fallback_kernels=False)
        self._fakes._dtensor_cp_stands_for = device_type  # type: ignore[attr-defined]
        self._alive: dict[int, tuple[weakref.ref[Any], Allocation]] = {}
        self._finished_work: Any = None
        self._resized: set[int] = set()
        self._known: dict[Any, Callable[[list[Tensor]], Any] | None] = {}

    def allocation_of(self, tensor: Tensor) -> Allocation:
        return self._alive[id(tensor.untyped_storage())][1]

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if func is _DEVICE_OF and type(args[0]) is FakeTensor:
            return args[0].fake_device
        if any(kind is not FakeTensor and kind is not Tensor for kind in types):
            return NotImplemented  # a subclass comes back with its plain tensors
        kwargs, given = kwargs or {}, list[Tensor]()
        if torch._C._get_dispatch_mode(_FAKE_MODE) is not None:  # DTensor works out a shape
            return func(*args, **kwargs)
        if func is _ALL_TO_ALL and FakeTensor in types:
            return self._all_to_all(args, kwargs)
        if func.namespace == "c10d":
            return func(*args, **kwargs)
        call: Any = func, _described((*args, *kwargs, *kwargs.values()), given)
        if func.is_view or func is _aten._unsafe_view.default:
            call += tuple(tensor.storage_offset() for tensor in given)
        if (remake := self._known.get(call)) is not None:
            result = remake(given)
        else:
            result = self._result(func, args, kwargs, given, has_fakes=FakeTensor in types)
            if torch.Tag.inplace_view not in func.tags:
                self._known[call] = self._remaker(result, given)
        known = {id(tensor.untyped_storage()) for tensor in given}
        for tensor in result if isinstance(result, (list, tuple)) else [result]:
            if isinstance(tensor, Tensor) and id(storage := tensor.untyped_storage()) not in known:
                known.add(id(storage))
                if type(tensor) is FakeTensor or not tensor.is_meta:
                    self._allocate(storage)
        if func in _FUSED_BACKWARD:
            size = _workspace(*args[1:3])
            self.log.append(Allocation(size, self._part(), self.tick(), self.tick()))
        return result

    @classmethod
    def _should_skip_dynamo(cls) -> bool:
        return False  # nothing is compiled here, and the guard costs more than most ops

    def _remaker(self, result: Any, given: list[Tensor]) -> Callable[[list[Tensor]], Any] | None:
        """Makes a result like this one from like arguments, several times as fast as torch does."""
        if type(result) in (list, tuple):
            parts: list[Any] = [self._remaker(part, given) for part in result]
            kind = type(result)
            return (lambda given: kind(part(given) for part in parts)) if all(parts) else None
        if type(result) is not FakeTensor or result.constant is not None:
            return None
        for i, tensor in enumerate(given):
            if tensor is result:
                return itemgetter(i)
        storages, storage = [t.untyped_storage() for t in given], result.untyped_storage()
        base = next((i for i, one in enumerate(storages) if one is storage), None)
        place, size = (result.storage_offset(), result.shape, result.stride()), storage.nbytes()
        fakes, dtype, device = self._fakes, result.dtype, result.fake_device

        def remake(given: list[Tensor]) -> Tensor:
            if base is None:
                storage = torch.UntypedStorage(size, device=_META)
            else:
                storage = given[base].untyped_storage()
            blank = torch.empty(0, dtype=dtype, device=_META)
            return FakeTensor(fakes, blank.set_(storage, *place), device)

        return remake

    def _result(
        self, func: Any, args: Any, kwargs: Any, given: list[Tensor], has_fakes: bool
    ) -> Any:
        if has_fakes:
            result = func(*args, **kwargs)
            if func in _CONSTANT_LIKE and _is_real(result):
                value = args[1] if len(args) > 1 else func is _aten.ones_like.default
                return torch.full(result.shape, value, dtype=result.dtype)
            return result
        device = kwargs.get("device") or next((tensor.device for tensor in given), _CPU)
        makes_nothing = func.is_view or func._schema.is_mutable or func.namespace != "aten"
        if device.type == "meta" or makes_nothing or _NEEDS_VALUES.intersection(func.tags):
            return func(*args, **kwargs)
        with self._fakes:
            result = func(*args, **kwargs)
        if isinstance(result, Tensor) and not _is_real(result):
            return result
        result = func(*args, **kwargs)
        return result.zero_() if "empty" in func.__name__ else result  # no message will fill it

    def _all_to_all(self, args: Any, kwargs: Any) -> Any:
        for tensor in args[:2]:
            self.allocation_of(tensor).part = "messages"
        if self._finished_work is None:  # torch takes long over the sizes of many ranks
            self._finished_work = _ALL_TO_ALL(*args, **kwargs)
        return self._finished_work

    def _allocate(self, storage: torch.UntypedStorage) -> None:
        self._note_resizes()
        key, allocation = id(storage), Allocation(storage.nbytes(), self._part(), self.tick())
        self._alive[key] = weakref.ref(storage, lambda _: self._free(key)), allocation
        self.log.append(allocation)
        if allocation.part == self._resized_part:
            self._resized.add(key)

    def _free(self, key: int) -> None:
        if key in self._alive:
            self._alive.pop(key)[1].stop = self.tick()
        self._resized.discard(key)

    def _note_resizes(self) -> None:
        changes = []
        for key in tuple(self._resized):
            reference, allocation = self._alive[key]
            if (storage := reference()) is not None and storage.nbytes() != allocation.size:
                allocation.stop = self.tick()
                changes.append((key, reference, storage.nbytes(), allocation.part))
        for key, reference, size, part in changes:
            self.log.append(allocation := Allocation(size, part, self.tick()))
            self._alive[key] = reference, allocation


def _described(value: Any, tensors: list[Tensor]) -> Any:
    """All that the shape of a result depends on. The tensors in ``value`` join ``tensors``."""
    if isinstance(value, Tensor):
        tensors.append(value)
        kind = type(value), value.dtype, type(value) is not FakeTensor and value.is_meta
        return kind, value.shape, value.stride()
    if isinstance(value, (list, tuple)):
        return tuple([_described(item, tensors) for item in value])
    return type(value), value


def _is_real(like: Any) -> bool:
    is_index = isinstance(like, Tensor) and like.dtype != torch.int8
    return is_index and not like.is_floating_point() and like.nbytes <= _LARGEST_REAL


def _workspace(q: Tensor, k: Tensor) -> int:
    """What a GPU's attention kernel holds in backward, unseen: dq in fp32, and dk and dv for each
    query head. The heads are dimension 1."""
    group = q.size(1) // k.size(1)
    return 4 * q.numel() + (2 * group * k.nbytes if group > 1 else 0)
