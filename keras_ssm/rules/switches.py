"""Switches: where a coordinate keeps its momentum."""

import math
import zlib
from dataclasses import dataclass
from typing import Any, ClassVar

import keras

from keras_ssm import checks
from keras_ssm.backends import Tensor, backend
from keras_ssm.rules.base import State, Step, Switch, register

CURVATURES = ("history", "gradient", "secant")
# What "auto" allows of |u - ηg|, from docs/study.md. Stored runs continue with this number, so
# another one would need another word.
AUTO_LIMIT = 0.002
_AUTO = -1.0


@register
@dataclass(frozen=True)
class Radius(Switch):
    """SSM's switch: keep momentum where `(1 + g²)^1.5 / bend > threshold`.

    With `u` the velocity before this step, `curvature` chooses the bend: `|g − u/η|` for
    `"history"`, `|g − g_prev|` for `"gradient"` and `|g − g_prev| / |u|` for `"secant"`.

    `threshold="auto"` keeps momentum where `|u − ηg| < 0.002`, which does not change when the loss
    is scaled by k and the rate by 1/k. It is the default for `"history"`. The other estimates take
    no `"auto"`, and default to 30.
    """

    threshold: Any = None
    curvature: str = "history"

    ranges: ClassVar = {"threshold": checks.Range(0, math.inf, "[]")}
    live = ("threshold",)
    words: ClassVar = {"threshold": {"auto": _AUTO}}
    late = ("previous_gradient",)
    elementwise = True

    def __post_init__(self) -> None:
        if self.curvature not in CURVATURES:
            checks.refuse("curvature", self.curvature, f"one of {CURVATURES}")
        if self.threshold is None:
            object.__setattr__(self, "threshold", "auto" if self.curvature == "history" else 30.0)
        super().__post_init__()
        if self.threshold == "auto" and self.curvature != "history":
            allowed = f"a number or a Keras schedule with curvature={self.curvature!r}"
            checks.refuse("threshold", self.threshold, allowed)

    def slots(self) -> dict[str, float]:
        return {} if self.curvature == "history" else {"previous_gradient": 0.0}

    def __call__(
        self, state: State, gradient: Tensor, velocity: Tensor, step: Step
    ) -> tuple[Tensor, State]:
        # With q = 1 + g², the test is q > (threshold·bend/q)². It needs no root, and an overflow
        # or a zero divisor gives an infinity on the side that is truly larger. A NaN means that
        # there is no momentum, that the threshold is infinite, or that the gradient is NaN.
        # "auto" is the same test with q = 1, so a compiled step can change between the two.
        factor, slope = step.once("radius", lambda: self._factor(step)), self._slope(gradient, step)
        q, ratio = self._terms(factor, slope, state, gradient, velocity, step)
        ratio *= ratio
        return backend.exceeds(q, ratio), dict.fromkeys(self.slots(), gradient)

    def radius(self, state: State, gradient: Tensor, velocity: Tensor, step: Step) -> Tensor:
        """Return the radius that `__call__` compares with a threshold that is a number."""
        q, ratio = self._terms(self._unit(step), gradient, state, gradient, velocity, step)
        return backend.sqrt(q) / abs(ratio)

    def _unit(self, step: Step) -> Tensor:
        """Return the factor in the change that `_terms` forms: `u − ηg` is η times the bend."""
        return step.rate if self.curvature == "history" else 1.0

    def _factor(self, step: Step) -> Tensor:
        """Return `unit / threshold`, and infinity at threshold 0 even if the unit is 0."""
        zero = self.threshold <= 0
        fixed = self._unit(step) / backend.where(zero, 1.0, self.threshold)
        return backend.where(
            self.threshold == _AUTO, AUTO_LIMIT, backend.where(zero, math.inf, fixed)
        )

    def _slope(self, gradient: Tensor, step: Step) -> Tensor:
        """Return the gradient, or zeros under "auto"."""
        if self.curvature != "history":
            return gradient
        dtype = keras.ops.dtype(gradient)
        return step.once("slope", lambda: backend.cast(self.threshold != _AUTO, dtype)) * gradient

    def _terms(
        self,
        factor: Tensor,
        slope: Tensor,
        state: State,
        gradient: Tensor,
        velocity: Tensor,
        step: Step,
    ) -> tuple[Tensor, Tensor]:
        """Return `q = 1 + slope²` and, up to its sign, `(bend / q) · (unit / factor)`."""
        if self.curvature == "history":
            change = backend.add_product(velocity, step.rate, gradient, sign=-1)
        else:
            change = gradient - state["previous_gradient"]
        q = backend.add_product(1.0, slope, slope)
        divisor = factor * q
        if self.curvature == "secant":
            divisor *= velocity
        change /= divisor
        return q, change


@register
@dataclass(frozen=True)
class Sign(Switch):
    """Drop momentum where it opposes the gradient, as in SPI (Wang et al. 2019)."""

    elementwise = True

    def __call__(
        self, state: State, gradient: Tensor, velocity: Tensor, step: Step
    ) -> tuple[Tensor, State]:
        # The plain product of two tiny values would round to zero and lose its sign.
        return keras.ops.sign(gradient) * velocity >= 0, {}


@register
@dataclass(frozen=True)
class Random(Switch):
    """Drop each coordinate's momentum with `probability`: a control for the other switches.

    The draws depend on `seed`, the weight's position and the step alone, so all replicas agree and
    a resumed run repeats them. Each backend draws other numbers.
    """

    probability: Any = 0.02
    seed: int = 0

    ranges: ClassVar = {"probability": checks.UNIT}
    live = ("probability",)
    indexed = True

    def __post_init__(self) -> None:
        super().__post_init__()
        object.__setattr__(self, "seed", checks.integer("seed", self.seed, 0))

    def __call__(
        self, state: State, gradient: Tensor, velocity: Tensor, step: Step
    ) -> tuple[Tensor, State]:
        stream = zlib.crc32(f"{self.seed} {step.index}".encode()) >> 1  # It must fit an int32.
        return backend.uniform(gradient, stream, step.count) >= self.probability, {}
