"""The model, the loss and the metric for `keras-ssm compare --model`."""

import dataclasses
import functools
import zipfile
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any, NamedTuple

import keras
import numpy as np

from keras_ssm.experiments import limits
from keras_ssm.experiments.data import Data, Split, npz
from keras_ssm.experiments.models import networks


class Choice(NamedTuple):
    """What to train on the data, and what to tell the user of that."""

    build: Callable[[], keras.Model]
    data: Data
    loss: keras.Loss
    metric: Any
    note: str


class RelativeSquaredError(keras.Loss):
    """The mean squared error in deviations of each target, so that their unit cannot matter."""

    def __init__(self, deviation: list[float], **kwargs: Any) -> None:
        super().__init__(**kwargs)
        self.deviation = deviation

    def call(self, y_true: Any, y_pred: Any) -> Any:
        errors = (y_true - y_pred) / keras.ops.convert_to_tensor(self.deviation)
        return keras.ops.mean(keras.ops.square(errors), axis=-1)

    def get_config(self) -> dict[str, Any]:
        return super().get_config() | {"deviation": self.deviation}


def choose(name: str | None, data: Data, pixels_given: bool) -> Choice:
    """Return the choice for a built-in name, a .keras file, or None for what suits the data."""
    shape = data.train.x.shape[1:]
    name = name or _default(shape)
    if name.endswith(".keras"):
        build = functools.partial(_load, name, shape)
        model = build()
        scalers = (keras.layers.Rescaling, keras.layers.Normalization)
        if not pixels_given and any(isinstance(layer, scalers) for layer in _layers(model)):
            raise ValueError(f"{name} scales its own input, so say with --pixels what it expects.")
        outputs = model(data.prepare(data.train.x[:8]))
        if keras.tree.is_nested(outputs):
            raise ValueError(f"{name} has several outputs. Call `keras_ssm.compare` from Python.")
        outputs = keras.ops.convert_to_numpy(outputs)
    else:
        units = data.classes or data.train.y.shape[1]
        build = functools.partial(networks.by_name(name), shape, units)
        model = outputs = None
    if data.classes:
        loss = networks.LOGITS
        if model:
            data, loss = _for_classes(name, model, outputs, data)
        note = f"The model is {name}, with cross-entropy. The score is the accuracy."
        return Choice(build, data, loss, "accuracy", note)
    y = data.train.y
    deviation = [x or 1.0 for x in y.std(0, "float64").tolist()]
    if not model:
        scale = functools.partial(keras.layers.Rescaling, deviation, y.mean(0, "float64").tolist())
        build = functools.partial(_in_units, build, scale)
    elif data.origin is not None:
        raise ValueError(
            f"{name} answers in float32, which cannot tell targets near {data.origin.max():g} "
            "apart. Subtract that from them, or use a built-in model."
        )
    elif outputs.shape[1:] != y.shape[1:]:
        raise ValueError(f"{name} outputs {outputs.shape[1:]}, but the targets are {y.shape[1:]}.")
    note = f"The model is {name}. The score is the root mean squared error, in the target's unit."
    metric = keras.metrics.RootMeanSquaredError("rmse")
    return Choice(build, data, RelativeSquaredError(deviation), metric, note)


def try_size(name: str | None, side: int) -> None:
    """Refuse a size of images that a built-in model cannot take, before any image is decoded."""
    shape = (limits.count("image_size", side), side, 1)
    if not (name := name or _default(shape)).endswith(".keras"):
        networks.by_name(name)(shape, 2)


def _default(shape: tuple[int, ...]) -> str:
    return "lenet" if len(shape) == 3 and min(shape[:2]) >= 12 else "mlp"


def _in_units(build: Callable[[], keras.Model], scale: Callable[..., keras.Layer]) -> keras.Model:
    """Return a model that learns standardised targets, and answers in their own units."""
    model = build()
    return keras.Model(model.input, scale(dtype="float32")(model.output), name=model.name)


def _for_classes(
    name: str, model: keras.Model, outputs: np.ndarray, data: Data
) -> tuple[Data, keras.Loss]:
    """Return the data as a model file numbers the classes, and the loss for what it outputs."""
    classes, labels = data.classes or 0, np.asarray(data.labels)
    if outputs.shape[1:] == (1,) and classes == 2:
        if getattr(model.layers[-1], "activation", None) is not keras.activations.sigmoid:
            raise ValueError(f"{name} has one output, which needs a sigmoid activation.")
        return data, keras.losses.BinaryCrossentropy()
    if outputs.ndim != 2 or outputs.shape[1] < classes:
        raise ValueError(f"{name} outputs {outputs.shape[1:]}, but there are {classes} classes.")
    if labels.dtype.kind == "f" and np.isin(labels, range(outputs.shape[1])).all():
        # It has an output for each label as stored, and may have learnt what they mean.
        stored = labels.astype("int32")
        train, test = (Split(x.x, stored[x.y]) for x in (data.train, data.test))
        data = dataclasses.replace(data, train=train, test=test, classes=int(stored[-1]) + 1)
    probabilities = (outputs >= 0).all() and np.allclose(outputs.sum(axis=1), 1, atol=1e-2)
    return data, keras.losses.SparseCategoricalCrossentropy(from_logits=not probabilities)


def _load(path: str, shape: tuple[int, ...]) -> keras.Model:
    if not Path(path).is_file():
        raise ValueError(f"The model file {path} does not exist.")
    with npz.archive(Path(path), ".keras", "Use a smaller model.") as file:
        if file.testzip() or "config.json" not in file.namelist():
            raise zipfile.BadZipFile("it is damaged, or not of Keras 3")
    try:
        model = keras.models.load_model(path, compile=False)
    except (TypeError, KeyError, OSError, ValueError) as error:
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
        raise ValueError(
            f"{path} takes examples of shape {wanted[1:]}, but the data has {shape}. "
            "--image-size resizes the images of a folder."
        )
    return model


def _layers(model: keras.Model) -> Iterator[keras.Layer]:
    for layer in model.layers:
        yield from _layers(layer) if isinstance(layer, keras.Model) else [layer]
