"""The warm-up and decay of a race, and schedules whose peak a sweep can set."""

import dataclasses
import math
from typing import Any

import keras
import numpy as np
from keras.optimizers.schedules import CosineDecay, LearningRateSchedule

WARM_UP = 0.05


@dataclasses.dataclass(eq=False)
class Peaked(LearningRateSchedule):
    """`shape`, scaled so that its highest rate is `peak`, and run `speed` times as fast."""

    shape: LearningRateSchedule
    highest: float
    peak: float
    speed: float = 1.0

    def __call__(self, step: Any) -> Any:
        if self.speed != 1:
            scaled = keras.ops.round(keras.ops.cast(step, "float32") * self.speed)
            step = keras.ops.cast(scaled, "int32")
        return keras.ops.cast(self.shape(step), "float32") * (self.peak / self.highest)

    def get_config(self) -> dict[str, Any]:
        return vars(self) | {"shape": keras.optimizers.schedules.serialize(self.shape)}


def linear(steps: int, decay: bool = True) -> np.ndarray:
    """Return each step's share of the rate: a linear warm-up, and then a linear decay or none."""
    t, warm = np.arange(steps), _warm_up(steps)
    return np.minimum((t + 1) / warm, (steps - t) / (steps - warm) if decay else 1.0)


def cosine(peak: float, steps: int) -> Peaked:
    """Return a linear warm-up, and a cosine decay to 0."""
    warm = _warm_up(steps)
    shape = CosineDecay(1 / (warm + 1), max(1, steps - warm), warmup_target=1.0, warmup_steps=warm)
    return Peaked(shape, 1.0, peak)


def peaked(schedule: LearningRateSchedule, steps: int) -> Peaked:
    """Return the schedule as it is, with its highest rate in so many steps as the peak."""
    if isinstance(schedule, Peaked):
        return schedule
    low, high = 0, steps - 1
    while True:  # Each round looks more closely around the highest rate so far.
        tried = np.unique(np.linspace(low, high, 64).round().astype("int32"))
        rates = [float(schedule(keras.ops.convert_to_tensor(step))) for step in tried]
        best = int(np.argmax(rates))
        if len(tried) > high - low:
            break
        low, high = tried[max(best - 1, 0)], tried[min(best + 1, len(tried) - 1)]
    if not 0 < rates[best] < math.inf:
        raise ValueError(f"Its schedule peaks at {rates[best]}, which cannot be scaled.")
    return Peaked(schedule, rates[best], rates[best])


def _warm_up(steps: int) -> int:
    return math.ceil(WARM_UP * steps)
