"""Variables on TensorFlow, where each replica may have a copy."""

import contextlib
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import numpy as np
import tensorflow as tf

from keras_ssm.backends.base.storage import Storage, Tally
from keras_ssm.backends.base.types import Tensor, Variable
from keras_ssm.backends.tensorflow.arrays import native


def copies(variable: Variable) -> Sequence[tf.Variable]:
    """Return the variable's copy on each local device."""
    found = native(variable)
    return found.values if isinstance(found, tf.distribute.DistributedValues) else [found]


class TensorFlowStorage(Storage):
    @contextlib.contextmanager
    def creating(self, beside: Variable | None = None) -> Iterator[None]:
        with contextlib.ExitStack() as scopes:
            scopes.enter_context(tf.init_scope())
            found = native(beside)
            if isinstance(found, tf.distribute.DistributedValues):
                if not tf.distribute.has_strategy():
                    scopes.enter_context(found.distribute_strategy.scope())
            elif found is not None:
                scopes.enter_context(tf.device(found.device))
            yield

    def check_placement(self, variables: Sequence[Variable]) -> None:
        if len({len(copies(variable)) for variable in variables}) > 1:
            raise ValueError(
                "The optimizer's state is not mirrored like the model's weights. Create both "
                "the model and the optimizer inside `strategy.scope()`."
            )

    def restore(self, variable: Variable, value: np.ndarray) -> None:
        with tf.init_scope():
            for copy in copies(variable):
                copy.assign(np.asarray(value, copy.dtype.as_numpy_dtype))

    def checkpoint_hook(self, save: Callable[[], str], load: Callable[[str], None]) -> Any:
        return _Hook(save, load)

    def tally(self, shape: tuple[int, int], beside: Variable) -> Tally:
        with self.creating(beside):
            return _VariableTally(shape)


class _Hook(tf.train.experimental.PythonState):
    def __init__(self, save: Callable[[], str], load: Callable[[str], None]) -> None:
        self._save, self._load = save, load

    def serialize(self) -> str:
        return self._save()

    def deserialize(self, string_value: str) -> None:
        self._load(string_value)


class _VariableTally(Tally):
    def __init__(self, shape: tuple[int, int]) -> None:
        self._variable = tf.Variable(tf.zeros(shape, "int64"), trainable=False)

    def add(self, rows: list[int], counts: Tensor) -> None:
        spread = tf.math.unsorted_segment_sum(counts, rows, self._variable.shape[0])
        self._variable.assign_add(tf.cast(spread, "int64"))

    def take(self) -> np.ndarray:
        counts = self._variable.numpy()
        self._variable.assign(np.zeros_like(counts))
        return counts
