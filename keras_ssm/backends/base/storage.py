"""Creating, reading and setting variables outside a step."""

import contextlib
from collections.abc import Callable, Sequence
from typing import Any

import keras
import numpy as np

from keras_ssm.backends.base.types import Tensor, Variable


class Tally:
    """A matrix of counters, kept on the host."""

    def __init__(self, shape: tuple[int, int]) -> None:
        self._counts = np.zeros(shape, "int64")

    def add(self, rows: list[int], counts: Tensor) -> None:
        """Add one row of `counts` to each of `rows`."""
        self._counts[rows] += keras.ops.convert_to_numpy(counts).astype("int64")

    def take(self) -> np.ndarray:
        """Return the counters and start again from zero."""
        counts, self._counts = self._counts, np.zeros_like(self._counts)
        return counts


class Storage:
    """What acts at once, even while a step is being traced."""

    def creating(self, beside: Variable | None = None) -> contextlib.AbstractContextManager[Any]:
        """Return the scope in which to create variables, on the device of `beside`."""
        return contextlib.nullcontext()

    def check_placement(self, variables: Sequence[Variable]) -> None:
        """Raise if some of the variables have a copy on each replica and others have not."""

    def read(self, variable: Variable) -> np.ndarray:
        """Return a copy of the variable's value."""
        with self.creating():
            return np.array(keras.ops.convert_to_numpy(variable))

    def restore(self, variable: Variable, value: np.ndarray) -> None:
        """Set every copy of `variable`."""
        variable.assign(value)

    def checkpoint_hook(self, save: Callable[[], str], load: Callable[[str], None]) -> Any:
        """Return an object through which `tf.train.Checkpoint` stores a string."""
        raise NotImplementedError("tf.train.Checkpoint needs the tensorflow backend.")

    def tally(self, shape: tuple[int, int], beside: Variable) -> Tally:
        """Return counters that a compiled step can add to, outside the optimizer's state."""
        return Tally(shape)
