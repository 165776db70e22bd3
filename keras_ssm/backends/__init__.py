"""All that differs by backend. Only the module of the active backend is imported."""

import importlib

import keras

from keras_ssm.backends.base import Backend, Tally, Tensor, Variable, is_trained, path_of, wide

_NAME = keras.config.backend()
if _NAME not in ("tensorflow", "jax", "torch"):
    raise ImportError(
        "keras_ssm needs the tensorflow, jax or torch backend of Keras. "
        f"Received: KERAS_BACKEND={_NAME}"
    )
backend: Backend = importlib.import_module(f"{__name__}.{_NAME}").BACKEND

__all__ = ["Tally", "Tensor", "Variable", "backend", "is_trained", "path_of", "wide"]
