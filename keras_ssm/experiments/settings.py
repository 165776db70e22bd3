"""All that decides the result of a run, in a form that is the same in every process."""

import hashlib
import json
from collections.abc import Iterator
from typing import Any

import keras
import numpy as np

from keras_ssm.experiments import records
from keras_ssm.experiments.task import Task, score_of


def of_run(
    task: Task, model: keras.Model, optimizer: keras.Optimizer, seed: int, y: Any, outputs: Any
) -> dict[str, Any]:
    # A config cannot show that the code of a layer, loss or metric changed, but its result can.
    first = {"first_loss": model.compute_loss(y=y, y_pred=outputs)}
    if callable(task.metric):
        first["first_score"] = score_of(model.compute_metrics(None, y, outputs))
    return {
        "model": {
            **fingerprint(model),
            **{name: f"{float(keras.ops.convert_to_numpy(x)):.3g}" for name, x in first.items()},
        },
        "data": {
            "train": len(task.data.train),
            "scored": len(task.data.test),
            "augment": task.data.augment,
            "digest": task.data.digest,
        },
        "optimizer": plain(optimizer),
        "loss": plain(task.loss),
        "metric": plain(task.metric),
        "epochs": task.epochs,
        "batch_size": task.batch_size,
        "mixed_precision": task.mixed_precision,
        "backend": keras.config.backend(),
        "seed": seed,
    }


def fingerprint(model: keras.Model) -> dict[str, str]:
    """Return hashes of a model's layers and of its weights."""
    weights = hashlib.sha256()
    for weight in model.weights:
        weights.update(portable(weight).tobytes())
    layers = records.digest(plain(list(_layer_configs(model))))
    return {"layers": layers, "weights": weights.hexdigest()[:12]}


def _layer_configs(model: keras.Model) -> Iterator[Any]:
    for layer in model.layers:
        if isinstance(layer, keras.Model):
            yield list(_layer_configs(layer))
            continue
        try:
            yield [type(layer).__name__, layer.get_config()]
        except NotImplementedError:  # A custom layer need not have a config.
            yield type(layer).__name__


def plain(value: Any) -> Any:
    """Return a config without the names and ids that differ from one process to the next."""

    def describe(x: Any) -> Any:
        if hasattr(x, "get_config"):
            return {"class": type(x).__name__, **x.get_config()}
        return x.tolist() if hasattr(x, "tolist") else getattr(x, "__name__", type(x).__name__)

    def clean(entry: dict[str, Any]) -> dict[str, Any]:
        dropped = ("name", "shared_object_id", "module", "registered_name", "code")
        return {key: x for key, x in entry.items() if key not in dropped and x is not None}

    return json.loads(json.dumps(value, default=describe), object_hook=clean)


def portable(variable: keras.Variable) -> np.ndarray:
    """Return a copy of the value, in a type that NumPy can store."""
    value = np.array(keras.ops.convert_to_numpy(variable))
    return value.astype("float32") if variable.dtype == "bfloat16" else value
