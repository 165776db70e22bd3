"""Paths on contour and 3-D views."""

from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any

import numpy as np
from matplotlib.backends.backend_agg import FigureCanvasAgg
from matplotlib.figure import Figure
from matplotlib.lines import Line2D
from PIL import Image

from keras_ssm.experiments import report
from keras_ssm.experiments.surfaces.functions import SURFACES, Surface
from keras_ssm.experiments.surfaces.trails import Trail, point_rows, summary

MOST_FRAMES = 40


def write(name: str, trails: Mapping[str, Trail], gif: bool, out: Path) -> list[dict[str, Any]]:
    """Write the points and the pictures, and return a row that sums up each path."""
    shape = SURFACES[name]
    out.mkdir(parents=True, exist_ok=True)
    rows = [summary(shape, label, trail) for label, trail in trails.items()]
    report.write_csv(out / f"{name}.csv", point_rows(shape, trails))
    figure, show = _draw(name, shape, trails)
    length = max(len(trail.points) for trail in trails.values())
    show(length)
    figure.savefig(out / f"{name}.png", dpi=100)
    if gif:
        _animate(out / f"{name}.gif", figure, show, length)
    return rows


def _animate(path: Path, figure: Figure, show: Callable[[int], None], length: int) -> None:
    """Write a GIF with one palette, so that each frame stores only what changed."""
    figure.set_layout_engine("none")
    figure.set_dpi(60)
    canvas, frames = FigureCanvasAgg(figure), []
    for count in np.unique(np.linspace(1, length, MOST_FRAMES).round().astype(int)):
        show(count)
        canvas.draw()
        frames.append(Image.fromarray(np.asarray(canvas.buffer_rgba())).convert("RGB"))
    palette = frames[-1].quantize(64, Image.Quantize.FASTOCTREE)
    first, *rest = (x.quantize(palette=palette, dither=Image.Dither.NONE) for x in frames)
    first.save(path, save_all=True, append_images=rest, duration=125, loop=0, optimize=True)


def _draw(
    name: str, shape: Surface, trails: Mapping[str, Trail]
) -> tuple[Figure, Callable[..., Any]]:
    """Return the figure, and a function that shows the first so many points of each path."""
    figure = Figure(figsize=(13, 4.8), layout="constrained")
    flat = figure.add_subplot(1, 2, 1)
    solid: Any = figure.add_subplot(1, 2, 2, projection="3d", computed_zorder=False)
    left, right, bottom, top = shape.view
    x, y = np.meshgrid(np.linspace(left, right, 200), np.linspace(bottom, top, 200))

    def lift(x: Any, y: Any) -> Any:
        return np.log10(1 + shape.height(x, y)) if shape.minimum else shape.height(x, y)

    flat.contour(x, y, lift(x, y), 18, cmap="Greys_r", linewidths=0.6, alpha=0.6)
    flat.set(title=name, xlabel="x", ylabel="y", xlim=(left, right), ylim=(bottom, top))
    solid.plot_surface(x, y, lift(x, y), cmap="Greys_r", alpha=0.35, rcount=40, ccount=40)
    solid.set(xlabel="x", ylabel="y", zlabel="log10(1 + f)" if shape.minimum else "f")
    solid.view_init(38, -115)
    solid.locator_params(nbins=5)
    keys = {"start": flat.plot(*shape.start, "ks", zorder=3)[0]}
    if shape.minimum:
        keys["minimum"] = flat.plot(*shape.minimum, "k*", markersize=12, zorder=3)[0]
    ring: dict[str, Any] = {"marker": "o", "fillstyle": "none", "linestyle": "", "markersize": 7}
    keys["momentum dropped"] = Line2D([], [], color="black", **ring)

    lines: list[tuple[np.ndarray, Any, Any]] = []
    widths = np.linspace(3.2, 0.9, len(trails))  # So that paths which coincide all show.
    for trail, colour, width in zip(
        trails.values(), report.colours(len(trails)), widths, strict=True
    ):
        px, py = trail.points.T
        inside = (left <= px) & (px <= right) & (bottom <= py) & (py <= top)
        xyz = np.stack([px, py, np.where(inside, lift(px, py), np.nan)])
        rings = np.where(trail.dropped.any(axis=1), xyz, np.nan)
        for points, style in (
            (xyz, {"marker": ".", "markersize": 4, "linewidth": width}),
            (rings, ring),
        ):
            pair = [
                flat.plot([], [], color=colour, **style),
                solid.plot([], [], [], color=colour, **style),
            ]
            lines.append((points, pair[0][0], pair[1][0]))
    report.legend(figure, [line for _, line, _ in lines[::2]] + [*keys.values()], [*trails, *keys])

    def show(count: int) -> None:
        for points, on_flat, on_solid in lines:
            on_flat.set_data(*points[:2, :count])
            on_solid.set_data_3d(*points[:, :count])

    return figure, show
