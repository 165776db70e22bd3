"""The name of a metric, and whether more of it is better."""

import re
from collections.abc import Mapping
from typing import Any

import keras

from keras_ssm import checks

_HIGHER = re.compile(
    r"accuracy|precision|recall|sensitivity|specificity|^true|similarity|correlation|iou$"
    r"|(^|_)(acc|auc)$|^(f1|f_?beta|r2)_?score$"
)
_LOWER = re.compile(
    r"loss$|error$|entropy|hinge|divergence|poisson|huber|log_?cosh|^false"
    r"|(^|_)(r?mse|mae|mape|msle|b?ce|kld)$"
)


def describe(metric: Any, higher_is_better: bool | None) -> tuple[str, bool]:
    """Return the score's name and direction, for the arguments of `compare`."""
    if metric is None:
        return "loss", bool(higher_is_better)
    if isinstance(metric, list | tuple) or (isinstance(metric, Mapping) and len(metric) != 1):
        checks.refuse("metric", metric, "one metric")
    if isinstance(metric, Mapping):
        ((output, metric),) = metric.items()
        name, higher = describe(metric, higher_is_better)
        return f"{output} {name}", higher
    name = metric if isinstance(metric, str) else getattr(metric, "name", None) or metric.__name__
    if higher_is_better is None and (higher_is_better := _direction(metric)) is None:
        checks.refuse("higher_is_better", None, f"True or False for the metric {name!r}")
    return name, higher_is_better


def _direction(metric: Any) -> bool | None:
    """Tell it for Keras's own metrics and losses, and for names that leave no doubt."""
    if not isinstance(metric, str):
        kind = metric if hasattr(metric, "__name__") else type(metric)
        if getattr(keras.losses, name := kind.__name__, None) is kind:
            return False
        if getattr(keras.metrics, name, None) is not kind:
            return None
        metric = name
    higher, lower = (bool(words.search(metric.lower())) for words in (_HIGHER, _LOWER))
    return None if higher == lower else higher
