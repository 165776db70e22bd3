"""The figure of `SwitchMonitor.plot`."""

from collections.abc import Sequence

from matplotlib.figure import Figure
from matplotlib.ticker import MaxNLocator, PercentFormatter

from keras_ssm.callbacks.report import SwitchReport


def draw(reports: Sequence[SwitchReport]) -> Figure:
    """Draw the dropped share by epoch, that share by layer, and the radius by epoch."""
    epochs, last = [report.epoch + 1 for report in reports], reports[-1]
    figure = Figure(figsize=(13, max(3.8, 0.16 * len(last.layers))), layout="constrained")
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
    return figure
