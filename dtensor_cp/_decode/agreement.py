"""The check that the ranks merge states of one call. It sends nothing of its own unless it fails.

On a CPU every rank knows at once. On a GPU the host does not wait: the rows that differ are NaN,
and the fault is copied to the host, where a later call finds it.
"""

import operator
import weakref
from collections.abc import Mapping
from functools import reduce

import torch
import torch.distributed as dist
from torch import Tensor

from dtensor_cp import _compat
from dtensor_cp._checks import checksums
from dtensor_cp._checks.rank_check import RankCheck
from dtensor_cp._core.collectives import Ranks
from dtensor_cp._core.failures import log_of, raise_on_every_rank
from dtensor_cp._core.seeds import derive_seed
from dtensor_cp._core.uploads import keep_if_capturing
from dtensor_cp._decode import fingerprints
from dtensor_cp._decode.schedule import QUERY_WORDS
from dtensor_cp._kernels.interface import Scores

# Of a query's norm. Some kernels vary in the last bits, and a model's layers add that up.
_ROUNDING = {torch.float64: 1e-5, torch.float32: 1e-4, torch.float16: 1e-2, torch.bfloat16: 5e-2}
_INTEGERS = {2: torch.int16, 4: torch.int32, 8: torch.int64}
_FAULTS = {
    fingerprints.OTHER_QUERIES: "q differs between them",
    fingerprints.OTHER_SETTINGS: "a shape, a dtype, an option or a mask differs between them",
}
_CURE = (
    "States merge only if all ranks attend with the same queries and options. Make the same call "
    "on each rank; if they sample tokens, give them one seed or broadcast the token."
)
# The worst fault so far: on the device, and on the host.
_faults = weakref.WeakKeyDictionary[dist.ProcessGroup, dict[torch.device, tuple[Tensor, Tensor]]]()


class Agreement:
    """Checks that ranks have the same ``settings`` and ``tensors``, and ``q`` up to rounding."""

    def __init__(
        self,
        settings: dict[str, object],
        q: Tensor | None = None,
        tensors: Mapping[str, Tensor] = {},
    ) -> None:
        self.settings, self._q, self._tensors = settings, q, tensors
        self.words = 1 if q is None else QUERY_WORDS

    @classmethod
    def of_decoding(
        cls,
        q: Tensor,
        v: Tensor,
        scores: Scores,
        options: Mapping[str, object],
        tensors: Mapping[str, Tensor | None],
    ) -> "Agreement":
        settings = {
            "the shape of q": tuple(q.shape),
            "the dtype of q": q.dtype,
            "the number of KV heads": v.size(1),
            "the head size of v": v.size(3),
            "scale": number(scores.scale_for(q)),
            "softcap": scores.softcap and number(scores.softcap),
            **options,
        }
        given = {name: tensor for name, tensor in tensors.items() if tensor is not None}
        settings |= {f"the dtype of {name}": tensor.dtype for name, tensor in given.items()}
        return cls(settings, q, given)

    def start(self, rows: int, ranks: Ranks, device: torch.device) -> Tensor:
        """This rank's fingerprints. It raises if the device found a fault in an earlier call."""
        if device not in (by_device := _faults.setdefault(ranks.group, {})):
            by_device[device] = _no_fault(device)
        self._fault, self._on_host = held = by_device[device]
        keep_if_capturing(held)
        if fault := int(self._on_host):
            message = f"Ranks disagreed in an earlier call, which gave NaN: {_FAULTS[fault]}."
            raise_on_every_rank(ranks.group, f"{message} {_CURE}")
        checksum = derive_seed(self.settings) % 2**30
        if self._q is None:
            return fingerprints.of_settings(checksum, rows, device)
        tags = [_tags(name, tensor) for name, tensor in self._tensors.items()]
        return fingerprints.of_queries(
            checksum, self._q, reduce(operator.add, tags) if tags else None
        )

    def compared(self, prints: Tensor, lse: Tensor) -> Tensor:
        tolerance = 0.0 if self._q is None else _ROUNDING[self._q.dtype]
        return fingerprints.compared(prints, lse, tolerance, self._fault)

    def finish(self, ranks: Ranks) -> None:
        """Raises if the ranks differed. On a GPU it leaves that to a later call."""
        if log_of(ranks.group) is None or self._fault.is_meta:
            return  # no message has really come
        if checksums.is_compared_late(self._fault):
            self._on_host.copy_(self._fault, non_blocking=True)
        elif fault := int(self._fault):
            self._fault.zero_()
            check = RankCheck(self.settings)
            for name, tensor in {"q": self._q, **self._tensors}.items():
                check.add(name, tensor)
            check.check(ranks, self._fault.device, _CURE)  # which names the ranks and the values
            raise ValueError(f"Ranks disagree: {_FAULTS[fault]}. {_CURE}")


def number(value: float) -> str:
    """A float without its last bits, in which ``d ** -0.5`` and ``1 / sqrt(d)`` may differ."""
    return f"{float(value):.12g}"


def _tags(name: str, tensor: Tensor) -> Tensor:
    """Integers that broadcast to ``[batch, heads]``. A small tensor is its own, at no launch."""
    if name == "sinks":
        return tensor.view(_INTEGERS[tensor.element_size()])
    return tensor[:, None] if name == "query_start" else checksums.on_device(tensor).view(1)


@_compat.outside_modes
def _no_fault(device: torch.device) -> tuple[Tensor, Tensor]:
    on_host = torch.zeros((), dtype=torch.int32, device="cpu", pin_memory=device.type == "cuda")
    return torch.zeros((), dtype=torch.int32, device=device), on_host
