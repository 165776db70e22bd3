"""Switches: where a coordinate keeps its momentum."""

import math
from dataclasses import dataclass
from typing import Any, ClassVar

from keras_ssm import checks
from keras_ssm.backends import Tensor, backend
from keras_ssm.rules.base import State, Step, Switch, register

CURVATURES = ("history", "gradient", "secant")


@register
@dataclass(frozen=True)
class Radius(Switch):
    """SSM's switch: keep momentum where `(1 + g²)^1.5 / bend > threshold`.

    With `u` the velocity before this step, `curvature` chooses the bend: `|g − u/η|` for
    `"history"`, `|g − g_prev|` for `"gradient"` and `|g − g_prev| / |u|` for `"secant"`.
    """

    threshold: Any = 30.0
    curvature: str = "history"

    ranges: ClassVar = {"threshold": checks.Range(0, math.inf, "[]")}
    live = ("threshold",)
    elementwise = True

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.curvature not in CURVATURES:
            checks.refuse("curvature", self.curvature, f"one of {CURVATURES}")

    def slots(self) -> dict[str, float]:
        return {} if self.curvature == "history" else {"previous_gradient": 0.0}

    def __call__(
        self, state: State, gradient: Tensor, velocity: Tensor, step: Step
    ) -> tuple[Tensor, State]:
        # No tensor is divided, since the rate and the bend can be 0, and none is squared to save
        # the root. Only the left side can overflow, and it then is the larger side.
        factor = step.once("radius", lambda: self._over_threshold(self._unit(step)))
        reach, change = self._fraction(factor, state, gradient, velocity, step)
        return reach > change, dict.fromkeys(self.slots(), gradient)

    def radius(self, state: State, gradient: Tensor, velocity: Tensor, step: Step) -> Tensor:
        """Return the radius that `__call__` compares with the threshold."""
        reach, change = self._fraction(self._unit(step), state, gradient, velocity, step)
        return reach / change

    def _unit(self, step: Step) -> Tensor:
        """Return the factor by which both sides of the fraction are scaled."""
        return step.rate if self.curvature == "history" else 1.0

    def _over_threshold(self, unit: Tensor) -> Tensor:
        """Return `unit / threshold`, and infinity at threshold 0 even if the unit is 0."""
        zero = self.threshold <= 0
        return backend.where(zero, math.inf, unit / backend.where(zero, 1.0, self.threshold))

    def _fraction(
        self, factor: Tensor, state: State, gradient: Tensor, velocity: Tensor, step: Step
    ) -> tuple[Tensor, Tensor]:
        """Return the radius as a numerator and a denominator, if `factor` is the unit."""
        if self.curvature == "history":
            change = step.rate * gradient - velocity
        else:
            change = gradient - state["previous_gradient"]
        if self.curvature == "secant":
            factor = factor * abs(velocity)
        slope = 1 + gradient * gradient
        return factor * slope * backend.sqrt(slope), abs(change)
