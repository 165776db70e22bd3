"""Keras's `LossScaleOptimizer` and `MultiOptimizer`, made safe for the optimizers inside them.

Under `mixed_float16`, `compile` wraps the optimizer unasked, and a wrapped optimizer cannot reach
its wrapper.
"""

import warnings
import weakref
from typing import Any

import keras
import numpy as np

from keras_ssm.backends import ActiveRunner, storage
from keras_ssm.compat.model_patches import introduce, owner_of
from keras_ssm.compat.patching import MULTI, LossScale, Method, ours, patch, unwrap
from keras_ssm.engine import Composed
from keras_ssm.engine.settings import is_setting

_PREFIX = "wrapper:"
# The loaded entries of wrappers that are not built yet.
_waiting: weakref.WeakKeyDictionary[keras.Optimizer, dict[str, np.ndarray]]
_waiting = weakref.WeakKeyDictionary()
# Every optimizer has these, and a wrapper never reads its own.
_UNUSED = {"ema_momentum": 0.99} | dict.fromkeys(
    ("weight_decay", "clipnorm", "clipvalue", "global_clipnorm", "ema_overwrite_frequency")
)


@patch(LossScale, "check_finite", ours)
def _check_finite(original: Method, wrapper: keras.Optimizer, grads: list[Any]) -> Any:
    """Ask every replica. Keras asks the first, so an overflow on another reaches the weights."""
    return ActiveRunner.on_all_replicas(original(grads))


# State


def _own_variables(wrapper: keras.Optimizer) -> dict[int, keras.Variable]:
    """Return the variables that are not our optimizers', by position."""
    kept = {id(variable) for optimizer in ours(wrapper) for variable in optimizer.variables}
    return {i: x for i, x in enumerate(wrapper.variables) if id(x) not in kept}


def _by_name(wrapper: keras.Optimizer) -> dict[str, keras.Variable]:
    """Return the wrapper's own variables. Each optimizer inside it saves itself afterwards."""
    inner = {id(variable) for optimizer in unwrap(wrapper) for variable in optimizer.variables}
    named: dict[str, keras.Variable] = {}
    for variable in wrapper.variables:
        if id(variable) not in inner:
            named[f"{_PREFIX}{len(named)}"] = variable
    return named


def _save(original: Method, wrapper: keras.Optimizer, store: Any) -> None:
    waiting = {k: x for k, x in _waiting.get(wrapper, {}).items() if k.startswith(_PREFIX)}
    for name, value in (_by_name(wrapper) | waiting).items():
        store[name] = storage.read(value)
    if isinstance(inner := getattr(wrapper, "inner_optimizer", None), Composed):
        inner.save_own_variables(store)  # Where it is found by a model without loss scaling.


def _load(original: Method, wrapper: keras.Optimizer, store: Any) -> None:
    """Load all but our state, which Keras would fill by position. Ours loads itself right after."""
    names = list(store.keys())
    unbuilt = names and not wrapper.built and isinstance(wrapper, MULTI)
    if unbuilt and (weights := owner_of(wrapper).to_train()):
        wrapper.build(weights)  # Only then does it know its optimizers, if its map is a function.
    if not ours(wrapper):
        return original(store)
    own = [name for name in names if name.isdecimal() or name.startswith(_PREFIX)]
    inner = getattr(wrapper, "inner_optimizer", None)
    if names and not own and isinstance(inner, Composed):
        inner.load_from_wrapper(store)
    _waiting[wrapper] = {name: np.asarray(store[name]) for name in own}
    _take_up(wrapper)


def _take_up(wrapper: keras.Optimizer) -> None:
    """Restore what was loaded, such as the loss scale. Keras drops it before `build`."""
    if not wrapper.built:
        return
    values, variables = _waiting.pop(wrapper, {}), _by_name(wrapper)
    if "0" in values:  # Formats 1 and 2 have all variables by position.
        fits = len(values) == len(wrapper.variables)
        variables = {str(i): x for i, x in _own_variables(wrapper).items() if fits}
    for name, variable in variables.items():
        if name in values and values[name].shape == tuple(variable.shape):
            storage.restore(variable, values[name])


def _build(original: Method, wrapper: keras.Optimizer, var_list: list[Any]) -> None:
    if not ours(wrapper) and not isinstance(wrapper, MULTI):
        return original(var_list)
    with storage.creating():  # Some Keras cannot create them while it traces a mirrored step.
        original(var_list)
    if ours(wrapper):
        introduce(wrapper, owner_of(wrapper))
        _take_up(wrapper)
        for name, value in vars(wrapper).items() if isinstance(wrapper, MULTI) else ():
            if is_setting(name) and value and value != _UNUSED.get(name):
                _refuse_on_multi(name)


@patch(keras.Optimizer, "load_own_variables")
def _load_into_keras(original: Method, optimizer: keras.Optimizer, store: Any) -> None:
    """Keras's own optimizers would look for numbered entries in our state, and fail the load."""
    if not any(name == "format" or name.startswith(_PREFIX) for name in store.keys()):  # noqa: SIM118
        return original(store)
    message = f"Optimizer '{optimizer.name}' keeps its own state. The file has that of keras_ssm."
    warnings.warn(message, stacklevel=2)


# Settings


def _refuse_on_multi(name: str) -> None:
    raise AttributeError(f"Use `{name}` on one of `optimizer.optimizers`.")


def _set(original: Method, wrapper: keras.Optimizer, name: str, value: Any) -> None:
    """Pass a setting on. Keras makes an attribute of it that nothing reads."""
    inner, multi = ours(wrapper), isinstance(wrapper, MULTI)
    if name == "loss_scale_factor" and multi:
        for optimizer in inner:  # One may refuse, and the wrapper's must then stay too.
            optimizer.loss_scale_factor = value
    elif name == "loss_scale_factor" and value is not None:
        raise AttributeError("`loss_scale_factor` cannot be set, because the scale is dynamic.")
    elif name in ("initial_scale", "dynamic_growth_steps") and wrapper.built:
        raise AttributeError(f"`{name}` can no longer change, because the optimizer is built.")
    elif is_setting(name) or any(optimizer.has_setting(name) for optimizer in inner):
        return _refuse_on_multi(name) if multi else setattr(wrapper.inner_optimizer, name, value)
    original(name, value)


def _get(wrapper: keras.Optimizer, name: str) -> Any:
    if not name.startswith("_") and any(x.has_setting(name) for x in ours(wrapper)):
        if isinstance(wrapper, MULTI):
            _refuse_on_multi(name)
        return getattr(wrapper.inner_optimizer, name)
    raise AttributeError(f"'{type(wrapper).__name__}' object has no attribute '{name}'")


def _shown(name: str) -> property:
    """Read a base setting from our optimizer, where the wrapper has a blank of its own."""

    def read(wrapper: keras.Optimizer) -> Any:
        if isinstance(inner := vars(wrapper).get("inner_optimizer"), Composed):
            return getattr(inner, name)
        return vars(wrapper).get(name, _UNUSED[name])

    return property(read, lambda wrapper, value: vars(wrapper).update({name: value}))


def _exclude(original: Method, wrapper: keras.Optimizer, *args: Any, **kwargs: Any) -> None:
    for optimizer in unwrap(wrapper):
        optimizer.exclude_from_weight_decay(*args, **kwargs)


for _kind in (LossScale, *MULTI):
    patch(_kind, "build")(_build)
    patch(_kind, "load_own_variables")(_load)
    patch(_kind, "save_own_variables", ours)(_save)
    patch(_kind, "__setattr__", ours)(_set)
    patch(_kind, "exclude_from_weight_decay", ours)(_exclude)
    _kind.__getattr__ = _get
for _name in _UNUSED:
    setattr(LossScale, _name, _shown(_name))
