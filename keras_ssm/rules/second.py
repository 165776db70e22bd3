"""Second moments: the v of `weight -= m / sqrt(v + epsilon)`."""

from dataclasses import dataclass, replace
from typing import ClassVar

from keras_ssm import checks
from keras_ssm.backends import Tensor, arrays
from keras_ssm.rules.base import FirstMoment, SecondMoment, State, register
from keras_ssm.rules.step import Step


@register
@dataclass(frozen=True)
class One(SecondMoment):
    """`v = 1` and `ε = 0`: the step is m itself."""

    elementwise = sparse = True

    def __call__(self, state: State, gradient: Tensor, step: Step) -> tuple[Tensor, State]:
        return 1.0, {}

    def divide(self, m: Tensor, v: Tensor) -> Tensor:
        return m


@register
@dataclass(frozen=True)
class SumOfSquares(SecondMoment):
    """Adagrad's form: `v ← v + g²`, from `initial_accumulator_value`."""

    initial_accumulator_value: float = 0.0
    epsilon: float = 1e-8

    ranges: ClassVar = {"initial_accumulator_value": checks.NON_NEGATIVE, "epsilon": checks.EPSILON}
    elementwise = sparse = True

    def slots(self) -> dict[str, float]:
        return {"sum_of_squares": self.initial_accumulator_value}

    def __call__(self, state: State, gradient: Tensor, step: Step) -> tuple[Tensor, State]:
        total = state["sum_of_squares"] + gradient * gradient
        return total, {"sum_of_squares": total}


@register
@dataclass(frozen=True)
class MeanSquare(SecondMoment):
    """RMSprop's form: `v ← ρv + (1−ρ)g²`, less the squared mean of g if `centered`."""

    rho: float = 0.9
    epsilon: float = 1e-8
    centered: bool = False

    ranges: ClassVar = {"rho": checks.FRACTION, "epsilon": checks.EPSILON}
    flags = ("centered",)
    elementwise = True

    def slots(self) -> dict[str, float]:
        return {"mean_square": 0.0} | ({"center": 0.0} if self.centered else {})

    def __call__(self, state: State, gradient: Tensor, step: Step) -> tuple[Tensor, State]:
        mean = arrays.moving_mean(state["mean_square"], gradient * gradient, self.rho)
        if not self.centered:
            return mean, {"mean_square": mean}
        center = arrays.moving_mean(state["center"], gradient, self.rho)
        # Rounding can take the variance of a steady gradient below zero.
        return abs(mean - center * center), {"mean_square": mean, "center": center}


@register
@dataclass(frozen=True)
class MeanSquareFirst(MeanSquare):
    """RMSprop's form with momentum: the first moment gets `g / sqrt(v + ε)` in place of g."""

    elementwise = True

    def precondition(
        self, first: FirstMoment, state: State, gradient: Tensor, step: Step
    ) -> tuple[Tensor, State]:
        v, own = self(state, gradient, step)
        m, moved = first(state, self.divide(gradient, v), replace(step, gradient=gradient))
        return m, {**moved, **own}


@register
@dataclass(frozen=True)
class DeltaRatio(SecondMoment):
    """Adadelta's form: `v = (E[g²]ₜ + ε) / (E[Δ²]ₜ₋₁ + ε)` with `Δ = g/√v`, and no outer ε."""

    rho: float = 0.95
    epsilon: float = 1e-6

    ranges: ClassVar = MeanSquare.ranges
    late = ("mean_square_delta",)
    elementwise = True

    def slots(self) -> dict[str, float]:
        return {"mean_square": 0.0, "mean_square_delta": 0.0}

    def __call__(self, state: State, gradient: Tensor, step: Step) -> tuple[Tensor, State]:
        square, deltas = gradient * gradient, state["mean_square_delta"]
        mean = arrays.moving_mean(state["mean_square"], square, self.rho)
        top, bottom = mean + self.epsilon, deltas + self.epsilon
        # XLA would hold a quotient with two uses in memory, so Δ² does not reuse v.
        deltas = arrays.moving_mean(deltas, square / top * bottom, self.rho)
        return top / bottom, {"mean_square": mean, "mean_square_delta": deltas}

    def divide(self, m: Tensor, v: Tensor) -> Tensor:
        return m / arrays.sqrt(v)


@register
@dataclass(frozen=True)
class DebiasedMeanSquare(SecondMoment):
    """Adam's form: `b ← β₂b + (1−β₂)g²` and `v = b/(1−β₂ᵗ)`, with ε outside the root.

    With `amsgrad`, v takes the largest b so far.
    """

    beta_2: float = 0.999
    epsilon: float = 1e-8
    amsgrad: bool = False

    ranges: ClassVar = {"beta_2": checks.FRACTION, "epsilon": checks.EPSILON}
    flags = ("amsgrad",)
    elementwise = True

    def slots(self) -> dict[str, float]:
        return {"biased_mean_square": 0.0} | ({"peak_mean_square": 0.0} if self.amsgrad else {})

    def __call__(self, state: State, gradient: Tensor, step: Step) -> tuple[Tensor, State]:
        mean = arrays.moving_mean(state["biased_mean_square"], gradient * gradient, self.beta_2)
        new = {"biased_mean_square": mean}
        if self.amsgrad:
            mean = new["peak_mean_square"] = arrays.maximum(state["peak_mean_square"], mean)
        return step.debias(self.beta_2) * mean, new

    def divide(self, m: Tensor, v: Tensor) -> Tensor:
        root = arrays.sqrt(v)
        root += self.epsilon
        return m / root
