"""Random numbers that differ between ranks, yet follow from torch's default generator.

Activation checkpointing restores only the default generator, so every seed is drawn from it. Each
rank draws once for each op, however many tokens it holds: generators that were in step stay so.
"""

import threading
from collections.abc import Iterator
from contextlib import contextmanager, nullcontext
from hashlib import blake2b

import torch

from dtensor_cp._core.uploads import is_capturing

_swap_lock = threading.RLock()  # threaded ranks share the generators


def derive_seed(*parts: object) -> int:
    """A digest of the parts' reprs. Unlike `hash`, it is the same in every process."""
    return int.from_bytes(blake2b(repr(parts).encode(), digest_size=7).digest(), "little")


def draw_seed(rank: int) -> int:
    """A seed of this rank's own, at the cost of one draw from the default generator."""
    with _swap_lock:
        return derive_seed(int(torch.randint(2**62, (), device="cpu")), rank)


def default_generator(device: torch.device) -> torch.Generator:
    if device.type == "cpu":
        return torch.default_generator
    module = torch.get_device_module(device)
    index = module.current_device() if device.index is None else device.index
    return module.default_generators[index]


@contextmanager
def seeded(device: torch.device, seed: int, communicates: bool = False) -> Iterator[None]:
    """Runs the body with the default generator of ``device`` set to ``seed``, then restores it.

    A body that ``communicates`` takes no lock, or a threaded rank would shut out the others.
    """
    if device.type == "meta":
        yield
        return
    if is_capturing():
        raise NotImplementedError(
            "A CUDA graph would replay the same random numbers, since each rank's seed is drawn on "
            "the host. Capture a step without dropout, or run it without a graph."
        )
    generator = default_generator(device)
    with nullcontext() if communicates else _swap_lock:
        state = generator.get_state()
        generator.manual_seed(seed)
        try:
            yield
        finally:
            generator.set_state(state)
