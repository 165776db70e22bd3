"""Test functions of two variables."""

import dataclasses
from collections.abc import Callable
from typing import Any

import numpy as np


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
