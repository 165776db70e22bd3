"""All that differs by backend. Only the package of the active backend is imported.

`arrays` has the operations that rules use, a `Runner` takes one optimizer's steps, and `storage`
creates and sets variables.
"""

import importlib

import keras

from keras_ssm.backends.base.arrays import Arrays
from keras_ssm.backends.base.runner import Runner
from keras_ssm.backends.base.storage import Storage
from keras_ssm.backends.base.types import Tensor, Variable, is_trained, path_of, wide

_NAME = keras.config.backend()
if _NAME not in ("tensorflow", "jax", "torch"):
    raise ImportError(
        "keras_ssm needs the tensorflow, jax or torch backend of Keras. "
        f"Received: KERAS_BACKEND={_NAME}"
    )
_active = importlib.import_module(f"{__name__}.{_NAME}")
arrays: Arrays = _active.ARRAYS
storage: Storage = _active.STORAGE
ActiveRunner: type[Runner] = _active.RUNNER

__all__ = [
    "ActiveRunner",
    "Tensor",
    "Variable",
    "arrays",
    "is_trained",
    "path_of",
    "storage",
    "wide",
]
