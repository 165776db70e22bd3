"""Keras's `LossScaleOptimizer` and `MultiOptimizer`, while they hold one of our optimizers.

Under `mixed_float16`, `compile` wraps the optimizer unasked, and a wrapped optimizer cannot reach
its wrapper.
"""

from typing import Any

import keras
import numpy as np

from keras_ssm.backends import ActiveRunner, storage
from keras_ssm.compat import internals

LossScale = keras.optimizers.LossScaleOptimizer
# A tuple, which is empty before Keras had the class.
MULTI: tuple[Any, ...] = tuple(filter(None, [getattr(keras.optimizers, "MultiOptimizer", None)]))
PREFIX = "wrapper:"
# Every optimizer has these, and a wrapper never reads its own.
UNUSED = {"ema_momentum": 0.99} | dict.fromkeys(
    ("weight_decay", "clipnorm", "clipvalue", "global_clipnorm", "ema_overwrite_frequency")
)


def within(optimizer: Any) -> list[Any]:
    """Return an optimizer and all that it wraps so far."""
    if isinstance(optimizer, LossScale) and "inner_optimizer" in vars(optimizer):
        return [optimizer, *within(optimizer.inner_optimizer)]
    return [optimizer, *(internals.mapped(optimizer) if isinstance(optimizer, MULTI) else ())]


def unwrap(optimizer: Any) -> list[keras.Optimizer]:
    """Return the optimizers that do the work. A map that is a function has none until built."""
    return [x for x in within(optimizer) if not isinstance(x, (LossScale, *MULTI))]


def ours(optimizer: Any) -> list[Any]:
    """Return those of them that are ours."""
    return [x for x in within(optimizer) if isinstance(x, internals.Optimizer)]


def refuse_on_multi(name: str) -> None:
    raise AttributeError(f"Use `{name}` on one of `optimizer.optimizers`.")


def passes_on(wrapper: keras.Optimizer, name: str, value: Any) -> bool:
    """Set a setting inside the wrapper, or raise. Keras makes an attribute that nothing reads."""
    inner, multi = ours(wrapper), isinstance(wrapper, MULTI)
    if name == "loss_scale_factor" and multi:
        for optimizer in inner:  # One may refuse, and the wrapper's must then stay too.
            optimizer.loss_scale_factor = value
    elif name == "loss_scale_factor" and value is not None:
        raise AttributeError("`loss_scale_factor` cannot be set, because the scale is dynamic.")
    elif name in ("initial_scale", "dynamic_growth_steps") and wrapper.built:
        raise AttributeError(f"`{name}` can no longer change, because the optimizer is built.")
    elif any(optimizer.answers_for(name) for optimizer in inner):
        refuse_on_multi(name) if multi else setattr(wrapper.inner_optimizer, name, value)
        return True
    return False


class Methods:
    """The methods that one wrapper gets in place of those of its class."""

    def __init__(self, wrapper: keras.Optimizer) -> None:
        self._wrapper = wrapper
        self._waiting: dict[str, np.ndarray] = {}
        names = ["save_own_variables", "load_own_variables", "exclude_from_weight_decay"]
        if isinstance(wrapper, LossScale):
            names += ["build", "check_finite"]
        vars(wrapper).update({name: getattr(self, name) for name in names}, _keras_ssm=self)
        for name in UNUSED if self._inner else ():
            vars(wrapper).pop(name, None)  # From now on they are read inside.

    @classmethod
    def of(cls, wrapper: keras.Optimizer) -> "Methods":
        return vars(wrapper).get("_keras_ssm") or cls(wrapper)

    @property
    def _inner(self) -> Any:
        inner = vars(self._wrapper).get("inner_optimizer")
        return inner if isinstance(inner, internals.Optimizer) else None

    @ActiveRunner.plain
    def build(self, var_list: list[Any]) -> None:
        with storage.creating():  # Some Keras cannot create them while it traces a mirrored step.
            type(self._wrapper).build(self._wrapper, var_list)

    def finish_building(self) -> None:
        """Restore what was loaded, and refuse what was set before any optimizer was known."""
        wrapper, self._waiting, values = self._wrapper, {}, self._waiting
        variables = self._by_name()
        # Formats 1 and 2 go by position, and a count of steps follows the wrapper's own.
        if (count := values.get(str(len(variables)))) is not None and count.dtype.kind == "i":
            variables = dict(zip(map(str, range(len(variables))), variables.values(), strict=True))
        for name, variable in variables.items():
            if name in values and values[name].shape == tuple(variable.shape):
                storage.restore(variable, values[name])
        for name, value in vars(wrapper).items() if isinstance(wrapper, MULTI) else ():
            if ours(wrapper)[0].answers_for(name) and value and value != UNUSED.get(name):
                refuse_on_multi(name)

    @ActiveRunner.plain
    def check_finite(self, grads: list[Any]) -> Any:
        """Ask every replica. Keras asks the first, so another's overflow reaches the weights."""
        return ActiveRunner.on_all_replicas(type(self._wrapper).check_finite(self._wrapper, grads))

    def exclude_from_weight_decay(self, *args: Any, **kwargs: Any) -> None:
        for optimizer in unwrap(self._wrapper):
            optimizer.exclude_from_weight_decay(*args, **kwargs)

    def save_own_variables(self, store: Any) -> None:
        waiting = {name: x for name, x in self._waiting.items() if name.startswith(PREFIX)}
        for name, value in (self._by_name() | waiting).items():
            store[name] = storage.read(value)
        if self._inner:
            self._inner.save_own_variables(store)  # Where a model without loss scaling finds it.

    def load_own_variables(self, store: Any) -> None:
        """Load the wrapper's own variables. Each optimizer inside it loads itself afterwards."""
        names = list(store.keys())
        own = [name for name in names if name.isdecimal() or name.startswith(PREFIX)]
        if names and not own and self._inner:
            self._inner.load_from_wrapper(store)
        self._waiting = {name: np.asarray(store[name]) for name in own}
        if self._wrapper.built:
            self.finish_building()

    def _by_name(self) -> dict[str, keras.Variable]:
        """Return the wrapper's own variables, which come first among all."""
        inner = {id(x) for optimizer in unwrap(self._wrapper) for x in optimizer.variables}
        own = [x for x in self._wrapper.variables if id(x) not in inner]
        return {f"{PREFIX}{i}": variable for i, variable in enumerate(own)}
