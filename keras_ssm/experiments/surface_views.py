"""`keras-ssm surface` and `reproduce rosenbrock`: paths on contour and 3-D views."""

from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np
from matplotlib.animation import FuncAnimation, PillowWriter
from matplotlib.figure import Figure
from matplotlib.lines import Line2D

from keras_ssm import optimizers
from keras_ssm.experiments import names, protocols, report, surfaces
from keras_ssm.experiments.surfaces import SURFACES, Surface, Trail

MOST_FRAMES = 40


def surface(
    name: str, chosen: Sequence[str], steps: int | None, rate: float | None, gif: bool, out: Path
) -> str:
    """Trace the optimizers on a surface, write the files, and return the table."""
    shape, trails = SURFACES[name], {}
    for label, optimizer in names.parse_all(chosen).items():
        if "learning_rate=" not in label:
            own = surfaces.default_rate(shape, optimizer) if rate is None else rate
            label, optimizer = f"{label} at {own:g}", names.at_rate(optimizer, own)
        trails[label] = surfaces.trace(shape, optimizer, steps or shape.steps)
    return report.table(_write(name, trails, gif, out))


def rosenbrock(steps: int | None, out: Path) -> str:
    """Rerun the paper's Rosenbrock figures. It gives no rate, so the table covers several."""
    shape = SURFACES["rosenbrock"]
    steps = steps or shape.steps
    paper = {protocols.MOMENTUM: "overshoots clearly", protocols.PAPER: "overshoots slightly"}
    rows: dict[str, dict[str, Any]] = {}
    for rate in (shape.rate / 4, shape.rate / 2, shape.rate, 2 * shape.rate):
        field = {
            protocols.MOMENTUM: optimizers.Momentum(rate),
            protocols.PAPER: optimizers.SSM.from_paper(steps, learning_rate=rate),
            protocols.DEFAULT: optimizers.SSM(rate),
            protocols.FIXED: optimizers.SSM(rate, threshold=30.0),
            protocols.SGD: optimizers.SGD(rate),
            "SSM:curvature=gradient": optimizers.SSM(rate, curvature="gradient"),
        }
        trails = {label: surfaces.trace(shape, x, steps) for label, x in field.items()}
        if rate == shape.rate:
            _write("rosenbrock", trails, False, out)
        for label, trail in trails.items():
            found = surfaces.summary(shape, label, trail)
            cell = "diverged" if trail.diverged else f"{found['rebound']} / {found['final height']}"
            row = rows.setdefault(label, {"optimizer": label, "paper": paper.get(label, "")})
            row[f"rate {rate:g}"] = cell
    report.write_csv(out / "summary.csv", list(rows.values()))
    return (
        f"rosenbrock: {steps} steps from {shape.start}; the figure shows rate {shape.rate}\n\n"
        f"{report.table(list(rows.values()))}\n\n"
        "Each cell is the rebound, the most that f climbs above its lowest value so far, and the "
        "final f."
    )


def _write(name: str, trails: Mapping[str, Trail], gif: bool, out: Path) -> list[dict[str, Any]]:
    shape = SURFACES[name]
    out.mkdir(parents=True, exist_ok=True)
    rows = [surfaces.summary(shape, label, trail) for label, trail in trails.items()]
    report.write_csv(out / f"{name}.csv", surfaces.point_rows(shape, trails))
    figure, show = _draw(name, shape, trails)
    length = max(len(trail.points) for trail in trails.values())
    show(length)
    figure.savefig(out / f"{name}.png", dpi=100)
    if gif:
        figure.set_layout_engine("none")
        frames = np.unique(np.linspace(1, length, MOST_FRAMES).round().astype(int)).tolist()
        FuncAnimation(figure, show, frames).save(out / f"{name}.gif", PillowWriter(fps=8), dpi=60)
    return rows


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
