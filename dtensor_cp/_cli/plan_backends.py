"""Which backend would run each stage of the busiest rank, and why not those before it."""

from typing import Any

import torch

from dtensor_cp import Plan
from dtensor_cp._attention.work import pairs_of
from dtensor_cp._cli.mask_syntax import shortened
from dtensor_cp._kernels.registry import Verdict, choose_backend
from dtensor_cp._kernels.request import HOPPER, Hardware, Request, may_recur
from dtensor_cp._planning.rank_plan import plan_rank


def backends_of(made: Plan, dtype: torch.dtype) -> list[dict[str, Any]]:
    """An entry for each distinct mask and verdict. Stage 0 is the rank's own tokens."""
    forecast, rank, entries = made._forecast, made.work.index(max(made.work)), []
    on_cpu = forecast.profile.device_type == "cpu"
    hardware = Hardware(native=dtype != torch.float64) if on_cpu else HOPPER
    schedules = [forecast.schedule(made.strategy)] * len(forecast.layers)
    if made.strategy == "auto":
        schedules = [choice.schedule for choice in forecast.choices()]
    for (mask, _), schedule in zip(forecast.layers, schedules, strict=True):
        tiles: Any = mask.tiles(made.seq_len, made.seq_len)
        request = Request(
            hardware, dtype, *forecast.shape[:5], None, tiles.closed_form, may_recur(tiles)
        )
        own = plan_rank(tiles, forecast.layout, forecast.layout, rank, schedule)
        stages: dict[str, tuple[Verdict, list[int]]] = {}
        for pairs in filter(lambda pairs: pairs.tiles, pairs_of(own, request)):
            verdict = choose_backend(request, pairs)
            stages.setdefault(str(verdict), (verdict, []))[1].append(pairs.stage)
        where = {"mask": str(mask), "device": "CPU" if on_cpu else "H100", "rank": rank}
        entries += [
            where | {"stages": numbers, "backend": backend.name, "declined": declined}
            for (backend, declined), numbers in stages.values()
        ]
    return entries


def as_text(entries: list[dict[str, Any]]) -> str:
    lines, several_masks = [], len({entry["mask"] for entry in entries}) > 1
    for entry in entries:
        stages = f"stage{'s' * (len(entry['stages']) > 1)} {', '.join(map(str, entry['stages']))}"
        of_mask = f" of {shortened(entry['mask'])}" if several_masks else ""
        device = "a CPU" if entry["device"] == "CPU" else "an H100"
        where = f"On {device}, rank {entry['rank']} runs {stages}{of_mask}"
        lines.append(f"{where} on the {entry['backend']} backend.")
        lines += (f"  Not {name}: {reason}." for name, reason in entry["declined"].items())
    return "\n".join(lines)
