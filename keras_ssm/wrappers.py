"""Keras's `LossScaleOptimizer` and `MultiOptimizer`, made safe for the optimizers inside them.

Under `mixed_float16`, `compile` wraps the optimizer unasked, and a wrapped optimizer cannot reach
its wrapper. So importing this module patches the two classes. Around optimizers that are not ours,
each patch does what Keras does.
"""

import functools
import weakref
from collections.abc import Callable
from typing import Any

import keras
from keras.optimizers import LossScaleOptimizer, MultiOptimizer

from keras_ssm import internals
from keras_ssm.backends import backend
from keras_ssm.rules.base import LIVE_SETTINGS

Method = Callable[[Any, Any], Any]

# Loaded values of wrappers that are not built yet.
_waiting: weakref.WeakKeyDictionary[keras.Optimizer, dict[str, Any]] = weakref.WeakKeyDictionary()


def unwrap(optimizer: keras.Optimizer) -> list[keras.Optimizer]:
    """Return the optimizers that do the work."""
    if isinstance(optimizer, LossScaleOptimizer):
        return unwrap(optimizer.inner_optimizer)
    if isinstance(optimizer, MultiOptimizer):
        return list(optimizer.optimizers)
    return [optimizer]


def _ours(wrapper: keras.Optimizer) -> list[internals.Optimizer]:
    return [x for x in unwrap(wrapper) if isinstance(x, internals.Optimizer)]


def _patch(kind: type, name: str, mended: Callable[[Any, Any, Method], Any]) -> None:
    original = getattr(kind, name)

    @functools.wraps(original)
    def method(wrapper: keras.Optimizer, *args: Any, **kwargs: Any) -> Any:
        if not _ours(wrapper):
            return original(wrapper, *args, **kwargs)
        (argument,) = (*args, *kwargs.values())
        return mended(wrapper, argument, original)

    setattr(kind, name, backend.plain(method))


def _check_finite(wrapper: keras.Optimizer, grads: list[Any], original: Method) -> Any:
    """Ask every replica. Keras asks the first, so an overflow on another reaches the weights."""
    return backend.on_all_replicas(original(wrapper, grads))


def _load(wrapper: keras.Optimizer, store: Any, original: Method) -> None:
    """Load all but our state, which Keras would fill by position. Ours loads itself right after."""
    values = {name: store[name] for name in store.keys()}  # noqa: SIM118 (not iterable)
    for optimizer in _ours(wrapper):
        optimizer._state_is_due = bool(values)
    if values and not wrapper.built:
        _waiting[wrapper] = values
    elif len(values) != len(wrapper.variables):
        original(wrapper, values)  # It loads nothing, and warns.
    else:
        kept = {id(variable) for optimizer in _ours(wrapper) for variable in optimizer.variables}
        for i, variable in enumerate(wrapper.variables):
            if id(variable) not in kept:
                backend.restore(variable, values[str(i)])


def _build(wrapper: keras.Optimizer, variables: list[Any], original: Method) -> None:
    """Take up state that was loaded earlier, such as the loss scale. Keras drops it."""
    with backend.creating():  # Keras 3.15 cannot create them while it traces a mirrored step.
        original(wrapper, variables)
    if wrapper in _waiting:
        wrapper.load_own_variables(_waiting.pop(wrapper))


def _setting(name: str) -> property:
    """Pass a live setting on. Without this, writing it makes an attribute that nothing reads."""

    def target(wrapper: keras.Optimizer) -> keras.Optimizer | None:
        if _ours(wrapper) and isinstance(wrapper, MultiOptimizer):
            raise AttributeError(f"Use `{name}` on one of `optimizer.optimizers`.")
        return wrapper.inner_optimizer if _ours(wrapper) else None

    def read(wrapper: keras.Optimizer) -> Any:
        if inner := target(wrapper):
            return getattr(inner, name)
        if name not in vars(wrapper):
            raise AttributeError(f"'{type(wrapper).__name__}' object has no attribute '{name}'")
        return vars(wrapper)[name]

    def write(wrapper: keras.Optimizer, value: Any) -> None:
        if inner := target(wrapper):
            setattr(inner, name, value)
        else:
            vars(wrapper)[name] = value

    return property(read, write)


_patch(LossScaleOptimizer, "check_finite", _check_finite)
for _kind in (LossScaleOptimizer, MultiOptimizer):
    _patch(_kind, "load_own_variables", _load)
    _patch(_kind, "build", _build)
    for _name in LIVE_SETTINGS:
        setattr(_kind, _name, _setting(_name))
