"""One batch for all ranks of a context group."""

import io
import pickle
from collections.abc import Iterable, Iterator
from itertools import chain
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor
from torch.distributed.device_mesh import DeviceMesh
from torch.utils.data import DistributedSampler

from dtensor_cp._checks.generators import generator_states, set_generator_states
from dtensor_cp._core.collectives import gather_integers
from dtensor_cp._core.failures import collective
from dtensor_cp._style.replicas import broadcast
from dtensor_cp._tensor.context import ranks_of

_BATCH, _END, _FAILURE = range(3)  # the highest among the ranks decides
_UNKNOWN = -1
_ACTIVITY = "sharing a batch"


def share_batches(
    loader: Iterable[Any] | None, mesh: DeviceMesh, *, data_mesh: DeviceMesh | None = None
) -> Iterable[Any]:
    """Gives every rank of ``mesh`` the batches that its first rank reads from ``loader``.

    Only that rank's loader runs, so the others may be shuffled or seeded differently, have another
    length, or be None. With each batch, they also take over its global random generators (torch's,
    Python's and NumPy's), which loading has advanced. If a loader raises, every rank does.

    This call and each step of the loop are collectives.

    Args:
        loader: A ``DataLoader`` or any other iterable. A batch is anything that can be pickled.
        mesh: The 1-D mesh of the context group.
        data_mesh: The 1-D mesh of the data dimension, if there is one. All groups then stop with
            the one that has the fewest batches. Split the data over this mesh, not over all ranks.

    Returns:
        An iterable that starts ``loader`` anew for each loop, and has a length if that has one.

    Example::

        dp, cp = mesh["dp"], mesh["cp"]
        sampler = DistributedSampler(dataset, dp.size(), dp.get_local_rank())
        for batch in share_batches(DataLoader(dataset, sampler=sampler), cp, data_mesh=dp):
            model(**batch).loss.backward()
    """
    return _SharedBatches(loader, mesh, data_mesh)


class _SharedBatches:
    def __init__(self, loader: Any, mesh: DeviceMesh, data_mesh: DeviceMesh | None) -> None:
        self._loader, self._mesh, self._data_mesh = loader, mesh, data_mesh
        if data_mesh is not None and len(set(_members(mesh)) & set(_members(data_mesh))) > 1:
            raise ValueError(
                "data_mesh and mesh must be different dimensions of one mesh, as mesh['dp'] and "
                "mesh['cp'] are."
            )
        first = _gather([isinstance(loader, Iterable), _length_of(loader)], mesh)[0]
        readable, lengths = zip(*_gather(first, data_mesh), strict=True)
        if not all(readable):
            raise TypeError("The first rank of each context group needs a loader to iterate over.")
        check_sampler(loader, mesh, data_mesh)
        self._length = min(lengths)

    def __len__(self) -> int:
        if self._length == _UNKNOWN:
            raise TypeError("The loader has no length.")
        return self._length

    def __iter__(self) -> Iterator[Any]:
        reads = self._mesh.get_local_rank() == 0
        return first_ranks_batches(self._loader if reads else (), self._mesh, self._data_mesh)


def check_sampler(loader: Any, mesh: DeviceMesh, data_mesh: DeviceMesh | None) -> None:
    """Raises on every rank if a sampler gives the ranks of one group different rows."""
    is_split = len({rank for (rank,) in _gather([_sampler_rank(loader)], mesh)} - {_UNKNOWN}) > 1
    if any(split for (split,) in _gather([is_split], data_mesh)):
        raise ValueError(
            "The DistributedSampler splits the data between the ranks of a context group, of "
            "which only the first reads: the rest of the data would be skipped. Give it the "
            "data dimension, as in DistributedSampler(dataset, dp.size(), "
            "dp.get_local_rank()), or use none if there is no such dimension."
        )


def first_ranks_value(value: Any, mesh: DeviceMesh) -> Any:
    return next(first_ranks_batches([value], mesh, None))


def first_ranks_batches(
    loader: Iterable[Any], mesh: DeviceMesh, data_mesh: DeviceMesh | None
) -> Iterator[Any]:
    """Every rank steps through its ``loader``, and gets the batch of the group's first rank."""
    sends = mesh.get_local_rank() == 0
    batches = chain(loader)  # it starts the loader with the first read, since that may fail too
    device = torch.device(mesh.device_type)
    while True:
        outcome, batch, message, error = _BATCH, None, None, None
        try:
            try:
                batch = next(batches)
            except StopIteration:
                outcome = _END if sends else _BATCH
            if sends and mesh.size() > 1:
                message = _BatchPickler((batch, generator_states(device)))
        except Exception as caught:
            outcome, error = _FAILURE, caught
        outcome = max(_gather(max(_gather([outcome], mesh)), data_mesh))[0]
        if outcome == _FAILURE:
            raise error or RuntimeError("The loader failed on another rank, whose error says why.")
        if message is not None:
            message.send(mesh)
        elif not sends:
            batch, states = _BatchUnpickler(mesh).load()
            set_generator_states(states, device)
        if outcome == _END:
            return
        yield batch


class _BatchPickler(pickle.Pickler):
    """A batch that is ready to send. Its tensors travel beside the pickle, without a copy.

    It pickles at once, so that a value that cannot be sent fails before any rank waits for it.
    """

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
        _broadcast_pickle(self._stream.getvalue(), mesh)
        for tensor in self._tensors.values():
            broadcast(tensor.detach().resolve_conj().resolve_neg(), mesh, _ACTIVITY)


class _BatchUnpickler(pickle.Unpickler):
    """Its ``load`` gives the batch that the first rank sends."""

    def __init__(self, mesh: DeviceMesh) -> None:
        super().__init__(io.BytesIO(_broadcast_pickle(b"", mesh)))
        self._mesh = mesh
        self._tensors: dict[int, Tensor] = {}

    def persistent_load(self, description: Any) -> Tensor:
        key, shape, dtype, device_type, requires_grad = description
        if key not in self._tensors:
            tensor = torch.empty(shape, dtype=dtype, device=device_type)
            broadcast(tensor, self._mesh, _ACTIVITY)
            self._tensors[key] = tensor.requires_grad_(requires_grad)
        return self._tensors[key]


def _broadcast_pickle(data: bytes, mesh: DeviceMesh) -> bytes:
    box, group = [data], mesh.get_group()
    with collective(_ACTIVITY, group):
        dist.broadcast_object_list(box, group=group, group_src=0)
    return box[0]


def _gather(values: list[int], mesh: DeviceMesh | None) -> list[list[int]]:
    if mesh is None:
        return [values]
    return gather_integers(values, ranks_of(mesh), torch.device(mesh.device_type))


def _members(mesh: DeviceMesh) -> list[int]:
    ranks_of(mesh)  # raises unless it has one dimension
    return mesh.mesh.tolist()


def _length_of(loader: Any) -> int:
    try:
        return len(loader)
    except (TypeError, NotImplementedError):
        return _UNKNOWN


def _sampler_rank(loader: Any) -> int:
    batches = getattr(loader, "batch_sampler", None)
    holders = loader, batches, getattr(batches, "batch_sampler", None)  # Accelerate wraps it
    samplers = (getattr(holder, "sampler", None) for holder in holders)
    return next((s.rank for s in samplers if isinstance(s, DistributedSampler)), _UNKNOWN)
