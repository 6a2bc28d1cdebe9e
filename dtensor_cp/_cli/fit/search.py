"""The options that a step needs to fit a GPU, and the longest sequence that fits with each."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace

from dtensor_cp._cli.fit.estimate import PeakMemory, peak_memory
from dtensor_cp.replay._tracing.setup import Setup

USABLE = 0.95  # the rest is for the CUDA context, NCCL and the allocator's slack
MOST_TOKENS = 2**25  # in a batch: its ids are real, and take this machine's memory
_PRECISION = 64  # a length is found to one part in so many, or better


@dataclass(frozen=True)
class Attempt:
    flags: list[str]  # beyond those given
    memory: PeakMemory
    fits: bool
    longest: int | None  # None if the mask fixes the length


def attempts(setup: Setup, own: PeakMemory, gpu_bytes: int, is_fixed: bool) -> Iterator[Attempt]:
    """The step as given, whose memory is ``own``, and then with one more option at a time."""
    budget, flags = int(USABLE * gpu_bytes), list[str]()
    for added, one in _with_more_options(setup, gpu_bytes):
        flags, memory = flags + added, peak_memory(one) if added else own

        def peak(length: int, one: Setup = one) -> int:
            return peak_memory(replace(one, seq_len=length)).total

        state = memory.parts["weights"] + memory.parts["optimizer"]
        known, most = [(0, state), (one.seq_len, memory.total)], MOST_TOKENS // one.batch
        longest = None if is_fixed else longest_within(budget, peak, known, max(most, 1))
        yield Attempt(flags, memory, memory.total <= budget, longest)


def _with_more_options(setup: Setup, gpu_bytes: int) -> Iterator[tuple[list[str], Setup]]:
    """Those that cost the least time come first. On one rank, the style does nothing."""
    yield [], setup
    if not setup.fsdp and setup.ranks > 1:
        yield ["--fsdp"], (setup := replace(setup, fsdp=True))
    if not setup.checkpointing:
        yield ["--checkpointing"], (setup := replace(setup, checkpointing=True))
    if not setup.tile_tokens and setup.ranks > 1:
        # In backward, a tile holds about eight tensors of the MLP's width. Give them an eighth.
        token = 8 * setup.batch * setup.model.intermediate * setup.dtype.itemsize
        size = _power_of_two_within(gpu_bytes // 8 // token)
        yield ["--tile-tokens", str(size)], (setup := replace(setup, tile_tokens=size))
    if not setup.offload_checkpoints and setup.ranks > 1:
        yield ["--offload-checkpoints"], replace(setup, offload_checkpoints=True)


def longest_within(
    budget: int, peak: Callable[[int], int], known: list[tuple[int, int]], most: int
) -> int:
    """The largest round length up to ``most`` whose ``peak`` is within ``budget``, or 0.

    ``known`` holds two lengths with their peaks, the first being 0. Memory is nearly linear in the
    length, so secants need few runs.
    """
    if known[0][1] > budget:
        return 0
    while True:
        high = min((n for n, size in known if size > budget), default=most + 1)
        low = max(n for n, size in known if size <= budget and n < high)
        (first, before), (second, after) = known[-2:]
        slope = (after - before) / (second - first)
        guess = second + (budget - after) / slope if slope > 0 else 4 * second
        guess = min(guess, 8 * max(low, second), most)  # a step that is flat at first misleads
        if not low <= guess < high:
            guess = (low + high) / 2
        unit = _power_of_two_within(int(guess) // _PRECISION)
        length = int(guess) // unit * unit
        if length <= low:
            return low
        known = [*known, (length, peak(length))]


def _power_of_two_within(number: int) -> int:
    return 1 << max(number.bit_length() - 1, 0)
