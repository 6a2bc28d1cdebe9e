"""The measurements of a calibration, each sized to take a moment on whatever is at hand."""

import math
import socket
from collections.abc import Callable
from dataclasses import replace
from itertools import combinations, permutations

import torch

from dtensor_cp._core.nodes import neighbours_per_host
from dtensor_cp._planning.cost import Traffic
from dtensor_cp._planning.profile import Profile
from dtensor_cp.replay import _world
from dtensor_cp.replay._calibration.fitting import fit_links, median_times
from dtensor_cp.replay._calibration.kernel import fit_kernel, time_cases
from dtensor_cp.replay._plan import LARGE_ENOUGH
from dtensor_cp.replay._replay import replay
from dtensor_cp.replay._result import Result
from dtensor_cp.replay._row import Row, Splits
from dtensor_cp.replay._topology import divided
from dtensor_cp.replay._workload import Workload

PARTS = ("timing the links", "timing matrix products", "timing attention")
_ROUNDS, _KERNEL_ROUNDS = 9, 3
_MESSAGE_S, _GEMM_S = 0.08, 0.01
_LARGEST_MESSAGE = {"cpu": 2**23, "cuda": 2**28}
_WIDTH = {"cpu": 1024, "cuda": 4096}  # of a GEMM's weights


def measure(result: Result | None, begin: Callable[[str], None] = lambda part: None) -> Profile:
    device = _world.device_of()
    dtype = torch.bfloat16 if device.type == "cuda" else torch.float32
    hosts = _world.gather(socket.gethostname(), device)
    if len(hosts) < 2:
        raise ValueError("calibration measures the links between ranks, so it needs at least 2.")
    with torch.inference_mode(False), torch.autocast(device.type, enabled=False):
        begin(PARTS[0])
        if result is None:
            in_node = neighbours_per_host(hosts)
            result = _replayed(_link_rows(len(hosts), in_node, device), _ROUNDS)
        profile = fit_links(result, Profile.typical(device.type))
        begin(PARTS[1])
        profile = _with_products(profile, len(hosts), device)
        begin(PARTS[2])
        profile = fit_kernel(time_cases(device, dtype, _KERNEL_ROUNDS), dtype.itemsize, profile)
    # Unlike processors may round a fit differently, and ranks must choose alike.
    return Profile(**_world.gather(vars(profile), device)[0])


def _replayed(probes: list[list[Row]], rounds: int) -> Result:
    """Replays the probes in turn. A barrier starts each on all ranks at once."""
    rows = [row for probe in probes for row in (Row("barrier"), *probe)]
    return replay(Workload(rows * rounds))


def _seconds(probes: list[list[Row]], rounds: int) -> list[float]:
    """The median time of each probe's first row."""
    times = {step.row: s for (_, step), s in median_times(_replayed(probes, rounds)).items()}
    return [times[probe[0]] for probe in probes]


def _link_rows(ranks: int, node: int, device: torch.device) -> list[list[Row]]:
    """All-to-alls of several sizes, in both directions and in one, in nodes and across them."""
    probes = []
    for subgroup, peers in ((f"block:{node}", node), (f"stride:{node}", ranks // node)):
        if peers == 1:
            continue
        (seconds,) = _seconds([[_all_to_all(2**20, ranks, subgroup)]], rounds=3)
        largest = int(2**20 * _MESSAGE_S / seconds)
        if seconds < _MESSAGE_S / 100:  # mostly latency
            largest *= 16
        largest = min(max(largest, 2 * LARGE_ENOUGH), _LARGEST_MESSAGE[device.type])
        for size in (1024, largest // 32, largest // 8, largest // 2, largest):
            probes += [[_all_to_all(size, ranks, subgroup, one_way)] for one_way in (False, True)]
    return probes


def _all_to_all(size: int, ranks: int, subgroup: str, one_way: bool = False) -> Row:
    """A row in which a rank sends at most ``size`` bytes; ``one_way``, only to later ranks."""
    parts = divided(tuple(range(ranks)), subgroup)
    pairs = combinations if one_way else permutations
    each = -(-size // (len(parts[0]) - 1))
    sizes = {pair: each for part in parts for pair in pairs(part, 2)}
    return Row("all_to_all", "dp", splits=Splits.of(sizes, ranks))


def _with_products(profile: Profile, ranks: int, device: torch.device) -> Profile:
    """The profile with the rate of a GEMM, and what a travelling message takes from it."""
    width = _WIDTH[device.type]

    def gemm(rows: int) -> Row:
        return Row("computation", shapes=((rows, width), (width, width)))

    rate = 2 * width**3 / _seconds([[gemm(width)]], rounds=3)[0]
    ring = {(rank, (rank + 1) % ranks): 1 for rank in range(ranks)}
    traffic, size = Traffic.of(ring, profile), _LARGEST_MESSAGE[device.type]
    while size > LARGE_ENOUGH and traffic.seconds(profile, size) > _MESSAGE_S / 4:
        size //= 2
    on_wire = traffic.seconds(profile, size)
    rows = math.ceil(max(_GEMM_S, 2 * on_wire) * rate / (2 * width**2))
    rows = min(256 * -(-rows // 256), 32 * width)
    splits = Splits.of(dict.fromkeys(ring, size), ranks)
    message = Row("all_to_all", "dp", splits=splits, overlap=True)
    probes = [[gemm(rows)], [message, replace(gemm(rows), stage="overlapped")]]
    alone, both = _seconds(probes, _ROUNDS)
    delay = min(max(both - max(alone, on_wire), 0.0), on_wire)
    return replace(profile, gemm_flops=2 * rows * width**2 / alone, transport_time=delay / size / 2)
