"""The paths that real optimizers take on a surface."""

import dataclasses
from collections.abc import Mapping
from typing import Any

import keras
import numpy as np

from keras_ssm.callbacks.probe import Probe
from keras_ssm.engine import Composed
from keras_ssm.experiments import limits
from keras_ssm.experiments.surfaces.functions import Surface


@dataclasses.dataclass(frozen=True)
class Trail:
    """The points that an optimizer visited, and for each whether it dropped momentum in x and y."""

    points: np.ndarray
    dropped: np.ndarray
    diverged: bool


def trace(surface: Surface, optimizer: keras.Optimizer, steps: int) -> Trail:
    """Take `steps` steps with a new optimizer. The path ends early if it overflows."""
    limits.count("steps", steps)
    weights = [
        keras.Variable(x, dtype="float32", name=n) for n, x in zip("xy", surface.start, strict=True)
    ]
    probe = Probe(optimizer) if isinstance(optimizer, Composed) and optimizer.switch else None
    points, dropped = [np.array(surface.start)], np.zeros((steps + 1, 2), bool)
    for i in range(steps):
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
