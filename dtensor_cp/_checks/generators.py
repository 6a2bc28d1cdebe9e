"""The global random generators, which ranks may have seeded differently.

Note [Common randomness]
Every rank runs the ops on replicated tensors, so those must draw the same numbers. The ranks' check
carries a digest of each global generator. Where they differ, all take a seed from rank 0's for the
length of the forward pass. A checkpoint saves and restores torch's states as it would any others.
"""

import ctypes
import random
import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial
from hashlib import blake2b
from typing import Any, NamedTuple

import torch

from dtensor_cp._core.runs import CPU
from dtensor_cp._core.seeds import default_generator, derive_seed
from dtensor_cp._core.uploads import is_capturing


class Generator(NamedTuple):
    """One interface to the generators of torch, Python and NumPy."""

    get_state: Callable[[], Any]
    set_state: Callable[[Any], Any]
    digest_of: Callable[[Any], int]
    seed: Callable[[int], Any]
    draw: Callable[[], Any]
    is_on_gpu: bool = False

    def digest(self) -> int:
        return self.digest_of(self.get_state())

    @contextmanager
    def seeded(self, seed: int) -> Iterator[None]:
        """Runs a block from ``seed``, then restores the state: one draw on, if the block drew."""
        if is_capturing() and self.is_on_gpu:
            raise RuntimeError(
                "The ranks' CUDA generators differ, and a CUDA graph cannot seed them alike. Call "
                "torch.manual_seed with one seed on all ranks before the capture."
            )
        own = self.get_state()
        self.seed(seed)
        start = self.digest()
        yield  # with no `finally`: see Note [Interrupted calls]
        was_used = self.digest() != start
        self.set_state(own)
        if was_used:
            self.draw()


def global_generators(device: torch.device) -> list[Generator | None]:
    """torch's generators for host and device, Python's and NumPy's. None if one is absent."""
    on_device = None if device.type == "cpu" else torch_generator(device)
    numpy = _of_numpy(sys.modules["numpy"].random) if "numpy" in sys.modules else None
    return [torch_generator(CPU), on_device, _PYTHON, numpy]


def generator_states(device: torch.device) -> list[Any]:
    return [generator and generator.get_state() for generator in global_generators(device)]


def set_generator_states(states: list[Any], device: torch.device) -> None:
    for generator, state in zip(global_generators(device), states, strict=True):
        if generator is not None and state is not None:
            generator.set_state(state)


def torch_generators(device: torch.device) -> list[Generator]:
    """torch's generator for the host, and that for ``device`` if it has its own."""
    return list(map(torch_generator, [CPU] if device.type in ("cpu", "meta") else [CPU, device]))


def torch_generator(device: torch.device) -> Generator:
    own = default_generator(device)

    def draw() -> None:
        torch.rand((), generator=own, device=own.device)

    return Generator(
        own.get_state, own.set_state, _digest_of_bytes, own.manual_seed, draw, device.type != "cpu"
    )


def _digest_of_bytes(state: torch.Tensor) -> int:
    data = ctypes.string_at(state.data_ptr(), state.nbytes)
    return int.from_bytes(blake2b(data, digest_size=7).digest(), "little")


def _of_numpy(module: Any) -> Generator:
    def digest_of(state: Any) -> int:
        words = (x if isinstance(x, int) else x[:8].tolist() for x in state["state"].values())
        return derive_seed(*words, state["has_gauss"])

    return Generator(
        partial(module.get_state, legacy=False),  # for any bit generator
        module.set_state,
        digest_of,
        lambda n: module.seed(n % 2**32),
        module.random,
    )


# The hash of a tuple of integers is the same in every process.
_PYTHON = Generator(
    random.getstate, random.setstate, lambda state: hash(state[1]), random.seed, random.random
)
