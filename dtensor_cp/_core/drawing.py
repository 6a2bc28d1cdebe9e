"""SVG for notebooks, and the picture of a placement. Sizes are bounded, whatever the sequence."""

import colorsys
from collections.abc import Iterable, Sequence
from html import escape
from itertools import pairwise

from dtensor_cp._core.layout import Layout
from dtensor_cp._core.runs import Run, union

MARGIN = 16
_MOST_LANES, _MOST_COLUMNS = 64, 256
_FONT = 12
_LONGEST_TEXT = 100
_INK, _GROUND = "#222222", "#f0f0f0"


class Canvas:
    """An SVG picture. It has its own white ground, so that it reads in a dark theme too."""

    def __init__(self, width: int, height: float) -> None:
        self._size, self._parts = (width, round(height)), list[str]()

    def text(
        self, x: float, y: float, text: str, anchor: str = "start", bold: bool = False
    ) -> None:
        text = text if len(text) <= _LONGEST_TEXT else f"{text[: _LONGEST_TEXT - 3]}..."
        text = "".join(c if c.isprintable() else " " for c in text)  # XML has no escape for these
        weight = ' font-weight="bold"' if bold else ""
        self._parts.append(
            f'<text x="{x:.0f}" y="{y:.0f}" text-anchor="{anchor}"{weight}>{escape(text)}</text>'
        )

    def box(self, x: float, y: float, width: float, height: float, fill: str = _GROUND) -> None:
        self._parts.append(
            f'<rect x="{x:.1f}" y="{y:.1f}" width="{width:.1f}" height="{height:.1f}" '
            f'fill="{fill}"/>'
        )

    def cells(
        self, x: float, y: float, cell: tuple[float, float], runs: Iterable[Run], fill: str
    ) -> None:
        """Fills runs in a row of cells, each of the size ``cell``."""
        if path := "".join(f"M{start} 0H{stop}V1H{start}z" for start, stop in runs):
            place = f"matrix({cell[0]:.4g} 0 0 {cell[1]:.4g} {x:.4g} {y:.5g})"
            self._parts.append(f'<path d="{path}" transform="{place}" fill="{fill}"/>')

    def svg(self) -> str:
        width, height = self._size
        return (
            f'<svg xmlns="http://www.w3.org/2000/svg" width="{width}" height="{height}" '
            f'viewBox="0 0 {width} {height}" font-family="sans-serif" font-size="{_FONT}" '
            f'fill="{_INK}" shape-rendering="crispEdges">'
            f'<rect width="{width}" height="{height}" fill="white"/>{"".join(self._parts)}</svg>'
        )


def colour(rank: int) -> str:
    # Steps of the golden ratio keep neighbouring ranks apart.
    channels = colorsys.hls_to_rgb((0.58 + rank * 0.618) % 1, 0.5, 0.55)
    return "#" + "".join(f"{round(255 * channel):02x}" for channel in channels)


class Lanes:
    """A row for each rank. Where they are too many, neighbours share one."""

    def __init__(self, canvas: Canvas, world_size: int, top: float, height: float) -> None:
        count = min(world_size, _MOST_LANES)
        bounds = (lane * world_size // count for lane in range(count + 1))
        self._ranks = [slice(*pair) for pair in pairwise(bounds)]
        self._canvas, self._top, self._bottom = canvas, top, top + height
        self._pitch = height / count
        self._thickness = 0.8 * self._pitch

    def _rows(self) -> list[tuple[slice, float]]:
        return [(ranks, self._top + i * self._pitch) for i, ranks in enumerate(self._ranks)]

    def _frame(self, x: float, width: float, heading: str) -> None:
        self._canvas.text(x, self._top - 6, heading)
        for _, y in self._rows():
            self._canvas.box(x, y, width, self._thickness)

    def numbers(self, right: float) -> None:
        self._canvas.text(right, self._top - 6, "rank", "end")
        for ranks, y in self._rows()[:: 1 + int(_FONT / self._pitch)]:
            self._canvas.text(right, y + self._thickness / 2 + 4, str(ranks.start), "end")

    def positions(self, x: float, width: float, layout: Layout, heading: str, end: str) -> None:
        """Draws what each rank holds. A column is filled if it holds any position in it."""
        self._frame(x, width, heading)
        length = max(layout.length, 1)
        columns = min(length, _MOST_COLUMNS)
        for ranks, y in self._rows():
            runs = (run for own in layout.runs[ranks] for run in own)
            held = union((a * columns // length, -(-b * columns // length)) for a, b in runs)
            self._canvas.cells(x, y, (width / columns, self._thickness), held, colour(ranks.start))
        self._canvas.text(x, self._bottom + _FONT, "0")
        self._canvas.text(x + width, self._bottom + _FONT, end, "end")

    def bars(self, x: float, width: float, values: Sequence[int], heading: str, note: str) -> None:
        """Draws a bar for each rank, scaled to the largest. A shared lane shows its largest."""
        self._frame(x, width, heading)
        for ranks, y in self._rows():
            length = width * max(values[ranks]) / (max(values) or 1)
            self._canvas.box(x, y, length, self._thickness, colour(ranks.start))
        self._canvas.text(x, self._bottom + _FONT, note)


def draw_placement(title: str, layout: Layout, unit: str) -> str:
    """The SVG text for a layout. ``unit`` names what its positions count."""
    top, height = 56, min(20 * layout.world_size, 256)
    canvas = Canvas(600, top + height + 24)
    canvas.text(MARGIN, 22, title, bold=True)
    lanes = Lanes(canvas, layout.world_size, top, height)
    lanes.numbers(MARGIN + 32)
    lanes.positions(MARGIN + 40, 528, layout, f"{unit} held", f"{layout.length:,}")
    return canvas.svg()
