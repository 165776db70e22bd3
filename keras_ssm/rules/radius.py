"""SSM's switch, and the guard that comes with its automatic threshold."""

import math
from dataclasses import dataclass
from typing import Any, ClassVar, Literal, Self, TypeAlias

from keras_ssm import checks
from keras_ssm.backends import Tensor, arrays
from keras_ssm.rules.base import Schedule, State, Switch, register
from keras_ssm.rules.step import Step

Threshold: TypeAlias = float | Schedule | Literal["auto", "unguarded"] | None
Curvature = Literal["history", "gradient", "secant"]

CURVATURES = ("history", "gradient", "secant")
# Stored runs continue with these numbers, so others would need another word.
_BOUND, _GROWTH = 0.1, 0.2  # The guard's longest step, and what a unit of weight adds to it.
_LIMIT, _WIDENING = 0.002, 0.2  # The bend that a word allows, and what a squared length adds.
_FLOOR, _SHARE = 0.001, 0.02  # The largest sudden step: at least, and as a share of the weight.
_UNGUARDED, _AUTO = -1.0, -2.0
# The key that marks a config's "auto" as the guarded one.
AUTO_VERSION = "auto_version"


def migrated(config: dict[str, Any]) -> dict[str, Any]:
    """Return a stored config with the word that its threshold has today."""
    config = dict(config)
    if config.pop(AUTO_VERSION, 1) == 1 and config.get("threshold") == "auto":
        config["threshold"] = "unguarded"
    return config


@register
@dataclass(frozen=True)
class Radius(Switch):
    """SSM's switch: keep momentum where `(1 + g²)^1.5 / bend > threshold`.

    With `u` the velocity before this step, `curvature` chooses the bend: `|g − u/η|` for
    `"history"`, `|g − g_prev|` for `"gradient"` and `|g − g_prev| / |u|` for `"secant"`.

    `"history"` also takes the words `"auto"`, its default, and `"unguarded"`, which `SSM`
    describes. The other estimates default to 30.
    """

    threshold: Threshold = None
    curvature: Curvature = "history"

    ranges: ClassVar = {"threshold": checks.Range(0, math.inf, "[]")}
    live = ("threshold",)
    words: ClassVar = {"threshold": {"auto": _AUTO, "unguarded": _UNGUARDED}}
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

    def get_config(self) -> dict[str, Any]:
        return super().get_config() | ({AUTO_VERSION: 2} if self.threshold == "auto" else {})

    @classmethod
    def from_config(cls, config: dict[str, Any]) -> Self:
        return super().from_config(migrated(config))

    def slots(self) -> dict[str, float]:
        return {} if self.curvature == "history" else {"previous_gradient": 0.0}

    def __call__(
        self, state: State, gradient: Tensor, velocity: Tensor, step: Step
    ) -> tuple[Tensor, State]:
        word, inputs = self._word(step), (state, gradient, velocity, step)
        tests = {_AUTO: self._automatic, _UNGUARDED: self._unguarded}
        if isinstance(word, float):
            keep = tests.get(word, self._test)(*inputs)
        else:  # A compiled step does not know the threshold, so it holds all tests.
            keep = self._test(*inputs)
            for number, test in tests.items():
                keep = arrays.where(self._is(number, step), test(*inputs), keep)
        return keep, dict.fromkeys(self.slots(), gradient)

    def guards(self, step: Step) -> Tensor:
        """Return whether the threshold is "auto": a bool, if Python knows it."""
        return self._word(step) == _AUTO

    def guarded(self, gradient: Tensor, step: Step) -> Tensor:
        """Return a gradient as the guard leaves it."""

        def shares() -> tuple[Tensor, Tensor]:
            length = self._length(step)
            share = _BOUND / arrays.where(length > _BOUND, length, _BOUND)
            return share, _GROWTH * share

        share, growth = step.once("guard", shares)
        factor = arrays.at_most(arrays.add_product(share, growth, abs(step.weight)), 1)
        factor *= gradient
        return factor

    def radius(self, state: State, gradient: Tensor, velocity: Tensor, step: Step) -> Tensor:
        """Return the radius that `__call__` compares with a threshold that is a number."""
        change = self._change(state, gradient, velocity, step)
        q, ratio = self._terms(self._unit(step), change, gradient, velocity)
        return arrays.sqrt(q) / abs(ratio)

    @property
    def _number(self) -> Tensor:
        """The threshold as a step has bound it."""
        return self.threshold

    def _word(self, step: Step) -> Tensor:
        """Return a number that is a word's if the threshold is one: a float, if Python knows it."""
        return step.known.get("threshold", self._number) if self.curvature == "history" else 0.0

    def _change(self, state: State, gradient: Tensor, velocity: Tensor, step: Step) -> Tensor:
        """Return the bend times `_unit`, up to its sign, and for "secant" times u."""
        if self.curvature == "history":
            return arrays.add_product(velocity, step.rate, gradient, -1)
        return gradient - state["previous_gradient"]

    def _unit(self, step: Step) -> Tensor:
        return step.rate if self.curvature == "history" else 1.0

    def _is(self, number: float, step: Step) -> Tensor:
        return step.once(("word", number), lambda: self._number == number)

    def _length(self, step: Step) -> Tensor:
        """Return `‖ηg‖` over all weights where the guard is on, and else 0."""

        def length() -> Tensor:
            found = step.rate * arrays.sqrt(step.squares)
            # A gradient that is not finite must show in its own weight, and in no other.
            return arrays.where((found < math.inf) & self._is(_AUTO, step), found, 0.0)

        return 0.0 if step.squares is None else step.once("length", length)

    def _unguarded(self, state: State, gradient: Tensor, velocity: Tensor, step: Step) -> Tensor:
        return arrays.less(abs(self._change(state, gradient, velocity, step)), _LIMIT)

    def _automatic(self, state: State, gradient: Tensor, velocity: Tensor, step: Step) -> Tensor:
        push = step.rate * gradient
        bend = push - velocity
        push *= bend
        push = arrays.add_product(push, step.weight, step.weight, -(_SHARE**2), overwrite=True)
        bend *= arrays.sign(gradient)  # Without a gradient, nothing bends.
        limit = step.once("limit", lambda: _LIMIT + _WIDENING * self._length(step) ** 2)
        return arrays.both(arrays.less(abs(bend), limit), arrays.less(push, _FLOOR**2))

    def _test(self, state: State, gradient: Tensor, velocity: Tensor, step: Step) -> Tensor:
        # With q = 1 + g², the test is q > (threshold·bend/q)². It needs no root, and an overflow
        # or a zero divisor gives an infinity on the side that is truly larger. A NaN means that
        # there is no momentum, that the threshold is infinite, or that the gradient is NaN.
        factor = step.once("radius", lambda: self._factor(step))
        change = self._change(state, gradient, velocity, step)
        q, ratio = self._terms(factor, change, gradient, velocity)
        ratio *= ratio
        return arrays.less(ratio, q)

    def _factor(self, step: Step) -> Tensor:
        """Return `unit / threshold`, and infinity at threshold 0 even if the unit is 0."""
        zero = self._number <= 0
        return arrays.where(
            zero, math.inf, self._unit(step) / arrays.where(zero, 1.0, self._number)
        )

    def _terms(
        self, factor: Tensor, change: Tensor, gradient: Tensor, velocity: Tensor
    ) -> tuple[Tensor, Tensor]:
        """Return `q = 1 + g²` and, up to its sign, `(bend / q) · (unit / factor)`."""
        q = arrays.add_product(1.0, gradient, gradient)
        divisor = factor * q
        if self.curvature == "secant":
            divisor *= velocity
        change /= divisor
        return q, change
