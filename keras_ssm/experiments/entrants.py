"""Optimizers by the names that the commands take, such as `ssm:threshold=10` or `keras.adamw`."""

import inspect
from collections.abc import Sequence
from typing import Any

import keras

from keras_ssm import optimizers
from keras_ssm.engine import Composed

_OURS: dict[str, Any] = {
    name.lower(): kind
    for name, kind in vars(optimizers).items()
    if inspect.isclass(kind) and issubclass(kind, Composed) and kind is not Composed
    if not name.startswith("_")
}
_KERAS = {
    name.lower(): kind
    for name, kind in vars(keras.optimizers).items()
    if inspect.isclass(kind) and issubclass(kind, keras.Optimizer)
    if not name.endswith("Optimizer")
}


def parse(text: str) -> tuple[str, keras.Optimizer]:
    """Return the label and the optimizer for `NAME` or `NAME:argument=value,argument=value`."""
    name, _, tail = text.partition(":")
    key = name.lower().removeprefix("keras.")
    if name.lower() in _OURS:
        label, kind = _OURS[key].__name__, _OURS[key]
    elif key in _KERAS:
        label, kind = f"keras.{_KERAS[key].__name__}", _KERAS[key]
    else:
        known = ", ".join([*_OURS, *(f"keras.{x}" for x in _KERAS)])
        raise ValueError(f"There is no optimizer {name!r}. Choose from: {known}.")
    pairs = [part.partition("=") for part in tail.split(",")] if tail else []
    if not all(argument and value for argument, _, value in pairs):
        raise ValueError(f"Write settings as NAME:argument=value,argument=value. Received: {text}")
    try:
        optimizer = kind(**{argument.strip(): _value(value) for argument, _, value in pairs})
    except TypeError as error:
        raise ValueError(f"A setting in {text!r} has the wrong type: {error}") from error
    return f"{label}:{tail}" if tail else label, optimizer


def parse_all(texts: Sequence[str]) -> dict[str, keras.Optimizer]:
    """Return the optimizers by label."""
    return dict(map(parse, texts))


def at_rate(optimizer: keras.Optimizer, rate: float) -> keras.Optimizer:
    """Return a fresh copy of `optimizer` with another learning rate."""
    config = optimizer.get_config()
    if not isinstance(config.get("learning_rate"), float):
        raise ValueError(f"'{optimizer.name}' has no constant learning rate to replace.")
    return type(optimizer).from_config(config | {"learning_rate": rate})


def _value(text: str) -> Any:
    words = {"true": True, "false": False, "none": None}
    try:
        number = float(text)
    except ValueError:
        return words.get(text.strip().lower(), text.strip())
    # Keras wants integers for counts, which are above 1, and floats for a rate or momentum of 1.
    return int(text) if text.strip().isdigit() and number > 1 else number
