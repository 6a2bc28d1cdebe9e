"""The picture of `dtensor-cp bench`: a bar for each rival, with the range of its repeats."""

from statistics import median

from dtensor_cp._cli.bench.report import Report
from dtensor_cp._cli.figures import save


def draw(report: Report, path: str) -> None:
    from matplotlib.figure import Figure

    timed = [[row for row in table.rows if row.seconds] for table in report.tables]
    heights = [len(rows) + 2 for rows in timed]
    figure = Figure(figsize=(11, 0.6 + 0.32 * sum(heights)), layout="constrained")
    figure.suptitle(report.title, parse_math=False)
    grid = figure.subplots(len(timed), squeeze=False, height_ratios=heights)
    for axes, table, rows in zip(grid[:, 0], report.tables, timed, strict=True):
        for place, row in enumerate(rows):
            times = [1000 * seconds for seconds in row.seconds or []]
            middle, is_ours = median(times), row.name.startswith("dtensor_cp,")
            spread = [[middle - min(times)], [max(times) - middle]]
            bars = axes.barh(place, middle, xerr=spread, color="C0" if is_ours else "0.7")
            if row.share_of_ideal is not None:
                axes.bar_label(bars, [f"{row.share_of_ideal:.0%} of ideal"], padding=4)
        axes.set_yticks(range(len(rows)), [row.name for row in rows])
        axes.set_title(table.title, parse_math=False)
        axes.set_xlabel("ms")
        axes.margins(x=0.15)
        axes.invert_yaxis()
    save(figure, path)
