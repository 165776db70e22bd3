"""Mends two of Keras's callback classes."""

from typing import Any

import keras

from keras_ssm.callbacks import SwitchMonitor
from keras_ssm.compat import internals
from keras_ssm.compat.patching import Method, patch
from keras_ssm.engine import Composed


@patch(keras.callbacks.CallbackList, "__init__")
def _monitors_first(original: Method, callbacks: Any, *args: Any, **kwargs: Any) -> None:
    """A logger writes the logs as it receives them, so what adds to them must come before."""
    original(*args, **kwargs)
    callbacks.callbacks.sort(key=lambda callback: not isinstance(callback, SwitchMonitor))


def _swap(original: Method, callback: Any, optimizer: keras.Optimizer) -> None:
    """Keras swaps by adding and subtracting, which rounds, and needs averages of the same dtype."""
    optimizer.swap_averages() if isinstance(optimizer, Composed) else original(optimizer)


def _finalize(original: Method, callback: Any, optimizer: keras.Optimizer) -> None:
    """End a run whose weights already hold the averages."""
    ours = isinstance(optimizer, Composed)
    optimizer.swap_averages(keep_weights=True) if ours else original(optimizer)


for _name in internals.EMA_SWAPS:
    patch(keras.callbacks.SwapEMAWeights, _name)(_swap)
for _name in internals.EMA_FINALIZERS:
    patch(keras.callbacks.SwapEMAWeights, _name)(_finalize)
