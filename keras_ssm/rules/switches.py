"""Switches other than SSM's: where a coordinate keeps its momentum."""

import zlib
from dataclasses import dataclass
from typing import ClassVar

from keras_ssm import checks
from keras_ssm.backends import Tensor, arrays
from keras_ssm.rules.base import Schedule, State, Switch, register
from keras_ssm.rules.step import Step


@register
@dataclass(frozen=True)
class Sign(Switch):
    """Drop momentum where it opposes the gradient, as in SPI (Wang et al. 2019)."""

    elementwise = True

    def __call__(
        self, state: State, gradient: Tensor, velocity: Tensor, step: Step
    ) -> tuple[Tensor, State]:
        # The plain product of two tiny values would round to zero and lose its sign.
        return arrays.sign(gradient) * velocity >= 0, {}


@register
@dataclass(frozen=True)
class Random(Switch):
    """Drop each coordinate's momentum with `probability`: a control for the other switches.

    The draws depend on `seed`, the weight's position and the step alone, so all replicas agree and
    a resumed run repeats them. Each backend draws other numbers.
    """

    probability: float | Schedule = 0.02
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
        return arrays.uniform(gradient, stream, step.count) >= self.probability, {}
