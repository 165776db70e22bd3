"""The attributes of Keras's classes that change once one of our optimizers exists.

Each hook gets Keras's method first. Around an object that holds nothing of ours, it only calls it.
"""

import functools
import inspect
import traceback
import warnings
from collections.abc import Callable
from typing import Any

import keras

from keras_ssm.backends import ActiveRunner
from keras_ssm.compat import internals, models, wrappers
from keras_ssm.compat.wrappers import MULTI, LossScale, Methods, ours, unwrap

Method = Callable[..., Any]
_ON_TENSORFLOW = keras.config.backend() == "tensorflow"


class FirstCallback(keras.callbacks.Callback):
    """Runs before the others. A logger writes the logs as it receives them."""


@functools.cache
def install() -> None:
    """Put the hooks in place, but for any whose method this Keras lacks."""
    _hook(keras.Model, "__setattr__", _set_on_model)
    if _ON_TENSORFLOW:
        # Keras would take a `compile` on `Model` itself for the user's, and skip it on loading.
        _hook(next(x for x in keras.Model.__mro__ if "compile" in vars(x)), "compile", _compile)
    _hook(keras.Optimizer, "load_own_variables", _load)
    for kind in (LossScale, *MULTI):
        _hook(kind, "__setattr__", _set_on_wrapper)
    LossScale.__getattr__ = _get_from_wrapper
    _hook(keras.callbacks.CallbackList, "set_model", _arrange_callbacks)
    _hook(keras.callbacks.SwapEMAWeights, "set_model", _swap_exactly)


def _hook(kind: Any, name: str, around: Method) -> None:
    if not hasattr(kind, name):
        return
    own = vars(kind).get(name)

    @functools.wraps(getattr(kind, name))
    def method(self: Any, /, *args: Any, **kwargs: Any) -> Any:
        original = own.__get__(self) if own else getattr(super(kind, self), name)
        return around(original, self, *args, **kwargs)

    setattr(kind, name, ActiveRunner.plain(method))


def _may_hold_ours(optimizer: Any) -> bool:
    return bool(ours(optimizer)) or not unwrap(optimizer)


# Models


def _set_on_model(original: Method, model: keras.Model, name: str, value: Any) -> None:
    original(name, value)
    if isinstance(value, keras.Optimizer) and _may_hold_ours(value):
        models.holding[id(model)] = model
    elif name == "jit_compile" and _ON_TENSORFLOW:
        _note_xla(model, value is False)


def _compile(original: Method, model: keras.Model, /, *args: Any, **kwargs: Any) -> Any:
    """Tell the user's `jit_compile=False` from the False that Keras makes of "auto".

    A file holds the latter too, so there only the optimizer's own config counts.
    """
    result = original(*args, **kwargs)
    given = inspect.signature(original).bind(*args, **kwargs).arguments.get("jit_compile")
    callers = (frame.f_code.co_name for frame, _ in traceback.walk_stack(inspect.currentframe()))
    _note_xla(model, given is False and "compile_from_config" not in callers)
    return result


def _note_xla(model: keras.Model, forbidden: bool) -> None:
    models.without_xla.pop(id(model), None)
    if forbidden:
        models.without_xla[id(model)] = model


# Optimizers


def _load(original: Method, optimizer: keras.Optimizer, store: Any) -> None:
    """Keras's own optimizers would look for numbered entries in our state, and fail the load."""
    if not any(x == "format" or x.startswith(wrappers.PREFIX) for x in store.keys()):  # noqa: SIM118
        return original(store)
    if not optimizer.built and not unwrap(optimizer):
        models.build_for_model(optimizer)
    if ours(optimizer):
        return Methods.of(optimizer).load_own_variables(store)
    message = f"Optimizer '{optimizer.name}' keeps its own state. The file has that of keras_ssm."
    warnings.warn(message, stacklevel=2)


def _set_on_wrapper(original: Method, wrapper: keras.Optimizer, name: str, value: Any) -> None:
    if not (ours(wrapper) and wrappers.passes_on(wrapper, name, value)):
        original(name, value)
    if ours(wrapper):
        methods = Methods.of(wrapper)
        if name == "built" and value:
            methods.finish_building()


def _get_from_wrapper(wrapper: keras.Optimizer, name: str) -> Any:
    inner = vars(wrapper).get("inner_optimizer")
    if isinstance(inner, internals.Optimizer) and inner.answers_for(name):
        return getattr(inner, name)
    return wrapper.__getattribute__(name)  # Fails again, with Keras's own error.


# Callbacks


class _LoadCheck(keras.callbacks.Callback):
    """Raises ahead of the step. On JAX, an error inside it would cost the model its weights."""

    def on_epoch_begin(self, epoch: int, logs: Any = None) -> None:
        for optimizer in models.held_by(self.model):
            if isinstance(optimizer, internals.Optimizer):
                optimizer.check_loaded()


def _arrange_callbacks(original: Method, container: Any, model: keras.Model) -> None:
    if id(model) in models.holding and any(map(ours, models.held_by(model))):
        callbacks = [x for x in container.callbacks if not isinstance(x, _LoadCheck)]
        container.callbacks = [*callbacks, _LoadCheck()]
    if any(isinstance(x, FirstCallback) for x in container.callbacks):
        container.callbacks.sort(key=lambda x: not isinstance(x, FirstCallback))
    original(model)


def _swap_exactly(original: Method, callback: Any, model: keras.Model) -> None:
    """Keras swaps by adding and subtracting, which rounds, and needs averages of the same dtype."""
    original(model)

    def swap(name: str, optimizer: Any) -> None:
        if isinstance(optimizer, internals.Optimizer):
            return optimizer.swap_averages(keep_weights=name in internals.EMA_FINALIZERS)
        return getattr(type(callback), name)(callback, optimizer)

    if _may_hold_ours(getattr(model, "optimizer", None)):
        for name in (*internals.EMA_SWAPS, *internals.EMA_FINALIZERS):
            setattr(callback, name, functools.partial(swap, name))
