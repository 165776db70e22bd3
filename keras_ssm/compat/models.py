"""The models that hold an optimizer. Keras hands it only their trainable weights."""

import weakref
from typing import Any

import keras

from keras_ssm.compat import wrappers

# By `id`, since a user's class may define `__eq__`.
holding = weakref.WeakValueDictionary[int, keras.Model]()
without_xla = weakref.WeakValueDictionary[int, keras.Model]()


def held_by(model: Any) -> list[Any]:
    """Return the optimizers that are attributes of a model, and all that they wrap."""
    direct = [x for x in list(vars(model).values()) if isinstance(x, keras.Optimizer)]
    return [inner for optimizer in direct for inner in wrappers.within(optimizer)]


def holders(optimizer: keras.Optimizer) -> list[keras.Model]:
    """Return the models that hold an optimizer, in the order in which they first held any."""
    alive = [model for reference in holding.valuerefs() if (model := reference()) is not None]
    return [model for model in alive if any(x is optimizer for x in held_by(model))]


def forbids_xla(model: keras.Model) -> bool:
    """Whether the user gave the model `jit_compile=False`."""
    return id(model) in without_xla


def build_for_model(optimizer: keras.Optimizer) -> None:
    """Build an optimizer as `fit` would, if it is that of exactly one built model."""
    compiled = [x for x in holders(optimizer) if getattr(x, "optimizer", None) is optimizer]
    if len(compiled) == 1 and compiled[0].built and (weights := compiled[0].trainable_variables):
        optimizer.build(weights)
