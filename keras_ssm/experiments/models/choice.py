"""The model and the loss for `keras-ssm compare --model`."""

import functools
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

import keras
import numpy as np

from keras_ssm.experiments.data import Data
from keras_ssm.experiments.models import networks


def choose(name: str, data: Data, pixels_given: bool) -> tuple[Callable[[], keras.Model], Any]:
    """Return a builder and a loss for a built-in name or a .keras file."""
    shape, classes = data.train.x.shape[1:], int(data.classes or 0)
    if not name.endswith(".keras"):
        return functools.partial(networks.by_name(name), shape, classes), networks.LOGITS
    if not Path(name).is_file():
        raise ValueError(f"The model file {name} does not exist.")
    build = functools.partial(_load, name, shape)
    model = build()
    scalers = (keras.layers.Rescaling, keras.layers.Normalization)
    if not pixels_given and any(isinstance(layer, scalers) for layer in _layers(model)):
        raise ValueError(f"{name} scales its own input, so say with --pixels what it expects.")
    outputs = keras.ops.convert_to_numpy(model(data.prepare(data.train.x[:8])))
    if outputs.shape[1:] == (1,) and classes == 2:
        if getattr(model.layers[-1], "activation", None) is not keras.activations.sigmoid:
            raise ValueError(f"{name} has one output, which needs a sigmoid activation.")
        return build, keras.losses.BinaryCrossentropy()
    if outputs.ndim != 2 or outputs.shape[1] < classes:
        raise ValueError(f"{name} outputs {outputs.shape[1:]}, but there are {classes} classes.")
    probabilities = (outputs >= 0).all() and np.allclose(outputs.sum(axis=1), 1, atol=1e-2)
    return build, keras.losses.SparseCategoricalCrossentropy(from_logits=not probabilities)


def _load(path: str, shape: tuple[int, ...]) -> keras.Model:
    try:
        model = keras.models.load_model(path, compile=False)
    except (TypeError, KeyError, OSError) as error:
        raise ValueError(
            f"{path} cannot be loaded. If it has layers of your own, call `keras_ssm.compare` "
            f"from Python. Keras says: {str(error)[:300]}"
        ) from error
    if not isinstance(wanted := getattr(model, "input_shape", (None, *shape)), tuple):
        raise ValueError(f"{path} has several inputs. Call `keras_ssm.compare` from Python.")
    if wanted[1:] == shape[:-1] and shape[-1] == 1:  # It takes grey images without a channel axis.
        return keras.Sequential([keras.Input(shape), keras.layers.Reshape(shape[:-1]), model])
    if len(wanted) != len(shape) + 1 or any(
        side not in (None, given) for side, given in zip(wanted[1:], shape, strict=True)
    ):
        raise ValueError(f"{path} takes examples of shape {wanted[1:]}, but the data has {shape}.")
    return model


def _layers(model: keras.Model) -> Iterator[keras.Layer]:
    for layer in model.layers:
        yield from _layers(layer) if isinstance(layer, keras.Model) else [layer]
