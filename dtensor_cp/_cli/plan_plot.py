"""The picture of `dtensor-cp plan`: each placement's mask, coloured by owner, and its load."""

from typing import Any

import torch
from torch import Tensor

from dtensor_cp import Plan
from dtensor_cp._cli.figures import save
from dtensor_cp._cli.plan_report import Report, over_mean, remote_share, runs_of
from dtensor_cp._core.layout import Layout

_PIXELS = 400
_TINT = 0.12  # of the owner's colour where a pair is hidden, so that a thin mask shows its owners


def draw(report: Report, path: str) -> None:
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
    save(figure, path)


def _colours(ranks: int) -> Tensor:
    from matplotlib import colormaps

    if ranks <= 10:
        return torch.tensor([colormaps["tab10"](rank)[:3] for rank in range(ranks)])
    # Steps of the golden ratio keep neighbouring ranks apart.
    return torch.tensor([colormaps["turbo"](rank * 0.618 % 1)[:3] for rank in range(ranks)])


def _image(plan: Plan, colours: Tensor) -> Tensor:
    """One pair stands for each pixel. It is darker the more layers and batch rows see it."""
    pixels = min(_PIXELS, plan.seq_len)
    at = (2 * torch.arange(pixels) + 1) * plan.seq_len // (2 * pixels)
    seen = torch.zeros(pixels, pixels)
    for mask in plan.mask:
        rows = torch.arange(mask.batch_size or 1)
        seen += sum(mask(row, row, at[:, None], at[None]) for row in rows) / len(rows)
    strength = _TINT + (1 - _TINT) * seen / len(plan.mask)
    owners, _ = Layout(runs_of(plan)).locate(at)
    return (1 - strength[..., None] * (1 - colours[owners, None])).clamp(0, 1)


def _bars(axes: Any, heights: list[float], colours: Tensor, title: str) -> None:
    axes.bar(range(len(heights)), heights, color=colours.tolist())
    axes.set_title(title, fontsize="medium")
    axes.locator_params(axis="x", integer=True, min_n_ticks=1)
    axes.spines[["top", "right"]].set_visible(False)
