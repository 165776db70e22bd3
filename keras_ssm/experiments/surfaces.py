"""Test functions of two variables, and the paths that real optimizers take on them."""

import dataclasses
from collections.abc import Callable, Mapping
from typing import Any

import keras
import numpy as np

from keras_ssm import checks
from keras_ssm.engine import Composed


@dataclasses.dataclass(frozen=True)
class Surface:
    """A function, where to start on it, and what to show.

    Attributes:
        rate: The rate for optimizers whose step grows with the gradient.
        adaptive_rate: The rate for those that divide by a second moment. Adadelta keeps its 1.
        view: The least and greatest x, then y.
    """

    height: Callable[[Any, Any], Any]
    start: tuple[float, float]
    minimum: tuple[float, float] | None
    view: tuple[float, float, float, float]
    steps: int
    rate: float
    adaptive_rate: float

    def gradient(self, point: np.ndarray) -> np.ndarray:
        """Differentiate with a complex step, which is exact to rounding for polynomials."""
        return np.array([self.height(*(point + 1e-30j * axis)).imag / 1e-30 for axis in np.eye(2)])


def _beale(x: Any, y: Any) -> Any:
    return sum((c - x + x * y**power) ** 2 for power, c in enumerate((1.5, 2.25, 2.625), 1))


SURFACES = {
    "rosenbrock": Surface(
        lambda x, y: (1 - x) ** 2 + 100 * (y - x**2) ** 2,
        (1.0, 0.0), (1.0, 1.0), (-1.4, 1.4, -0.4, 1.3), 20, 0.001, 0.05,
    ),
    "beale": Surface(_beale, (1.0, 1.5), (3.0, 0.5), (-0.5, 4.0, -2.0, 2.0), 200, 0.005, 0.1),
    "saddle": Surface(
        lambda x, y: x**2 - y**2, (-1.0, -0.001), None, (-1.2, 1.2, -1.2, 1.2), 100, 0.02, 0.03
    ),
    "ravine": Surface(
        lambda x, y: x**2 + 25 * y**2, (-4.0, 1.0), (0.0, 0.0), (-4.5, 2, -1.5, 1.5), 80, 0.025, 0.1
    ),
}  # fmt: skip


@dataclasses.dataclass(frozen=True)
class Trail:
    """The points that an optimizer visited, and for each whether it dropped momentum in x and y."""

    points: np.ndarray
    dropped: np.ndarray
    diverged: bool


def trace(surface: Surface, optimizer: keras.Optimizer, steps: int) -> Trail:
    """Take `steps` steps with a new optimizer. The path ends early if it overflows."""
    weights = [
        keras.Variable(x, dtype="float32", name=n) for n, x in zip("xy", surface.start, strict=True)
    ]
    probe = optimizer.watch() if isinstance(optimizer, Composed) and optimizer.switch else None
    points, dropped = [np.array(surface.start)], np.zeros((steps + 1, 2), bool)
    for i in range(checks.integer("steps", steps, 1)):
        gradient = surface.gradient(points[-1])
        if not (np.abs(gradient) < 1e15).all():
            break
        optimizer.apply([keras.ops.convert_to_tensor(g, "float32") for g in gradient], weights)
        points.append(np.array([keras.ops.convert_to_numpy(x) for x in weights], float))
        if probe:
            dropped[i] = [counts.dropped > 0 for _, counts in probe.take()]
    return Trail(np.array(points), dropped[: len(points)], len(points) <= steps)


def default_rate(surface: Surface, optimizer: keras.Optimizer) -> float:
    """Return the surface's rate for this kind of optimizer."""
    kind = type(optimizer).__name__.lower()
    plain = kind in ("sgd", "momentum", "nag", "ssm")
    return surface.rate if plain else 1.0 if kind == "adadelta" else surface.adaptive_rate


def point_rows(surface: Surface, trails: Mapping[str, Trail]) -> list[dict[str, Any]]:
    """Return a row for each point of each path."""
    return [
        {
            "optimizer": label,
            "step": step,
            "x": float(x),
            "y": float(y),
            "height": float(surface.height(x, y)),
            "dropped_x": int(dropped[0]),
            "dropped_y": int(dropped[1]),
        }
        for label, trail in trails.items()
        for step, ((x, y), dropped) in enumerate(zip(trail.points, trail.dropped, strict=True))
    ]


def summary(surface: Surface, label: str, trail: Trail) -> dict[str, Any]:
    """Describe a path. Its rebound is the most that it climbs above its lowest height so far."""
    heights = surface.height(*trail.points.T)
    return {
        "optimizer": label,
        "final height": "diverged" if trail.diverged else float(f"{heights[-1]:.4g}"),
        "rebound": float(f"{(heights - np.minimum.accumulate(heights)).max():.4g}"),
        "steps with a drop": int(trail.dropped.any(axis=1).sum()),
    }
