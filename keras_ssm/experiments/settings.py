"""All that decides the result of a run, in a form that is the same in every process."""

import hashlib
import json
from collections.abc import Iterator
from typing import Any

import keras
import numpy as np

from keras_ssm.compat import copying
from keras_ssm.compat.wrappers import unwrap
from keras_ssm.experiments import records
from keras_ssm.experiments.data.feeds import SAMPLE
from keras_ssm.experiments.task import Compiled, Task, tensors


def of_run(task: Task, compiled: Compiled, seed: int) -> dict[str, Any]:
    """Return the settings of a run, but for its optimizer and callbacks."""
    model, (x, y, weights) = compiled.model, tensors(task.data.sample)
    start = fingerprint(model)
    # A config cannot show that the code of a layer, loss or metric changed, but its result can.
    if task.loss is None or compiled.outputs is None:
        logs = model.evaluate(**task.data.scoring(SAMPLE), verbose=0, return_dict=True)
        first = {"first_loss": task.loss_and_score(compiled, logs)[0]}
    else:
        first = {"first_loss": model.compute_loss(x, y, compiled.outputs, weights)}
    if any(map(callable, keras.tree.flatten(task.metric))) and compiled.outputs is not None:
        logs = model.compute_metrics(x, y, compiled.outputs, weights)
        first["first_score"] = task.loss_and_score(compiled, logs)[1]
    classes = {str(label): weight for label, weight in (task.class_weight or {}).items()}
    optional = {
        "loss_weights": task.loss_weights,
        "class_weight": classes,
        "validation": task.validation and task.validation.identity,
    }
    return {
        "model": start
        | {k: f"{float(keras.ops.convert_to_numpy(v)):.3g}" for k, v in first.items()},
        "data": task.data.identity,
        "loss": plain(task.loss),
        "metric": plain(task.metric),
        "epochs": task.epochs,
        "batch_size": task.data.batch_size,
        "mixed_precision": task.mixed_precision,
        "backend": keras.config.backend(),
        "seed": seed,
    } | {name: plain(value) for name, value in optional.items() if value}


def of_optimizer(optimizer: keras.Optimizer) -> dict[str, Any]:
    """Return an optimizer's config, with the exclusions that Keras's own leave out of it."""
    excluded = [copying.excluded_names(x) for x in copying.parts(optimizer)]
    return plain(optimizer) | ({"no_weight_decay": excluded} if any(excluded) else {})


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
    """Return a config without the names and ids that differ from one process to the next.

    An optimizer's also has `rule_versions`, since a config cannot show that a rule's steps changed.
    """

    def describe(x: Any) -> Any:
        if hasattr(x, "get_config"):
            return {"class": type(x).__name__, **x.get_config(), "rule_versions": _versions(x)}
        return x.tolist() if hasattr(x, "tolist") else getattr(x, "__name__", type(x).__name__)

    def clean(entry: dict[str, Any]) -> dict[str, Any]:
        dropped = ("name", "shared_object_id", "module", "registered_name", "code")
        return {key: x for key, x in entry.items() if key not in dropped and x is not None}

    return json.loads(json.dumps(value, default=describe), object_hook=clean)


def _versions(optimizer: Any) -> dict[str, int] | None:
    """Return the `version` of each rule that is past its first, or None."""
    parts = unwrap(optimizer) if isinstance(optimizer, keras.Optimizer) else []
    rules = [getattr(x, role, None) for x in parts for role in ("first", "second", "switch")]
    versions = {type(rule).__name__: getattr(rule, "version", 1) for rule in rules}
    return {name: version for name, version in versions.items() if version > 1} or None


def portable(variable: keras.Variable) -> np.ndarray:
    """Return a copy of the value, in a type that NumPy can store."""
    value = np.array(keras.ops.convert_to_numpy(variable))
    return value.astype("float32") if variable.dtype == "bfloat16" else value
