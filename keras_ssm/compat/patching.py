"""What the patches share."""

import functools
from collections.abc import Callable
from typing import Any

import keras

from keras_ssm.backends import ActiveRunner
from keras_ssm.engine import Composed

Method = Callable[..., Any]

LossScale = keras.optimizers.LossScaleOptimizer
# A tuple, which is empty before Keras had the class.
MULTI: tuple[Any, ...] = tuple(filter(None, [getattr(keras.optimizers, "MultiOptimizer", None)]))


def unwrap(optimizer: Any) -> list[keras.Optimizer]:
    """Return the optimizers that do the work. A wrapper under construction has none."""
    if isinstance(optimizer, LossScale):
        return unwrap(inner) if (inner := vars(optimizer).get("inner_optimizer")) else []
    if isinstance(optimizer, MULTI):
        try:
            return list(type(optimizer).optimizers.fget(optimizer))
        except AttributeError:
            return []
    return [optimizer]


def ours(optimizer: Any) -> list[Composed]:
    """Return those of them that are ours."""
    return [x for x in unwrap(optimizer) if isinstance(x, Composed)]


def patch(kind: Any, name: str, applies: Method = lambda *_: True) -> Callable[[Method], Method]:
    """Replace a method where `applies(self)`. The new one gets the old one first."""

    def install(mended: Method) -> Method:
        own = vars(kind).get(name)

        @functools.wraps(getattr(kind, name))
        def method(self: Any, *args: Any, **kwargs: Any) -> Any:
            original = own.__get__(self) if own else getattr(super(kind, self), name)
            if applies(self):
                return mended(original, self, *args, **kwargs)
            return original(*args, **kwargs)

        setattr(kind, name, ActiveRunner.plain(method))
        return mended

    return install
