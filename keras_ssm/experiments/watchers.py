"""The user's callbacks, for a run whose epochs are separate calls of `fit`."""

import copy
import uuid
from typing import Any

import keras
import numpy as np

from keras_ssm import checks
from keras_ssm.experiments.task import Callbacks


def fresh(callbacks: Callbacks) -> list[keras.callbacks.Callback]:
    """Return callbacks that no earlier run has left its state in."""
    found = callbacks() if callable(callbacks) else callbacks
    if not isinstance(found, list | tuple) or not all(
        isinstance(x, keras.callbacks.Callback) for x in found
    ):
        checks.refuse("callbacks", found, "a list of callbacks, or a function that returns one")
    if callable(callbacks):
        return list(found)
    if any(x.model is not None for x in found):
        raise ValueError("A callback has already been used in `fit`. Give new ones.")
    try:
        return copy.deepcopy(list(found))
    except TypeError as error:
        raise ValueError(
            f"The callbacks cannot be copied ({error}). Give a function that returns new ones."
        ) from error


def identity(callbacks: list[keras.callbacks.Callback]) -> list[Any]:
    """Return what a record holds of callbacks. Code cannot be compared, so it never matches."""

    def describe(callback: keras.callbacks.Callback) -> Any:
        values = {k: v for k, v in vars(callback).items() if not k.startswith("_")}
        values = {k: v for k, v in values.items() if not isinstance(v, np.ufunc)}
        simple = all(isinstance(v, bool | int | float | str | None) for v in values.values())
        known = type(callback).__name__ in ("EarlyStopping", "ReduceLROnPlateau", "TerminateOnNaN")
        if simple and known and type(callback).__module__.startswith("keras."):
            return {"class": type(callback).__name__} | {k: str(v) for k, v in values.items()}
        return {"class": type(callback).__name__, "once": uuid.uuid4().hex}

    return list(map(describe, callbacks))


class BatchRelay(keras.callbacks.Callback):
    """Passes on the batches of one `fit`, and none of its other events."""

    def __init__(self, callbacks: list[keras.callbacks.Callback]) -> None:
        super().__init__()
        self._callbacks = callbacks

    def on_train_batch_begin(self, batch: int, logs: Any = None) -> None:
        for callback in self._callbacks:
            callback.on_train_batch_begin(batch, logs=logs)

    def on_train_batch_end(self, batch: int, logs: Any = None) -> None:
        for callback in self._callbacks:
            callback.on_train_batch_end(batch, logs=logs)
