"""Finds out whether the ranks are about to do the same thing, and if not, how they differ.

While they agree it takes one collective of a fixed size, whatever each rank was given. Only when
the digests differ do the texts themselves travel.
"""

from collections import Counter
from collections.abc import Mapping, Sequence
from contextlib import ExitStack, suppress
from functools import partial
from numbers import Real
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor
from torch.distributed.tensor import DTensor
from torch.nn.attention.flex_attention import BlockMask

from dtensor_cp import _compat
from dtensor_cp._checks import checksums
from dtensor_cp._core.collectives import Ranks, gather_integers, gather_json
from dtensor_cp._core.failures import collective
from dtensor_cp._core.seeds import derive_seed
from dtensor_cp._core.trees import tensors_in
from dtensor_cp._planning.plan import Plan
from dtensor_cp._tensor.sharded import Sharded
from dtensor_cp.masks._block import digest_of_blocks
from dtensor_cp.masks._builtin import Builtin

_ROUNDING = 64  # in units of the last place of the largest value
_VALUES = "values "  # starts the text of a checksum, which means nothing to a reader
_NUMBER = "the Python value of "  # starts the subject of a difference that the caller judges


class RankCheck:
    """Collects what must be the same on every rank, as a text for each subject, and compares it."""

    def __init__(self, texts: Mapping[str, object] = {}) -> None:
        self._texts = {subject: str(text) for subject, text in texts.items()}
        self._floats: dict[str, Tensor] = {}
        self._on_device: dict[str, Tensor] = {}
        self.unlike_numbers: dict[str, str] = {}  # by name, what `check` found of each

    def add(self, name: str, value: Any, compares_sizes: bool = True) -> None:
        """Notes tensors, masks, plans and numbers. Unless ``compares_sizes``, sizes may differ."""
        if isinstance(value, Tensor):
            self._add_tensor(name, value, compares_sizes)
        elif _is_numbers(value):
            if compares_sizes:
                self._texts[f"{_NUMBER}{name}"] = str(value)
        elif isinstance(value, Mapping):
            for key, item in value.items():
                self.add(f"{name}[{key!r}]", item, compares_sizes)
        elif isinstance(value, list | tuple):
            for i, item in enumerate(value):
                self.add(f"{name}[{i}]", item, compares_sizes)
        elif isinstance(value, Plan):
            self._texts[f"the placement of {name}"] = repr(value.placement)
            self._texts[f"the strategy of {name}"] = f"{value.strategy} with {value.profile}"
            self.add_mask(f"the mask of {name}", value.mask)
        elif isinstance(value, BlockMask | Builtin):
            self.add_mask(name, value)
        elif hasattr(value, "__dataclass_fields__"):
            self.add(name, tensors_in(value), compares_sizes)

    def add_mask(self, name: str, mask: Any, depth: int = 0) -> None:
        """Adds a mask. A function counts as its name and the values that it closes over."""
        if isinstance(mask, Builtin | int | float):
            self._texts[name] = repr(mask)
        elif isinstance(mask, BlockMask):
            self._texts[f"the size of {name}"] = str((mask.seq_lengths, mask.BLOCK_SIZE))
            with _compat.outside_selective_checkpoint():  # a recomputation does not check again
                self._add_tensor(name, mask.to_dense(), compares_sizes=True)
            if name in self._on_device:  # the plan follows from them, so they cannot wait
                self._texts[name] = f"{_VALUES}{digest_of_blocks(mask)}"
            self.add_mask(f"the mask_mod of {name}", mask.mask_mod, depth)
        elif isinstance(mask, list | tuple):
            for i, item in enumerate(mask):
                self.add_mask(f"{name}[{i}]", item, depth)
        elif isinstance(mask, partial):
            self.add_mask(name, [mask.func, *mask.args, *mask.keywords.values()], depth)
        elif hasattr(mask, "__closure__") and depth < 4:
            self._texts[name] = mask.__qualname__
            for variable, cell in zip(
                mask.__code__.co_freevars, mask.__closure__ or (), strict=True
            ):
                with suppress(ValueError):  # it has no value yet
                    self.add_mask(f"{variable} in {name}", cell.cell_contents, depth + 1)
        else:
            self.add(name, mask)

    def _add_tensor(self, name: str, tensor: Tensor, compares_sizes: bool) -> None:
        self._texts[f"the dtype of {name}"] = str(tensor.dtype)
        if not compares_sizes or tensor.is_nested:
            return
        self._texts[f"the shape of {name}"] = str(tuple(tensor.shape))
        if isinstance(tensor, Sharded):
            dim, layout = tensor._split
            self._texts[f"the placement of {name}"] = f"{_VALUES}{dim} {hash(layout)}"
        elif isinstance(tensor, DTensor):
            self._texts[f"the placement of {name}"] = str(tensor.placements)
        elif (
            tensor.layout == torch.strided
            and _compat.has_values(tensor)
            and not tensor.is_quantized
        ):
            self._texts[f"the device of {name}"] = tensor.device.type
            if checksums.is_compared_late(tensor):
                self._on_device[name] = tensor
            else:
                self._texts[name] = f"{_VALUES}{checksums.checksum(tensor)}"
            if tensor.is_floating_point():
                self._floats[name] = tensor

    @_compat.outside_modes
    def check(
        self,
        ranks: Ranks,
        device: torch.device,
        cure: str,
        extras: Sequence[int] = (),
        scopes: ExitStack | None = None,
    ) -> list[list[int]]:
        """Raises on every rank if any differs. Returns each rank's ``extras``, which may differ.

        Given ``scopes``, values on a GPU may raise only when those close: Note [A late verdict].
        """
        if ranks.size == 1 or dist.get_backend(ranks.group) == "fake":
            return [list(extras)]
        digest = derive_seed(sorted(self._texts.items()))
        everyone = gather_integers([digest, *extras], ranks, device)
        if any(other != digest for other, *_ in everyone):
            self._raise_difference(ranks, device, cure)
        if tensors := dict(sorted(self._on_device.items())):
            comparison = checksums.Comparison(tensors, ranks)
            settle = partial(self._settle, comparison, ranks, device, cure)
            if scopes is None or any(map(checksums.may_steer, tensors, tensors.values())):
                settle()
            else:
                comparison.take_first_ranks_values()
                scopes.push(lambda kind, *_: None if kind is GeneratorExit else settle())
        return [own[1:] for own in everyone]

    @_compat.outside_modes
    def _settle(
        self, comparison: checksums.Comparison, ranks: Ranks, device: torch.device, cure: str
    ) -> None:
        if differing := comparison.differing():
            self._texts = {name: f"{_VALUES}{own}" for name, own in differing.items()}
            self._raise_difference(ranks, device, cure)

    def _raise_difference(self, ranks: Ranks, device: torch.device, cure: str) -> None:
        """Raises an error that names the difference, unless it is rounding or a Python number."""
        short = {
            subject: f"{text[:101]}{derive_seed(text)}" if len(text) > 100 else text
            for subject, text in self._texts.items()
        }
        everyone = gather_json(short, ranks, device)
        subjects = dict.fromkeys(subject for texts in everyone for subject in texts)
        by_subject = {subject: [texts.get(subject) for texts in everyone] for subject in subjects}
        differing = [subject for subject, texts in by_subject.items() if len(set(texts)) > 1]
        # A number may well be the rank's own, as for logging.
        numbers = [s for s in differing if s.startswith(_NUMBER) and None not in by_subject[s]]
        # A shape or a dtype says more than the values, and values can be compared only without one.
        differing.sort(
            key=lambda name: any((t or "").startswith(_VALUES) for t in by_subject[name])
        )
        for subject in differing:
            texts = by_subject[subject]
            usual = texts.index(Counter(texts).most_common(1)[0][0])
            odd = [rank for rank, text in enumerate(texts) if text != texts[usual]]
            if subject in self._floats and all((t or "").startswith(_VALUES) for t in texts):
                odd = _beyond_rounding(self._floats[subject], usual, ranks, device)
            if subject in numbers:
                difference = _difference(subject, texts, usual, odd, ranks)
                self.unlike_numbers[subject.removeprefix(_NUMBER)] = difference
            elif odd:
                raise ValueError(f"{_difference(subject, texts, usual, odd, ranks)} {cure}")


def _is_numbers(value: Any) -> bool:
    items = value if isinstance(value, list | tuple) else [value]
    return bool(items) and all(isinstance(item, Real) for item in items)


def _difference(
    subject: str, texts: list[str | None], usual: int, odd: list[int], ranks: Ranks
) -> str:
    names = dist.get_process_group_ranks(ranks.group)
    shown = [_shortened(texts[rank] or "absent") for rank in (usual, odd[0])]
    detail = "" if any(t.startswith(_VALUES) for t in shown) else f": {shown[0]} against {shown[1]}"
    others = f" {len(odd) - 1} more differ from rank {names[usual]}." if len(odd) > 1 else ""
    pair = f"ranks {names[usual]} and {names[odd[0]]}"
    return f"Ranks disagree: {subject} differs between {pair}{detail}.{others}"


def _shortened(text: str) -> str:
    return text if len(text) <= 100 else f"{text[:97]}..."


def _beyond_rounding(tensor: Tensor, source: int, ranks: Ranks, device: torch.device) -> list[int]:
    """The ranks whose values are not those of ``source``. Some kernels vary in the last bits."""
    own = tensor.detach().to(device, torch.promote_types(tensor.dtype, torch.float32))
    theirs = own.clone(memory_format=torch.contiguous_format)
    with collective("comparing the ranks' inputs", ranks.group, theirs):
        dist.broadcast(theirs, group=ranks.group, group_src=source)
    # Masks hide keys with huge numbers, which are no measure of rounding.
    largest = float(theirs.abs().where(theirs.abs() < 1e3, 0).max())
    relative = min(_ROUNDING * torch.finfo(tensor.dtype).eps, 2**-5)
    is_close = torch.allclose(own, theirs, relative, relative * largest, equal_nan=True)
    flags = gather_integers([is_close], ranks, device)
    return [rank for rank, (flag,) in enumerate(flags) if not flag]
