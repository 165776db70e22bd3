"""SSM's switch, and the guard that comes with its automatic threshold."""

import math
from dataclasses import dataclass
from typing import Any, ClassVar, Literal, Self, TypeAlias

from keras_ssm import checks
from keras_ssm.backends import Tensor, arrays
from keras_ssm.rules.base import Rule, Schedule, State, Switch, register
from keras_ssm.rules.step import Step

Threshold: TypeAlias = float | Schedule | Literal["auto"] | None
Curvature = Literal["history", "gradient", "secant"]

CURVATURES = ("history", "gradient", "secant")
_BOUND, _GROWTH = 0.1, 0.2  # The guard's longest step, and what a unit of weight adds to it.
# A step overshot if it is longer than this, and so many times longer than the one before.
_FAR, _JUMP = 2.0, 2.0
_RISE, _FADING = 10.0, 0.999  # The most that an overshoot multiplies the peak by, and each step.
_LIMIT, _WIDENING = 0.002, 0.2  # The bend that "auto" allows, and what a squared length adds.
_FLOOR, _SHARE = 0.001, 0.02  # The largest sudden step: at least, and as a share of the weight.
_AUTO = -2.0


def migrated(config: dict[str, Any]) -> dict[str, Any]:
    """Return the config of an earlier release as it is written today."""
    config = {name: value for name, value in config.items() if name != "auto_version"}
    return config | ({"threshold": "auto"} if config.get("threshold") == "unguarded" else {})


@register
@dataclass(frozen=True)
class Radius(Switch):
    """SSM's switch: keep momentum where `(1 + g²)^1.5 / bend > threshold`.

    With `u` the velocity before this step, `curvature` chooses the bend: `|g − u/η|` for
    `"history"`, `|g − g_prev|` for `"gradient"` and `|g − g_prev| / |u|` for `"secant"`.

    `"history"` also takes the word `"auto"`, its default, which `SSM` describes. The other
    estimates default to 30.
    """

    threshold: Threshold = None
    curvature: Curvature = "history"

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
        if isinstance(self.threshold, str) and self.curvature != "history":
            allowed = f"a number or a Keras schedule with curvature={self.curvature!r}"
            checks.refuse("threshold", self.threshold, allowed)

    @property
    def reads_weight(self) -> bool:  # type: ignore[override]
        return self.curvature == "history"

    @property
    def version(self) -> int:
        return 2 if self.threshold == "auto" else 1

    @classmethod
    def from_config(cls, config: dict[str, Any]) -> Self:
        return super().from_config(migrated(config))

    def slots(self) -> dict[str, float]:
        return {} if self.curvature == "history" else {"previous_gradient": 0.0}

    def __call__(
        self, state: State, gradient: Tensor, velocity: Tensor, step: Step
    ) -> tuple[Tensor, State]:
        auto, inputs = self.is_auto(step), (state, gradient, velocity, step)
        if isinstance(auto, bool):
            keep = (self._automatic if auto else self._test)(*inputs)
        else:  # A compiled step does not know the threshold, so it holds both tests.
            keep = arrays.where(auto, self._automatic(*inputs), self._test(*inputs))
        return keep, dict.fromkeys(self.slots(), gradient)

    def is_auto(self, step: Step) -> Tensor:
        """Return whether the threshold is "auto": a bool, if Python knows it."""
        return self.curvature == "history" and step.known.get("threshold", self._number) == _AUTO

    def radius(self, state: State, gradient: Tensor, velocity: Tensor, step: Step) -> Tensor:
        """Return the radius that `__call__` compares with a threshold that is a number."""
        change = self._change(state, gradient, velocity, step)
        q, ratio = self._sides(self._unit(step), change, gradient, velocity)
        return arrays.sqrt(q) / abs(ratio)

    @property
    def _number(self) -> Tensor:
        """The threshold as a step has bound it."""
        return self.threshold

    def _change(self, state: State, gradient: Tensor, velocity: Tensor, step: Step) -> Tensor:
        """Return the bend times `_unit`, up to its sign, and for "secant" times u."""
        if self.curvature == "history":
            return arrays.add_product(velocity, step.rate, gradient, -1)
        return gradient - state["previous_gradient"]

    def _unit(self, step: Step) -> Tensor:
        return step.rate if self.curvature == "history" else 1.0

    def _automatic(self, state: State, gradient: Tensor, velocity: Tensor, step: Step) -> Tensor:
        push = step.rate * gradient
        bend = push - velocity
        push *= bend
        push = arrays.add_product(push, step.weight, step.weight, -(_SHARE**2), overwrite=True)
        bend *= arrays.sign(gradient)  # Without a gradient, nothing bends.
        limit = step.shared.get("guard_limit", _LIMIT)
        return arrays.both(arrays.less(abs(bend), limit), arrays.less(push, _FLOOR**2))

    def _test(self, state: State, gradient: Tensor, velocity: Tensor, step: Step) -> Tensor:
        # With q = 1 + g², the test is q > (threshold·bend/q)². It needs no root, and an overflow
        # or a zero divisor gives an infinity on the side that is truly larger. A NaN means that
        # there is no momentum, that the threshold is infinite, or that the gradient is NaN.
        factor = step.once("radius", lambda: self._factor(step))
        change = self._change(state, gradient, velocity, step)
        q, ratio = self._sides(factor, change, gradient, velocity)
        ratio *= ratio
        return arrays.less(ratio, q)

    def _factor(self, step: Step) -> Tensor:
        """Return `unit / threshold`, and infinity at threshold 0 even if the unit is 0."""
        zero = self._number <= 0
        return arrays.where(
            zero, math.inf, self._unit(step) / arrays.where(zero, 1.0, self._number)
        )

    def _sides(
        self, factor: Tensor, change: Tensor, gradient: Tensor, velocity: Tensor
    ) -> tuple[Tensor, Tensor]:
        """Return `q = 1 + g²` and, up to its sign, `(bend / q) · (unit / factor)`."""
        q = arrays.add_product(1.0, gradient, gradient)
        divisor = factor * q
        if self.curvature == "secant":
            divisor *= velocity
        change /= divisor
        return q, change


@dataclass(frozen=True)
class Guard(Rule):
    """Bounds SSM's step under `"auto"`, and keeps it short for a while after it has overshot.

    A bounded step alone would go on bouncing where the loss bends too sharply for the rate, until
    the units that cause it have died. Its slots are the last `‖ηg‖`, and the fading peak of those
    that overshot.
    """

    switch: Radius

    def model_slots(self) -> dict[str, float]:
        return {"guard_length": 0.0, "guard_peak": 0.0}

    def terms(self, state: State, gradient: Tensor, step: Step) -> dict[str, Tensor]:
        if self.switch.is_auto(step) is False:
            return {}
        return {"guard_squares": arrays.dot(gradient, gradient)}

    def advance(self, model: State, sums: State, step: Step) -> tuple[State, State]:
        if (auto := self.switch.is_auto(step)) is False:
            return {}, {}
        length = step.rate * arrays.sqrt(sums["guard_squares"])
        # A gradient that is not finite must show in its own weight, and in no other.
        length = arrays.where(length < math.inf, length, 0.0)
        last, peak = model["guard_length"], model["guard_peak"]
        overshot = (length > arrays.maximum(_JUMP * last, _FAR)) & (last > 0)
        risen = arrays.minimum(length, _RISE * arrays.maximum(peak, _BOUND))
        peak = arrays.maximum(_FADING * peak, arrays.where(overshot, risen, 0.0))
        share = _BOUND / arrays.maximum(arrays.maximum(length, peak), _BOUND)
        new = {"guard_length": length, "guard_peak": peak}
        if auto is not True:
            share = arrays.where(auto, share, 1.0)
            new = {name: arrays.where(auto, x, model[name]) for name, x in new.items()}
        limit = _LIMIT + _WIDENING * length**2
        return {"guard_share": share, "guard_growth": _GROWTH * share, "guard_limit": limit}, new

    def guarded(self, gradient: Tensor, step: Step) -> Tensor:
        """Return a gradient as the guard leaves it."""
        if "guard_share" not in step.shared:
            return gradient
        share, growth = step.shared["guard_share"], step.shared["guard_growth"]
        factor = arrays.at_most(arrays.add_product(share, growth, abs(step.weight)), 1)
        factor *= gradient
        return factor
