"""Checksums of tensors, and their comparison between ranks with no wait for the device.

Note [A late verdict]
Shapes and settings are compared on the hosts, at once. The values of tensors on a GPU are compared
there, and the verdict is read when the forward pass has been queued: by then it is long in, and no
result has left the module. Until then all ranks must queue the same collectives, even if the model
branches on a value. So they all compute on the first rank's values, and get their own back after.
"""

from collections.abc import Mapping
from functools import lru_cache

import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch import Tensor

from dtensor_cp import _compat
from dtensor_cp._core.collectives import Ranks
from dtensor_cp._core.failures import collective
from dtensor_cp._core.uploads import is_capturing
from dtensor_cp.masks._dense import without_repeats

_CHUNK, _DEVICE_CHUNK = 2**15, 2**21  # words
_PIECE = 2**26  # bytes that are copied at once: an expanded mask may not fit in memory
_LARGEST_BROADCAST = 2**25  # bytes
_GOLDEN = 0x1E3779B97F4A7C15


@_compat.outside_modes
def checksum(tensor: Tensor) -> int:
    """A checksum of the tensor's bytes. The host waits for it."""
    return int(on_device(tensor))


@_compat.outside_modes
def on_device(tensor: Tensor) -> Tensor:
    """The checksum, left on the device. Each word has its own weight, so moving one shows."""
    if tensor.nbytes > _PIECE:
        dim = next(dim for dim, size in enumerate(tensor.shape) if size > 1)
        pieces = tensor.detach().split(max(tensor.size(dim) * _PIECE // tensor.nbytes, 1), dim)
        places = [(piece.storage_offset(), piece.shape) for piece in pieces]
        distinct = dict(zip(places, pieces, strict=True))
        known = {place: on_device(piece) for place, piece in distinct.items()}
        return _weighted_sum(torch.stack([known[place] for place in places]))
    data = _bytes_of(tensor)
    if not len(data):
        return data.new_zeros((), dtype=torch.int64)
    return _weighted_sum(
        (F.pad(data, (0, -len(data) % 8)) if len(data) % 8 else data).view(torch.int64)
    )


def _bytes_of(tensor: Tensor) -> Tensor:
    flat = tensor.detach().resolve_conj().resolve_neg().contiguous().view(-1)
    if flat.stride(0) != 1 or flat.storage_offset():
        flat = flat.clone(memory_format=torch.contiguous_format)
    return flat.view(torch.uint8)


def _weighted_sum(words: Tensor) -> Tensor:
    weights = _weights(words.device)
    parts = words.split(len(weights))
    sums = [((part ^ (part >> 31)) * weights[: len(part)]).sum() for part in parts]
    return sums[0] if len(sums) == 1 else _weighted_sum(torch.stack(sums))


@lru_cache(maxsize=8)
def _weights(device: torch.device) -> Tensor:
    count = _CHUNK if device.type == "cpu" else _DEVICE_CHUNK
    weights = torch.arange(1, count + 1, device=device) * _GOLDEN
    return (weights ^ (weights >> 29)) * _GOLDEN | 1


def is_compared_late(tensor: Tensor) -> bool:
    return tensor.is_cuda


class Comparison:
    """Compares tensors on a device between ranks. See Note [A late verdict]."""

    def __init__(self, tensors: Mapping[str, Tensor], ranks: Ranks) -> None:
        self._names, self._ranks = list(tensors), ranks
        self._distinct = {id(tensor): tensor for tensor in tensors.values()}
        sums = {key: on_device(tensor) for key, tensor in self._distinct.items()}
        own = torch.stack([sums[id(tensor)] for tensor in tensors.values()] * ranks.size)
        everyone = torch.empty_like(own)
        with collective("comparing the ranks' inputs", ranks.group, own):
            dist.all_to_all_single(everyone, own, group=ranks.group)
        everyone, self._arrived = everyone.view(ranks.size, -1), None
        self._own_values: list[tuple[Tensor, Tensor]] = []
        if is_capturing():  # no host will be there to read it
            message = "Ranks disagree: they replay a CUDA graph on different inputs."
            _compat.assert_on_device((everyone == everyone[0]).all(), message)
            self._everyone = torch.zeros_like(everyone, device="cpu")
            return
        self._everyone = everyone.to("cpu", non_blocking=True)
        if everyone.is_cuda:
            self._arrived = torch.cuda.current_stream(everyone.device).record_event()

    def take_first_ranks_values(self) -> None:
        """Overwrites the tensors with rank 0's, except large ones, which no model branches on."""
        small = [t for t in self._distinct.values() if 0 < t.nbytes <= _LARGEST_BROADCAST]
        if not small or is_capturing():
            return
        small.sort(key=Tensor.element_size, reverse=True)  # so that each is aligned
        own = torch.cat(list(map(_bytes_of, small)))
        first = own.clone()
        with collective("comparing the ranks' inputs", self._ranks.group, first):
            dist.broadcast(first, group=self._ranks.group, group_src=0)
        sizes = [tensor.nbytes for tensor in small]
        self._own_values = list(zip(small, own.split(sizes), strict=True))
        for tensor, values in zip(small, first.split(sizes), strict=True):
            _overwrite(tensor, values)

    def differing(self) -> dict[str, int]:
        """This rank's checksum of each tensor that is not the same on all."""
        if self._arrived is not None and not self._arrived.query():
            self._arrived.synchronize()
        by_name = zip(self._names, self._everyone.T.tolist(), strict=True)
        result = {name: sums[self._ranks.rank] for name, sums in by_name if len(set(sums)) > 1}
        for tensor, values in self._own_values if result else ():
            _overwrite(tensor, values)
        return result


def may_steer(name: str, tensor: Tensor) -> bool:
    """Whether a tensor is too large to broadcast, and yet a plan may depend on it."""
    return tensor.nbytes > _LARGEST_BROADCAST and ("mask" in name or not tensor.is_floating_point())


def _overwrite(tensor: Tensor, data: Tensor) -> None:
    """Writes unseen by autograd: the values are the same unless the call is about to raise."""
    with torch.inference_mode(tensor.is_inference()):
        target = without_repeats(tensor.data)
        target.copy_(data.view(tensor.dtype).view(tensor.shape)[tuple(map(slice, target.shape))])
