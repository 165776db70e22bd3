"""First moments: the m of `weight -= m / sqrt(v + epsilon)`."""

from dataclasses import dataclass
from typing import ClassVar

from keras_ssm import checks
from keras_ssm.backends import Tensor, arrays
from keras_ssm.rules.base import FirstMoment, Schedule, State, register
from keras_ssm.rules.step import Step


@register
@dataclass(frozen=True)
class Gradient(FirstMoment):
    """`m = ηg`."""

    elementwise = sparse = True

    def __call__(self, state: State, gradient: Tensor, step: Step) -> tuple[Tensor, State]:
        return step.rate * gradient, {}


@register
@dataclass(frozen=True)
class Velocity(FirstMoment):
    """`u ← γu + ηg` and `m = u`, where γ is `momentum`."""

    momentum: float | Schedule = 0.9

    ranges: ClassVar = {"momentum": checks.UNIT}
    live = ("momentum",)
    memory = "velocity"
    elementwise = True

    def slots(self) -> dict[str, float]:
        return {"velocity": 0.0}

    def __call__(self, state: State, gradient: Tensor, step: Step) -> tuple[Tensor, State]:
        velocity = self._next(state["velocity"], gradient, step, step.overwrite)
        return velocity, {"velocity": velocity}

    def _next(self, velocity: Tensor, gradient: Tensor, step: Step, overwrite: bool) -> Tensor:
        decayed = arrays.product(velocity, self.momentum, overwrite)
        return arrays.add_product(decayed, step.rate, gradient, overwrite=step.overwrite)


@register
@dataclass(frozen=True)
class LookAheadVelocity(Velocity):
    """Nesterov's form: `u` as in `Velocity`, and `m = γu + ηg`."""

    elementwise = True

    def __call__(self, state: State, gradient: Tensor, step: Step) -> tuple[Tensor, State]:
        velocity, state = super().__call__(state, gradient, step)
        return self._next(velocity, gradient, step, overwrite=False), state


@register
@dataclass(frozen=True)
class Mean(FirstMoment):
    """Adam's form: `a ← β₁a + (1−β₁)g` and `m = ηa/(1−β₁ᵗ)`."""

    beta_1: float = 0.9

    ranges: ClassVar = {"beta_1": checks.FRACTION}
    memory = "mean"
    elementwise = True

    def slots(self) -> dict[str, float]:
        return {"mean": 0.0}

    def __call__(self, state: State, gradient: Tensor, step: Step) -> tuple[Tensor, State]:
        mean = arrays.moving_mean(state["mean"], gradient, self.beta_1)
        return self._moment(mean, gradient, step), {"mean": mean}

    def velocity(self, memory: Tensor, step: Step) -> Tensor:
        return step.rate * memory

    def _moment(self, mean: Tensor, gradient: Tensor, step: Step) -> Tensor:
        return self._scale(step, 1.0) * mean

    def _scale(self, step: Step, share: float, ahead: int = 0) -> Tensor:
        return step.once(
            (self, share, ahead), lambda: share * step.rate * step.debias(self.beta_1, ahead)
        )


@register
@dataclass(frozen=True)
class LookAheadMean(Mean):
    """NAdam's form: `a` as in `Mean`, and `m = η[β₁a/(1−β₁ᵗ⁺¹) + (1−β₁)g/(1−β₁ᵗ)]`."""

    elementwise = True

    def _moment(self, mean: Tensor, gradient: Tensor, step: Step) -> Tensor:
        beta = self.beta_1
        return self._scale(step, beta, ahead=1) * mean + self._scale(step, 1 - beta) * gradient
