"""Tells an optimizer which model holds it, and whether the user has turned XLA off there.

Keras hands an optimizer only the trainable weights. Without the model, it could not tell two
layers of one shape apart when it loads state.
"""

import contextlib
import contextvars
import inspect
import weakref
from collections.abc import Iterator
from typing import Any

import keras

from keras_ssm.compat.patching import Method, ours, patch
from keras_ssm.engine.owner import Owner

_owners: weakref.WeakKeyDictionary[keras.Model, Owner] = weakref.WeakKeyDictionary()
_of_optimizer: weakref.WeakKeyDictionary[keras.Optimizer, Owner] = weakref.WeakKeyDictionary()
# While this holds, a `jit_compile` of False is what Keras made of "auto".
_resolving = contextvars.ContextVar("resolving", default=False)


def owner_of(optimizer: keras.Optimizer) -> Owner:
    """Return the owner of any optimizer or wrapper."""
    return _of_optimizer.get(optimizer) or Owner()


def introduce(optimizer: keras.Optimizer, owner: Owner) -> None:
    """Give an owner to an optimizer, and to those inside it."""
    _of_optimizer[optimizer] = owner
    if (inner := getattr(optimizer, "inner_optimizer", None)) is not None:
        introduce(inner, owner)
    for one in ours(optimizer):
        one.belong_to(owner)


def _owner(model: keras.Model) -> Owner:
    return _owners.get(model) or _owners.setdefault(model, Owner(model))


@patch(keras.Model, "__setattr__")
def _set(original: Method, model: keras.Model, name: str, value: Any) -> None:
    original(name, value)
    if isinstance(value, keras.Optimizer):
        introduce(value, _owner(model))
    elif name == "jit_compile" and _ON_TENSORFLOW and not _resolving.get():
        _owner(model).forbids_xla = value is False


@contextlib.contextmanager
def _keras_decides() -> Iterator[None]:
    token = _resolving.set(True)
    try:
        yield
    finally:
        _resolving.reset(token)


def _compile(original: Method, model: keras.Model, *args: Any, **kwargs: Any) -> None:
    with _keras_decides():
        original(*args, **kwargs)
    given = inspect.signature(original).bind(*args, **kwargs).arguments.get("jit_compile")
    _owner(model).forbids_xla = given is False and not _resolving.get()


def _compile_from_config(original: Method, model: keras.Model, config: Any) -> None:
    """A file does not say why `jit_compile` was False. Our optimizers' own configs do."""
    with _keras_decides():
        original(config)


_ON_TENSORFLOW = keras.config.backend() == "tensorflow"
if _ON_TENSORFLOW:
    # Keras would take a `compile` on `Model` itself for the user's, and skip it on loading.
    _trainer = next(kind for kind in keras.Model.__mro__ if "compile" in vars(kind))
    patch(_trainer, "compile")(_compile)
    patch(_trainer, "compile_from_config")(_compile_from_config)
