"""The figure of `SwitchMonitor.plot`."""

import math
from collections.abc import Sequence

from matplotlib.figure import Figure, FigureBase
from matplotlib.ticker import MaxNLocator, PercentFormatter

from keras_ssm.callbacks.report import SwitchReport


def draw(reports: Sequence[SwitchReport]) -> Figure:
    """Draw a row of plots for the switch, one for the gains, or both."""
    last = reports[-1]
    rows = {_switch: last.layers} if last.layers or not last.gains else {}
    rows |= {_gains: last.gains} if last.gains else {}
    heights = [max(3.8, 0.16 * len(bars)) for bars in rows.values()]
    figure = Figure(figsize=(13, sum(heights)), layout="constrained")
    parts = figure.subfigures(len(rows), squeeze=False, height_ratios=heights)
    for row, part in zip(rows, parts.flat, strict=True):
        row(part, reports)
    return figure


def _gains(figure: FigureBase, reports: Sequence[SwitchReport]) -> None:
    """Draw each weight's gain by epoch, and the last gains by name."""
    epochs, last = [report.epoch + 1 for report in reports], reports[-1].gains
    course, weights = figure.subplots(1, 2)
    for i, (path, gain) in enumerate(last.items()):
        gains = [report.gains.get(path, math.nan) for report in reports]
        (line,) = course.plot(epochs, gains, marker=".")
        weights.plot(gain, i, "o", color=line.get_color())
    course.set(title="Gain", xlabel="epoch")
    course.xaxis.set_major_locator(MaxNLocator(integer=True))
    weights.set_yticks(range(len(last)), list(last), parse_math=False, fontsize=8)
    weights.set_title(f"By weight, epoch {epochs[-1]}")
    weights.invert_yaxis()
    weights.grid(alpha=0.3)
    if any(gain > 0 for gain in last.values()):
        course.set_yscale("log")
        weights.set_xscale("log")


def _switch(figure: FigureBase, reports: Sequence[SwitchReport]) -> None:
    """Draw the dropped share by epoch, that share by layer, and the radius by epoch."""
    epochs, last = [report.epoch + 1 for report in reports], reports[-1]
    share, layers, radius = figure.subplots(1, 3)

    share.plot(epochs, [report.dropped for report in reports], marker="o")
    share.set(title="Momentum dropped", xlabel="epoch", ylim=(0, None))
    share.yaxis.set_major_formatter(PercentFormatter(1))

    layers.barh(range(len(last.layers)), list(last.layers.values()))
    layers.set_yticks(range(len(last.layers)), list(last.layers), parse_math=False, fontsize=8)
    layers.set_title(f"By layer, epoch {epochs[-1]}")
    layers.invert_yaxis()
    layers.xaxis.set_major_formatter(PercentFormatter(1))

    for q in reversed(last.radius):
        radius.plot(epochs, [report.radius[q] for report in reports], marker="o", label=f"{q:g}")
    radius.set(title="Radius", xlabel="epoch")
    if any(value > 0 for value in last.radius.values()):
        radius.set_yscale("log")
        radius.legend(title="quantile")
    for axes in (share, radius):
        axes.xaxis.set_major_locator(MaxNLocator(integer=True))
