"""Copies of any Keras optimizer, with what its config leaves out."""

from typing import Any

import keras

from keras_ssm.compat import internals
from keras_ssm.compat.wrappers import unwrap


def parts(optimizer: keras.Optimizer) -> list[keras.Optimizer]:
    """Return those of Keras's optimizers that do the work. Ours have whole configs."""
    return [x for x in unwrap(optimizer) if not isinstance(x, internals.Optimizer)]


def rate_of(optimizer: keras.Optimizer) -> Any:
    """Return the rate as a float, or the schedule or function, or None for a wrapper."""
    if unwrap(optimizer) != [optimizer]:
        return None
    rate = internals.given_rate(optimizer)
    return rate if callable(rate) else optimizer.get_config()["learning_rate"]


def excluded_names(optimizer: keras.Optimizer) -> list[str]:
    """Return the `var_names` that one of Keras's optimizers excludes from weight decay."""
    variables, pattern = internals.decay_exclusions(optimizer)
    if variables:
        raise ValueError(
            "It excludes a `var_list` from weight decay, but each run builds new variables. "
            "Give `exclude_from_weight_decay` their `var_names`."
        )
    if pattern is None:
        return []
    # Keras joins the names in an order that differs between processes.
    grouped = any(mark in pattern.pattern for mark in "([\\")
    return [pattern.pattern] if grouped else sorted(pattern.pattern.split("|"))


def copy(optimizer: keras.Optimizer, **changes: Any) -> keras.Optimizer:
    """Return an unbuilt optimizer with the same settings, but for `changes`."""
    rate = changes.get("learning_rate", rate_of(optimizer))

    class SameSchedule:
        """A schedule has no state, and Keras could rebuild only one whose class is registered."""

        from_config = staticmethod(lambda _: rate)

    if callable(rate):
        changes["learning_rate"] = {"class_name": "SameSchedule", "config": {}}
    with keras.saving.custom_object_scope({"SameSchedule": SameSchedule}):
        fresh = type(optimizer).from_config(optimizer.get_config() | changes)
    for old, new in zip(parts(optimizer), parts(fresh), strict=True):
        if names := excluded_names(old):
            new.exclude_from_weight_decay(var_names=names)
    return fresh
