"""What all optimizers of a race share."""

import dataclasses
import math
from collections.abc import Callable
from typing import Any

import keras

from keras_ssm import checks
from keras_ssm.experiments.data import Data


@dataclasses.dataclass(frozen=True)
class Task:
    """What every optimizer of a comparison trains.

    Attributes:
        metric: What is scored, or None to score the loss.
    """

    build: Callable[[], keras.Model]
    data: Data
    loss: Any
    metric: Any
    epochs: int
    batch_size: int
    mixed_precision: bool = False

    def __post_init__(self) -> None:
        checks.integer("epochs", self.epochs, 1)
        checks.integer("batch_size", self.batch_size, 1)

    @property
    def steps_per_epoch(self) -> int:
        return math.ceil(len(self.data.train) / self.batch_size)


def score_of(logs: dict[str, Any]) -> Any:
    """Return the first metric in Keras's logs, or the loss if there is none."""
    return next((value for name, value in logs.items() if not name.endswith("loss")), logs["loss"])
