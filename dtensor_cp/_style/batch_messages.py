"""Sends any batch from the first rank of a mesh to the others. Tensors travel as bytes."""

import io
import pickle
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor
from torch.distributed.device_mesh import DeviceMesh

from dtensor_cp._core.failures import collective


class Message(pickle.Pickler):
    """Packed at once, so that a value that cannot be sent fails before any rank waits for it."""

    def __init__(self, value: Any) -> None:
        self._stream = io.BytesIO()
        self._tensors: dict[int, Tensor] = {}
        super().__init__(self._stream)
        self.dump(value)

    def persistent_id(self, value: Any) -> Any:
        is_dense = type(value) is Tensor and value.layout == torch.strided and not value.is_nested
        if not is_dense or value.is_quantized or value.is_meta:
            return None
        self._tensors[id(value)] = value
        return id(value), tuple(value.shape), value.dtype, value.device.type, value.requires_grad

    def send(self, mesh: DeviceMesh) -> None:
        outline = torch.frombuffer(bytearray(self._stream.getvalue()), dtype=torch.uint8)
        _broadcast(torch.tensor([len(outline)]), mesh)
        for tensor in (outline, *self._tensors.values()):
            _broadcast(tensor.detach().resolve_conj().resolve_neg(), mesh)


class _Reader(pickle.Unpickler):
    def __init__(self, outline: bytes, mesh: DeviceMesh) -> None:
        super().__init__(io.BytesIO(outline))
        self._mesh = mesh
        self._tensors: dict[int, Tensor] = {}

    def persistent_load(self, description: Any) -> Tensor:
        key, shape, dtype, device_type, requires_grad = description
        if key not in self._tensors:
            tensor = _received(shape, dtype, self._mesh).to(device_type)
            self._tensors[key] = tensor.requires_grad_(requires_grad)
        return self._tensors[key]


def receive(mesh: DeviceMesh) -> Any:
    """The value of the `Message` that the first rank sends."""
    size = int(_received((1,), torch.int64, mesh))
    outline = bytearray(size)
    torch.frombuffer(outline, dtype=torch.uint8).copy_(_received((size,), torch.uint8, mesh))
    return _Reader(bytes(outline), mesh).load()


def _received(shape: tuple[int, ...], dtype: torch.dtype, mesh: DeviceMesh) -> Tensor:
    tensor = torch.empty(shape, dtype=dtype, device=mesh.device_type)
    _broadcast(tensor, mesh)
    return tensor


def _broadcast(tensor: Tensor, mesh: DeviceMesh) -> None:
    if tensor.numel():
        flat = tensor.to(mesh.device_type).contiguous().as_strided([tensor.numel()], [1])
        with collective("sharing a batch", mesh.get_group(), flat):
            dist.broadcast(flat.view(torch.uint8), group=mesh.get_group(), group_src=0)
