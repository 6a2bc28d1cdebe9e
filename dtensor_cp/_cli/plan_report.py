"""The plans that `dtensor-cp plan` compares, as tables, as JSON and as a picture."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from dtensor_cp import Plan
from dtensor_cp._attention.work import pairs_of
from dtensor_cp._cli.mask_syntax import shortened
from dtensor_cp._cli.outputs import as_json, counted, mib, save_plot, table
from dtensor_cp._core.layout import Layout
from dtensor_cp._kernels.registry import Verdict, choose_backend
from dtensor_cp._kernels.request import HOPPER, Hardware, Request, may_recur
from dtensor_cp._planning.rank_plan import plan_rank
from dtensor_cp.placements import _layout_of

_PIXELS = 400
_TINT = 0.12  # of the owner's colour where a pair is hidden, so that a thin mask shows its owners


@dataclass(frozen=True)
class PlanReport:
    masks: list[str]
    kv_bytes: int
    plans: dict[str, Plan]
    chosen: str

    @property
    def title(self) -> str:
        plan = self.plans[self.chosen]
        masks = "; ".join(map(shortened, dict.fromkeys(self.masks)))
        return f"{masks}: {plan.seq_len:,} tokens on {counted(plan.world_size, 'rank')}"

    def as_json(self, **more: Any) -> str:
        plan = self.plans[self.chosen]
        document = {
            "masks": self.masks,
            "seq_len": plan.seq_len,
            "ranks": plan.world_size,
            "kv_bytes": self.kv_bytes,
            "chosen": self.chosen,
            "placements": {name: self._figures(plan) for name, plan in self.plans.items()},
        }
        return as_json(document | more)

    def _figures(self, plan: Plan) -> dict[str, Any]:
        return {
            "work_imbalance": max(over_mean(plan.work)),
            "token_imbalance": max(over_mean(plan.tokens)),
            "remote_share": remote_share(plan),
            "work": plan.work,
            "tokens": plan.tokens,
            "bytes_received": plan.bytes_received(self.kv_bytes),
            "bytes_sent": [keys * self.kv_bytes for keys in plan.keys_sent],
            "runs": layout_of(plan).runs,
        }

    def as_text(self, by_rank: bool = True) -> str:
        layers = "one layer" if len(self.masks) == 1 else f"{len(self.masks)} layers"
        scope = f"One forward pass of {layers}, with {self.kv_bytes:,} bytes of K/V for each token"
        tables = [self._ranks(name, plan) for name, plan in self.plans.items() if by_rank]
        verdict = f"The planner chooses {self.chosen}."
        return "\n\n".join([f"{self.title}\n{scope}", *tables, self._summary(), verdict])

    def _ranks(self, name: str, plan: Plan) -> str:
        figures = self._figures(plan)
        columns = {
            name: [f"rank {rank}" for rank in range(plan.world_size)],
            "work (pairs)": [f"{pairs:,}" for pairs in plan.work],
            "/ mean": [f"{ratio:.3f}" for ratio in over_mean(plan.work)],
            "tokens": [f"{tokens:,}" for tokens in plan.tokens],
            "received": [mib(size) for size in figures["bytes_received"]],
            "sent": [mib(size) for size in figures["bytes_sent"]],
        }
        return table(zip(*columns.values(), strict=True), columns)

    def _summary(self) -> str:
        rows = []
        for name, plan in self.plans.items():
            figures = self._figures(plan)
            ratios = (figures[key] for key in ("work_imbalance", "token_imbalance", "remote_share"))
            moved = mib(sum(figures["bytes_received"]))
            rows.append([name, *(f"{ratio:.3f}" for ratio in ratios), moved])
        headers = ["most work\n/ mean", "most tokens\n/ mean", "share of\nremote K/V"]
        return table(rows, ["placement", *headers, "all\ntraffic"])


def over_mean(values: Sequence[int]) -> list[float]:
    total = sum(values)
    return [value * len(values) / total if total else 1.0 for value in values]


def remote_share(plan: Plan) -> float:
    """The mean share of the other ranks' K/V that a rank fetches. An all-gather has 1."""
    remote = [len(plan.mask) * (plan.seq_len - own) for own in plan.tokens]
    pairs = zip(plan.keys_received, remote, strict=True)
    return sum(keys / most for keys, most in pairs if most) / plan.world_size


def layout_of(plan: Any) -> Layout:
    return _layout_of(plan.placement, plan.seq_len, plan.world_size)


def backends_of(made: Plan, dtype: torch.dtype) -> list[dict[str, Any]]:
    """Which backend would run each stage of the busiest rank, and why not those before it.

    There is an entry for each distinct mask and verdict. Stage 0 is the rank's own tokens.
    """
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


def backends_text(entries: list[dict[str, Any]]) -> str:
    lines, several_masks = [], len({entry["mask"] for entry in entries}) > 1
    for entry in entries:
        stages = f"stage{'s' * (len(entry['stages']) > 1)} {', '.join(map(str, entry['stages']))}"
        of_mask = f" of {shortened(entry['mask'])}" if several_masks else ""
        device = "a CPU" if entry["device"] == "CPU" else "an H100"
        where = f"On {device}, rank {entry['rank']} runs {stages}{of_mask}"
        lines.append(f"{where} on the {entry['backend']} backend.")
        lines += (f"  Not {name}: {reason}." for name, reason in entry["declined"].items())
    return "\n".join(lines)


def draw(report: PlanReport, path: str) -> None:
    """Saves each placement's mask, coloured by the rank that owns the query, and its load."""
    from matplotlib.figure import Figure

    figure = Figure(figsize=(13, 8.5), layout="constrained")
    figure.suptitle(report.title)
    grid = figure.subplots(3, len(report.plans), sharey="row", height_ratios=[3, 1, 1])
    for (name, plan), (top, middle, bottom) in zip(report.plans.items(), grid.T, strict=True):
        colours = _colours(plan.world_size)
        end = plan.seq_len
        top.imshow(_image(plan, colours).numpy(), extent=(0, end, end, 0), aspect="auto")
        top.set(title=f"{name} (chosen)" if name == report.chosen else name, xlabel="key")
        top.locator_params(nbins=5, integer=True)
        work = over_mean(plan.work)
        _bars(middle, work, colours, f"most work: {max(work):.2f} × the mean")
        middle.axhline(1, color="black", linewidth=0.8, linestyle="--")
        received = [size / 2**20 for size in plan.bytes_received(report.kv_bytes)]
        _bars(bottom, received, colours, f"{remote_share(plan):.1%} of the remote K/V")
        bottom.set_xlabel("rank")
    labels = ["query, coloured by its rank", "work / mean", "MiB received"]
    for axes, label in zip(grid[:, 0], labels, strict=True):
        axes.set_ylabel(label)
    save_plot(figure, path)


def _colours(ranks: int) -> Tensor:
    from matplotlib import colormaps

    if ranks <= 10:
        return torch.tensor([colormaps["tab10"](rank)[:3] for rank in range(ranks)])
    # Steps of the golden ratio keep neighbouring ranks apart.
    return torch.tensor([colormaps["turbo"](rank * 0.618 % 1)[:3] for rank in range(ranks)])


def _image(plan: Plan, colours: Tensor) -> Tensor:
    """RGB pixels, each from one pair: the more layers and batch rows see it, the darker."""
    pixels = min(_PIXELS, plan.seq_len)
    at = (2 * torch.arange(pixels) + 1) * plan.seq_len // (2 * pixels)
    seen = torch.zeros(pixels, pixels)
    for mask in plan.mask:
        rows = torch.arange(mask.batch_size or 1)
        seen += sum(mask(row, row, at[:, None], at[None]) for row in rows) / len(rows)
    strength = _TINT + (1 - _TINT) * seen / len(plan.mask)
    owners, _ = layout_of(plan).locate(at)
    return (1 - strength[..., None] * (1 - colours[owners, None])).clamp(0, 1)


def _bars(axes: Any, heights: list[float], colours: Tensor, title: str) -> None:
    axes.bar(range(len(heights)), heights, color=colours.tolist())
    axes.set_title(title, fontsize="medium")
    axes.locator_params(axis="x", integer=True, min_n_ticks=1)
    axes.spines[["top", "right"]].set_visible(False)
