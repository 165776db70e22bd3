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
    late = ("previous_gradient",)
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
        # With q = 1 + g², the test is q > (threshold·bend/q)². It needs no root, and an overflow
        # or a zero divisor gives an infinity on the side that is truly larger. A NaN means that
        # there is no momentum, that the threshold is infinite, or that the gradient is NaN.
        factor = step.once("radius", lambda: self._over_threshold(self._unit(step)))
        q, ratio = self._terms(factor, state, gradient, velocity, step)
        ratio *= ratio
        return backend.exceeds(q, ratio), dict.fromkeys(self.slots(), gradient)

    def radius(self, state: State, gradient: Tensor, velocity: Tensor, step: Step) -> Tensor:
        """Return the radius that `__call__` compares with the threshold."""
        q, ratio = self._terms(self._unit(step), state, gradient, velocity, step)
        return backend.sqrt(q) / abs(ratio)

    def _unit(self, step: Step) -> Tensor:
        """Return the factor in the change that `_terms` forms: `u − ηg` is η times the bend."""
        return step.rate if self.curvature == "history" else 1.0

    def _over_threshold(self, unit: Tensor) -> Tensor:
        """Return `unit / threshold`, and infinity at threshold 0 even if the unit is 0."""
        zero = self.threshold <= 0
        return backend.where(zero, math.inf, unit / backend.where(zero, 1.0, self.threshold))

    def _terms(
        self, factor: Tensor, state: State, gradient: Tensor, velocity: Tensor, step: Step
    ) -> tuple[Tensor, Tensor]:
        """Return `q = 1 + g²` and, up to its sign, `(bend / q) · (unit / factor)`."""
        if self.curvature == "history":
            change = backend.add_product(velocity, step.rate, gradient, sign=-1)
        else:
            change = gradient - state["previous_gradient"]
        q = backend.add_product(1.0, gradient, gradient)
        divisor = factor * q
        if self.curvature == "secant":
            divisor *= velocity
        change /= divisor
        return q, change
